"""Run in the `speculators` package's own environment: it writes tiny heads, and drafts with them.

Takes a folder that holds `target`, and `distilled`, a head of ours. Leaves one folder for each head
there, and `logits.pt`.
"""

import copy
import sys
from pathlib import Path

import torch
import transformers
from speculators import SpeculatorModel
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.models.dflash import DFlashDraftModel, DFlashSpeculatorConfig
from speculators.models.dflash2 import DFlash2DraftModel, DFlash2SpeculatorConfig
from speculators.models.dspark import DSparkDraftModel, DSparkSpeculatorConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.models.mtp import MTPDraftModel, MTPSpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig

PROMPT, STEPS = [5, 81, 17, 17, 60, 2, 44, 93, 8], 3
_EAGLE3 = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
_DFLASH = {"aux_hidden_state_layer_ids": [1, 2], "block_size": 5, "mask_token_id": 7}
_DSPARK = _DFLASH | {"markov_rank": 8}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2}
_SLIDING |= {"sliding_window": 3, "use_sliding_window": True}
CASES = {  # the kind, its settings, and those of its layers
    "eagle3": ("eagle3", _EAGLE3, {"model_type": "llama"}),
    "eagle3 reduced": ("eagle3", _EAGLE3 | {"draft_vocab_size": 33}, {"num_hidden_layers": 2}),
    **{
        f"eagle3 {flag}": ("eagle3", _EAGLE3 | {flag: True}, {})
        for flag in ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
    },
    "eagle3 sliding": ("eagle3", _EAGLE3, _SLIDING | {"model_type": "llama"}),
    "dflash": ("dflash", _DFLASH, {"num_hidden_layers": 2}),
    "dflash reduced": ("dflash", _DFLASH | {"draft_vocab_size": 33}, {}),
    "dflash anchor": ("dflash", _DFLASH | {"sample_from_anchor": True}, {}),
    "dflash sliding": ("dflash", _DFLASH, _SLIDING),
    "dflash sliding both ways": ("dflash", _DFLASH | {"sliding_window_non_causal": True}, _SLIDING),
    "dspark": ("dspark", _DSPARK, {}),
    "dspark reduced": ("dspark", _DSPARK | {"draft_vocab_size": 33}, {}),
    "dspark gated": ("dspark", _DSPARK | {"markov_head_type": "gated"}, {}),
    "dspark rnn": ("dspark", _DSPARK | {"markov_head_type": "rnn"}, {}),
    "dspark bonus": ("dspark", _DSPARK | {"sample_from_anchor": False}, {}),
    "dflash2": ("dflash2", _DFLASH | {"selector_rank": 8, "conv_kernel_size": 3}, _SLIDING),
    "mtp": ("mtp", {}, {}),
    "mtp moe": (
        "mtp",
        {},
        {
            "model_type": "qwen3_next",
            "layer_types": ["full_attention"],
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 24,
            "shared_expert_intermediate_size": 24,
        },
    ),
}
CLASSES = {
    "eagle3": (Eagle3SpeculatorConfig, Eagle3DraftModel),
    "dflash": (DFlashSpeculatorConfig, DFlashDraftModel),
    "dflash2": (DFlash2SpeculatorConfig, DFlash2DraftModel),
    "dspark": (DSparkSpeculatorConfig, DSparkDraftModel),
    "mtp": (MTPSpeculatorConfig, MTPDraftModel),
}


def new_head(target, kind, settings, layers):
    sizes = {"model_type": "qwen3", "num_hidden_layers": 1, "head_dim": 16, "intermediate_size": 56}
    sizes |= {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "hidden_size": 48,
        "vocab_size": 97,
    }
    common = SpeculatorsConfig(
        algorithm=kind,
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=1)],
        default_proposal_method="greedy",
        verifier=VerifierConfig.from_pretrained(target.name_or_path),
    )
    layers = transformers.AutoConfig.for_model(**sizes | layers, attn_implementation="eager")
    settings = ({} if kind == "mtp" else {"draft_vocab_size": 97}) | settings
    config = CLASSES[kind][0](
        transformer_layer_config=layers, speculators_config=common, **settings
    )
    head = CLASSES[kind][1](config).eval()
    for name, weight in head.named_parameters():
        if "embed_tokens" not in name and "lm_head" not in name:
            weight.normal_(*((1, 0.3) if weight.ndim == 1 else (0, 0.15)))
    if head.use_draft_vocab:
        kept = torch.arange(0, 97, 3)
        head.load_vocab_mappings(torch.isin(torch.arange(97), kept), kept - torch.arange(33))
    head.load_verifier_weights()
    return head


