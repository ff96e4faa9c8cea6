"""Tiny heads: their checkpoints, name by name, and what they compute, without a cache."""

import json
from dataclasses import dataclass, field

import safetensors.torch
import torch
import torch.nn.functional as F

from tests.support.models import VOCAB, tiny

WIDTH, INNER, HEADS, KEY_HEADS, HEAD_DIM, EPS, THETA = 48, 56, 4, 2, 16, 1e-5, 500.0
LAYERS = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KEY_HEADS,
    "head_dim": HEAD_DIM,
    "num_hidden_layers": 1,
    "rms_norm_eps": EPS,
    "rope_theta": THETA,
    "max_position_embeddings": 200,
    "vocab_size": VOCAB,
}


def matrix(rows, columns):
    return torch.randn(rows, columns) * columns**-0.5


def scales(width=WIDTH):
    return 1 + 0.3 * torch.randn(width)


def layer(prefix, inputs=WIDTH, norms_heads=False):
    tensors = {
        "input_layernorm": scales(),
        "post_attention_layernorm": scales(),
        "self_attn.q_proj": 2 * matrix(HEADS * HEAD_DIM, inputs),
        "self_attn.k_proj": matrix(KEY_HEADS * HEAD_DIM, inputs),
        "self_attn.v_proj": matrix(KEY_HEADS * HEAD_DIM, inputs),
        "self_attn.o_proj": 2 * matrix(WIDTH, HEADS * HEAD_DIM),
        "mlp.gate_proj": matrix(INNER, WIDTH),
        "mlp.up_proj": matrix(INNER, WIDTH),
        "mlp.down_proj": matrix(WIDTH, INNER),
    }
    if norms_heads:
        tensors |= {f"self_attn.{name}_norm": scales(HEAD_DIM) for name in "qk"}
    return {f"{prefix}{name}.weight": tensor for name, tensor in tensors.items()}


