"""A small EAGLE-3 head in plain PyTorch: train it on a target's states, and save it."""

import json
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

EPS, THETA = 1e-5, 10_000.0


def rotated(x, first_position):
    """RoPE, of [batch, heads, tokens, features]."""
    speeds = THETA ** -(torch.arange(0, x.shape[-1], 2, device=x.device) / x.shape[-1])
    angles = (first_position + torch.arange(x.shape[2], device=x.device))[:, None] * speeds
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)


class Head(nn.Module):
    """Its names are those of the speculators layout. `kept` lists its tokens, in rising order."""

    def __init__(self, target, taps, kept, inner):
        super().__init__()
        self.target_config, self.taps, self.inner = target.config, list(taps), inner
        width = target.config.hidden_size
        self.head_dim = width // target.config.num_attention_heads

        def linear(inputs, outputs):
            return nn.Linear(inputs, outputs, bias=False)

        attention = {f"{name}_proj": linear(2 * width, width) for name in "qkv"}
        mlp = {f"{name}_proj": linear(width, inner) for name in ("gate", "up")}
        norms = ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        layer = {name: nn.RMSNorm(width, EPS) for name in norms}
        layer["self_attn"] = nn.ModuleDict(attention | {"o_proj": linear(width, width)})
        layer["mlp"] = nn.ModuleDict(mlp | {"down_proj": linear(inner, width)})
        self.layers = nn.ModuleList([nn.ModuleDict(layer)])
        self.fc_norm = nn.ModuleList(nn.RMSNorm(width, EPS) for _ in taps)
        self.fc, self.norm = linear(len(taps) * width, width), nn.RMSNorm(width, EPS)

        # With little data, it is better to keep the target's own rows than to train them.
        self.lm_head = linear(width, len(kept)).requires_grad_(False)
        self.lm_head.weight.copy_(target.get_output_embeddings().weight.detach()[kept])
        self.norm.weight.data.copy_(target.get_decoder().norm.weight)
        self.register_buffer("d2t", kept - torch.arange(len(kept)))
        self.register_buffer("t2d", torch.isin(torch.arange(target.config.vocab_size), kept))
        # specfx will find this equal to the target's, and hold only one.
        self.embed_tokens = nn.Embedding.from_pretrained(
            target.get_input_embeddings().weight.detach()
        )

    def forward(self, states, tokens, steps):
        """Yields each step's last state, after the norm, for a draft that starts at every position.

        A later step sees what it will when decoding: the context, and its own earlier steps.
        """
        layer, count = self.layers[0], states.shape[1] - steps
        normed = [norm(states[:, :count, tap]) for tap, norm in enumerate(self.fc_norm)]
        hidden, keys, values = self.fc(torch.cat(normed, -1)), [], []
        visible = torch.ones(count, count, dtype=torch.bool, device=tokens.device).tril()
        for step in range(steps):
            embedded = layer.input_layernorm(self.embed_tokens(tokens[:, step + 1 :][:, :count]))
            both = torch.cat([embedded, layer.hidden_norm(hidden)], -1)
            query, key, value = (
                layer.self_attn[f"{name}_proj"](both)
                .unflatten(2, (-1, self.head_dim))
                .transpose(1, 2)
                for name in "qkv"
            )
            keys.append(rotated(key, step))
            values.append(value)
            mixed = F.scaled_dot_product_attention(
                rotated(query, step), torch.cat(keys, 2), torch.cat(values, 2), visible
            )
            hidden = hidden + layer.self_attn.o_proj(mixed.transpose(1, 2).flatten(2))
            x = layer.post_attention_layernorm(hidden)
            hidden = hidden + layer.mlp.down_proj(
                F.silu(layer.mlp.gate_proj(x)) * layer.mlp.up_proj(x)
            )
            yield self.norm(hidden)
            visible = torch.cat([visible, torch.eye(count, dtype=torch.bool, device=x.device)], 1)

    def fit(self, tokens, states, final, counts, *, epochs, batch, rate, steps=2, log=print):
        """`final` is the target's state after its norm, and `counts` says which tokens to learn."""
        order = torch.cat([torch.randperm(len(tokens)) for _ in range(epochs)]).split(batch)
        optimizer = torch.optim.AdamW(self.parameters(), rate, betas=(0.9, 0.95), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, rate, len(order), pct_start=0.1, cycle_momentum=False
        )
        for number, rows in enumerate(order, 1):
            loss = 0
            for step, ours in enumerate(self(states[rows].float(), tokens[rows], steps)):
                span = slice(step + 1, step + 1 + ours.shape[1])
                mask = counts[rows, span]
                ours, theirs = ours[mask], final[rows, span][mask].float()
                # The state itself tells more than the distribution does.
                loss += F.mse_loss(ours, theirs) / theirs.var(0).mean()
                loss += F.cross_entropy(self.lm_head(ours), self.lm_head(theirs).softmax(-1))
            loss.backward()
            nn.utils.clip_grad_norm_(self.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if number % max(1, len(order) // 10) == 0:
                log(f"batch {number} of {len(order)}: loss {loss.item() / steps:.2f}")

    def save(self, folder):
        target, heads = self.target_config, self.target_config.num_attention_heads
        config = {
            "architectures": ["Eagle3Speculator"],
            "speculators_model_type": "eagle3",
            "speculators_config": {
                "algorithm": "eagle3",
                "default_proposal_method": "greedy",
                "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 2}],
                "verifier": {
                    "name_or_path": target.name_or_path,
                    "architectures": target.architectures,
                },
            },
            "draft_vocab_size": len(self.d2t),
            "eagle_aux_hidden_state_layer_ids": self.taps,
            "fc_norm": True,
            "norm_before_residual": False,
            "transformer_layer_config": {
                "model_type": "llama",
                "vocab_size": target.vocab_size,
                "hidden_size": target.hidden_size,
                "intermediate_size": self.inner,
                "num_hidden_layers": 1,
                "hidden_act": "silu",
                "num_attention_heads": heads,
                "num_key_value_heads": heads,
                "head_dim": self.head_dim,
                "rms_norm_eps": EPS,
                "rope_theta": THETA,
                "max_position_embeddings": target.max_position_embeddings,
            },
        }
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, "config.json").write_text(json.dumps(config, indent=2))
        safetensors.torch.save_file(
            self.state_dict(), Path(folder, "model.safetensors"), {"format": "pt"}
        )