def in_target_ids(head, logits):
    if not head.use_draft_vocab:
        return logits
    whole = logits.new_full((len(logits), len(head.t2d)), -torch.inf)
    return whole.index_copy(1, torch.arange(len(head.d2t)) + head.d2t, logits)


def padded(states, rows):
    return torch.nn.functional.pad(states, (0, 0, 0, rows))


def by_eagle3(head, states):
    """Its forward pass is given each next token, so it runs again with every draft it has made."""
    tapped, drafts = torch.cat([states[tap] for tap in head.target_layer_ids], -1), []
    for _ in range(STEPS):
        ids, seen = torch.tensor([PROMPT[1:] + drafts]), []
        with head.lm_head.register_forward_hook(lambda *call, seen=seen: seen.append(call[2][0])):
            head(padded(tapped, len(drafts)), ids, torch.zeros_like(ids), ttt_steps=len(drafts) + 1)
        logits = in_target_ids(head, torch.stack(seen)[:, len(PROMPT) - 2])
        drafts = logits.argmax(-1).tolist()
    # Its training mask does not move the window on in later steps, as decoding does.
    return logits[:1] if head.uses_sliding_window_attn else logits


def block_of(head, states):
    """The states and the logits of each draft. The last token is the only anchor."""
    extra = head.block_size
    tapped = padded(torch.cat([states[tap] for tap in head.target_layer_ids], -1), extra + 1)
    ids = torch.tensor([PROMPT + [0] * extra])
    is_anchor = (torch.arange(ids.shape[1]) == len(PROMPT) - 1)[None]
    last, documents = padded(states[-2], extra + 1), torch.zeros_like(ids)
    both = head._backbone_forward(tapped, ids, is_anchor, last, documents, max_anchors=1)[:2]
    return [each[:, not head.config.sample_from_anchor :][:, :STEPS] for each in both]


def by_dflash(head, states):
    return in_target_ids(head, block_of(head, states)[1][0])


def by_dspark(head, states):
    """Its Markov head takes a whole block, so it runs again with every draft it has made."""
    (hidden, logits), previous = block_of(head, states), PROMPT[-1:]
    for count in range(1, STEPS + 1):
        ids = torch.tensor([previous[:count]])
        bias = head.markov_head.block_bias(prev_token_ids=ids, hidden_states=hidden[:, :count])
        own = in_target_ids(head, (logits[:, :count] + bias)[0])
        previous.append(int(own[-1].argmax()))
    features = torch.cat([hidden, head.markov_head.prev_embeddings(ids)], -1)
    head.confidences = head.confidence_head(features)[0].sigmoid()
    return own


def by_dflash2(head, states):
    (hidden, logits), previous, rows = block_of(head, states), torch.tensor(PROMPT[-1:]), []
    for place in range(STEPS):
        ids, scores = head.candidate_selector.select(logits[:, place], hidden[:, place], previous)
        rows.append(torch.full_like(logits[:, place], -torch.inf).scatter(1, ids, scores))
        previous = rows[-1].argmax(-1)
    return torch.cat(rows)


def by_mtp(head, states):
    """Its later steps are a training scheme, so each of ours is its first, on one more entry."""
    hidden, tokens, rows, seen = states[-1], list(PROMPT), [], []
    head.mtp_layers[0].register_forward_hook(lambda *call: seen.append(call[2]))
    for _ in range(STEPS):
        rows.append(head(torch.tensor([[*tokens, 0]]), hidden)[0][0][0, -1])
        hidden = torch.cat([hidden, seen[-1][:, -1:]], 1)
        tokens.append(int(rows[-1].argmax()))
    return torch.stack(rows)


@torch.no_grad()
def main(folder):
    torch.manual_seed(0)
    target, last = transformers.AutoModelForCausalLM.from_pretrained(folder / "target"), []
    target.model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0]))
    *inner, final = target(torch.tensor([PROMPT[:-1]]), output_hidden_states=True).hidden_states
    states, logits, confidences = [*inner, *last, final], {}, {}
    for name, (kind, *settings) in CASES.items():
        head = new_head(target, kind, *copy.deepcopy(settings))
        head.save_pretrained(folder / name)
        logits[name] = globals()[f"by_{kind}"](head, states)
        confidences[name] = getattr(head, "confidences", None)

    config = Eagle3SpeculatorConfig.from_pretrained(folder / "distilled")
    config.transformer_layer_config._attn_implementation = "eager"
    ours = SpeculatorModel.from_pretrained(folder / "distilled", config=config)
    logits["distilled"] = by_eagle3(ours.eval(), states)
    torch.save((PROMPT, logits, confidences), folder / "logits.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