def states_of(target, tokens, taps):
    """[tokens, taps, features], from transformers and a hook of the tests' own."""
    last = []
    with target.model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0])):
        *inner, final = target(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    by_tap = {**dict(enumerate([*inner, *last])), "final": final}
    return torch.stack([by_tap[tap][0] for tap in taps], 1).double()


@dataclass
class Stored:
    config: dict
    tensors: dict
    taps: tuple
    flags: dict = field(default_factory=dict)
    window: int | None = None

    def changed(self, window=None, **settings):
        """With these settings of its layers."""
        self.config.get("transformer_layer_config", self.config).update(settings)
        self.window = window or self.window
        return self

    def meaning(self, **flags):
        """The reference computes so, and the config is left as it is."""
        self.flags = self.flags | flags
        return self

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        copies = {name: tensor.detach().clone() for name, tensor in self.tensors.items()}
        safetensors.torch.save_file(copies, folder / "model.safetensors")
        return folder

    def reduce_vocabulary(self, kept):
        kept = torch.tensor(kept)
        self.config["draft_vocab_size"] = len(kept)
        self.tensors["lm_head.weight"] = matrix(len(kept), WIDTH)
        self.tensors["d2t"] = kept - torch.arange(len(kept))
        self.tensors["t2d"] = torch.isin(torch.arange(VOCAB), kept)
        return self

    def norm(self, name, x):
        return F.rms_norm(x, x.shape[-1:], self.tensors[f"{name}.weight"].double(), EPS)

    def linear(self, name, x):
        bias = self.tensors.get(f"{name}.bias", torch.zeros(()))
        return x @ self.tensors[f"{name}.weight"].double().T + bias

    def embed(self, target, tokens):
        table = self.tensors.get("embed_tokens.weight", target.model.embed_tokens.weight)
        return table[tokens].double()

    def logits(self, target, x):
        own = x @ self.tensors.get("lm_head.weight", target.lm_head.weight).double().T
        own = own * self.flags.get("logit_scale", 1)
        if "d2t" not in self.tensors:
            return own
        whole = own.new_full((*own.shape[:-1], VOCAB), -torch.inf)
        whole[..., self.tensors["t2d"]] = own
        return whole

    def block(self, prefix, residual, attended, visible=None):
        """All rows of `attended` are keys, and its last ones are the queries of `residual`."""
        heads = {}
        for name in "qkv":
            x = self.linear(f"{prefix}self_attn.{name}_proj", attended).unflatten(1, (-1, HEAD_DIM))
            if f"{prefix}self_attn.{name}_norm.weight" in self.tensors:
                x = self.norm(f"{prefix}self_attn.{name}_norm", x)
            if name != "v":
                speeds = THETA ** -(torch.arange(0, HEAD_DIM, 2).double() / HEAD_DIM)
                turns = torch.exp(1j * torch.arange(len(x))[:, None, None] * speeds)
                is_by_halves = self.flags.get("is_neox_style", True)
                pairs = x.chunk(2, -1) if is_by_halves else (x[..., ::2], x[..., 1::2])
                turned = torch.complex(*pairs) * turns
                x = torch.cat([turned.real, turned.imag], -1)
            else:
                x = x * self.flags.get("attention_value_scale", 1)
            heads[name] = x.transpose(0, 1)
        query = heads["q"][:, -len(residual) :]
        if visible is None and self.window:
            visible = (
                torch.ones(len(attended), len(attended), dtype=bool).tril().triu(1 - self.window)
            )
        mixed = F.scaled_dot_product_attention(
            query, heads["k"], heads["v"], visible, is_causal=visible is None, enable_gqa=True
        )
        x = residual + self.linear(f"{prefix}self_attn.o_proj", mixed.transpose(0, 1).flatten(1))
        normed = self.norm(f"{prefix}post_attention_layernorm", x)
        gate, up = (self.linear(f"{prefix}mlp.{name}_proj", normed) for name in ("gate", "up"))
        return x + self.linear(f"{prefix}mlp.down_proj", F.silu(gate) * up)

    def draft_logits(self, target, tokens, steps):
        """Each step reads everything again, with one more entry: its own last state and draft."""
        states, following, rows = (
            self.project(states_of(target, tokens[:-1], self.taps)),
            tokens[1:],
            [],
        )
        for _ in range(steps):
            for_head, onward = self.step(self.embed(target, following), states)
            rows.append(self.logits(target, for_head[-1]))
            states, following = (
                torch.cat([states, onward[-1:]]),
                [*following, int(rows[-1].argmax())],
            )
        return torch.stack(rows)

    def project(self, states):
        return states[:, 0]


class Eagle1(Stored):
    def __init__(self, bias=True, qkv_bias=False):
        tensors = {**layer("layers.0."), "fc.weight": matrix(WIDTH, 2 * WIDTH)}
        del tensors["layers.0.input_layernorm.weight"]
        biased = ["fc"] * bias + [f"layers.0.self_attn.{name}_proj" for name in "qkv" * qkv_bias]
        tensors |= {f"{name}.bias": torch.randn(len(tensors[f"{name}.weight"])) for name in biased}
        config = {**LAYERS, "architectures": ["LlamaForCausalLM"], "qkv_bias": qkv_bias}
        super().__init__(config | ({} if bias else {"bias": False}), tensors, ("final",))

    def step(self, embedded, states):
        x = self.linear("fc", torch.cat([embedded, states], -1))
        return (self.block("layers.0.", x, x),) * 2


class Eagle3(Stored):
    def __init__(self, layout="speculators", taps=(0, 1, 2), family="llama", layers=1, **flags):
        self.first = "layers.0." if layout == "speculators" else "midlayer."
        joined, is_qwen = len(taps) * WIDTH, family == "qwen3"
        tensors = layer(self.first, 2 * WIDTH, is_qwen)
        for index in range(1, layers):
            tensors |= layer(f"layers.{index}.", WIDTH, is_qwen)
        tensors |= {f"{self.first}hidden_norm.weight": scales(), "norm.weight": scales()}
        if flags.get("use_aux_hidden_state", True):
            tensors["fc.weight"] = matrix(WIDTH, joined)
        if flags.get("norm_before_fc"):
            tensors["input_norm.weight"] = scales(joined)
        if flags.get("fc_norm"):
            tensors |= {f"fc_norm.{index}.weight": scales() for index in range(len(taps))}
        own, key = (
            {**LAYERS, "model_type": family, "num_hidden_layers": layers},
            "eagle_aux_hidden_state_layer_ids",
        )
        if layout == "speculators":
            config = {"speculators_model_type": "eagle3", "transformer_layer_config": own}
            config |= {"norm_before_residual": False, key: list(taps), **flags}
        else:
            config = own | flags
            if layout == "SpecForge":
                config["eagle_config"] = {key: [tap - 1 for tap in taps]}
        super().__init__(config, tensors, taps, flags)
        self.layers = layers

    def project(self, states):
        if self.flags.get("fc_norm"):
            normed = [self.norm(f"fc_norm.{i}", each) for i, each in enumerate(states.unbind(1))]
            states = torch.stack(normed, 1)
        states = states.flatten(1)
        if self.flags.get("norm_before_fc"):
            states = self.norm("input_norm", states)
        return self.linear("fc", states) if "fc.weight" in self.tensors else states

    def step(self, embedded, states):
        normed = self.norm(f"{self.first}hidden_norm", states)
        both = torch.cat([self.norm(f"{self.first}input_layernorm", embedded), normed], -1)
        x = self.block(
            self.first, normed if self.flags.get("norm_before_residual") else states, both
        )
        for prefix in (f"layers.{index}." for index in range(1, self.layers)):
            x = self.block(prefix, x, self.norm(f"{prefix}input_layernorm", x))
        normed = self.norm("norm", x)
        for_head = normed if self.flags.get("norm_before_head", True) else x
        return for_head, normed if self.flags.get("norm_output") else x


def flat():
    return Eagle3("SafeAILab", eagle_aux_hidden_state_layer_ids=[0, 1, 2])


class DFlash(Stored):
    MASK, BLOCK = 7, 5
    mask_embedding = None

    def __init__(self, layout="z-lab", taps=(1, 2), window=None, **flags):
        tensors = layer("layers.0.", norms_heads=True) | layer("layers.1.", norms_heads=True)
        tensors |= {"hidden_norm.weight": scales(), "norm.weight": scales()}
        tensors["fc.weight"] = matrix(WIDTH, len(taps) * WIDTH)
        own = {**LAYERS, "model_type": "qwen3", "num_hidden_layers": 2}
        if window:
            own |= {
                "sliding_window": window,
                "layer_types": ["sliding_attention", "full_attention"],
            }
        block = {"block_size": self.BLOCK, "mask_token_id": self.MASK, **flags}
        if layout == "speculators":
            config = {"speculators_model_type": "dflash", "transformer_layer_config": own, **block}
            config["aux_hidden_state_layer_ids"] = list(taps)
        else:
            config = {**own, "auto_map": {"AutoModel": "dflash.DFlashDraftModel"}}
            config["dflash_config"] = {"target_layer_ids": [tap - 1 for tap in taps], **block}
        super().__init__(config, tensors, taps, flags)
        self.layout, self.window = layout, window

    def with_mask_embedding(self):
        self.mask_embedding = matrix(1, WIDTH)
        return self

    def save(self, folder):
        super().save(folder)
        if self.mask_embedding is not None:
            stored = {"mask_token_id": self.MASK, "embedding": self.mask_embedding}
            torch.save(stored, folder / "mask_embedding.pt")
        return folder

    def visible(self, anchor, window):
        keys = torch.arange(anchor + self.BLOCK)
        ahead, visible = keys - keys[anchor:, None], torch.ones(self.BLOCK, len(keys), dtype=bool)
        causal = self.flags.get(
            "is_causal", window and not self.flags.get("sliding_window_non_causal")
        )
        causal = self.flags.get("causal", causal and not self.flags.get("use_swa"))
        if window:
            visible &= ahead.abs() < window if self.layout == "z-lab" else keys >= anchor - window
        return visible & (ahead <= 0) if causal else visible

    def draft_logits(self, target, tokens, steps):
        states = states_of(target, tokens[:-1], self.taps).flatten(1)
        context = self.norm("hidden_norm", self.linear("fc", states))
        x = self.embed(target, [tokens[-1], *[self.MASK] * (self.BLOCK - 1)])
        if self.mask_embedding is not None:
            x[torch.tensor([tokens[-1] == self.MASK, *[True] * (self.BLOCK - 1)])] = (
                self.mask_embedding.double()
            )
        x *= self.flags.get("input_embedding_scale", 1)
        second = self.window if self.flags.get("use_swa") else None
        for prefix, window in (("layers.0.", self.window), ("layers.1.", second)):
            both = torch.cat([context, self.norm(f"{prefix}input_layernorm", x)])
            x = self.block(prefix, x, both, self.visible(len(context), window))
        logits = self.logits(target, self.norm("norm", x)) * self.flags.get("output_multiplier", 1)
        if cap := self.flags.get("final_logit_softcapping"):
            logits = (logits / cap).tanh() * cap
        return logits[not self.flags.get("sample_from_anchor") :][:steps]


_MTP_NAMES = {  # of the embedding's norm, the state's, the projection, the last norm and the block
    "DeepSeek": ("{0}enorm", "{0}hnorm", "{0}eh_proj", "{0}shared_head.norm", "{0}"),
    "Qwen": (
        "mtp.pre_fc_norm_embedding",
        "mtp.pre_fc_norm_hidden",
        "mtp.fc",
        "mtp.norm",
        "mtp.layers.0.",
    ),
}


class Mtp(Stored):
    """The target's own checkpoint, with the layers of one-layer models of its family added."""

    def __init__(self, target, folder, layout, modules=1, **sizes):
        family, depth = target.config.model_type, target.config.num_hidden_layers
        target.save_pretrained(folder)
        config = json.loads((folder / "config.json").read_text())
        tensors, self.modules = read_tensors(folder), []
        for index in range(modules):
            donor = tiny(family, seed=index + 1, **sizes | {"num_hidden_layers": 1})
            donor.save_pretrained(folder)
            prefix, saved = f"model.layers.{depth + index}.", read_tensors(folder)
            *names, block = (name.format(prefix) for name in _MTP_NAMES[layout])
            own = scales(), scales(), matrix(WIDTH, 2 * WIDTH), saved["model.norm.weight"]
            tensors |= {f"{name}.weight": tensor for name, tensor in zip(names, own, strict=True)}
            tensors |= {
                k.replace("model.layers.0.", block): v for k, v in saved.items() if "layers" in k
            }
            if layout == "DeepSeek":
                tensors[f"{prefix}embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
                tensors[f"{prefix}shared_head.head.weight"] = tensors["lm_head.weight"]
            self.modules.append((donor.model, *own[:3]))
        super().__init__(config | {"num_nextn_predict_layers": modules}, tensors, ("final",))

    def module(self, index, embedded, states):
        trunk, *weights, projection = self.modules[index]
        normed = []
        for x, weight in zip((embedded, states), weights, strict=True):  # by the family's own norm
            normed.append(torch.func.functional_call(trunk.norm, {"weight": weight}, x.float()))
        before = []
        with trunk.norm.register_forward_pre_hook(lambda _, inputs: before.append(inputs[0])):
            after = trunk(inputs_embeds=torch.cat(normed, -1)[None] @ projection.T)[0]
        return after[0].double(), (after if self.flags.get("norm_output", True) else before[0])[
            0
        ].double()

    def draft_logits(self, target, tokens, steps):
        states, tokens, read, rows = (
            self.project(states_of(target, tokens[:-1], self.taps)),
            [*tokens],
            [],
            [],
        )
        for step in range(steps):
            if (index := step % len(self.modules)) == step:
                read.append((tokens[step + 1 :], states))
            else:
                read[index] = (
                    [*read[index][0], tokens[-1]],
                    torch.cat([read[index][1], states[-1:]]),
                )
            for_head, states = self.module(
                index, self.embed(target, read[index][0]), read[index][1]
            )
            rows.append(self.logits(target, for_head[-1]))
            tokens.append(int(rows[-1].argmax()))
        return torch.stack(rows)


def read_tensors(folder):
    return safetensors.torch.load((folder / "model.safetensors").read_bytes())


def assert_same_logits(actual, expected):
    torch.testing.assert_close(actual.double().cpu(), expected, rtol=2e-4, atol=2e-4)


def checking_every_round(speculator, head, target):
    """Compare each round's draft logits with a fresh run. Returns the list of rounds so far."""
    drafter, rounds = speculator._pair.drafter, []
    propose = drafter.propose

    def checked(sequences, limits, early_stop=None):
        proposal = propose(sequences, limits, early_stop)
        if early_stop is None:
            assert proposal.counts == limits
        limits = proposal.counts
        own = {
            i: head.draft_logits(target, s.tokens, n)
            for i, (s, n) in enumerate(zip(sequences, limits, strict=True))
            if n
        }
        if drafter.block:
            assert_same_logits(proposal.logits[0], torch.cat(list(own.values())))
        for step, logits in enumerate(() if drafter.block else proposal.logits[: max(limits)]):
            ran = [i for i in own if len(logits) == len(own) or limits[i] > step]
            for row, i in zip(logits, ran, strict=True):
                if limits[i] > step:
                    assert_same_logits(row, own[i][step])
        for i, logits in own.items():
            assert proposal.tokens[i, : limits[i]].tolist() == logits.argmax(-1).tolist()
        rounds.append(limits)
        return proposal

    drafter.propose = checked
    return rounds
