"""The heads that are tested, and Speculators of them and their targets."""

import copy

import specfx
from tests.support.heads import DFlash, Eagle1, Eagle3, Mtp, assert_same_logits, flat
from tests.support.models import VOCAB, random_prompt, tiny

PROMPT, TAPS = random_prompt(6), "eagle_aux_hidden_state_layer_ids"
KEPT = list(range(1, VOCAB, 3))
HEADS = {
    "eagle": Eagle1,
    "eagle without a bias": lambda: Eagle1(bias=False),
    "eagle with biased attention": lambda: Eagle1(qkv_bias=True),
    "eagle3": Eagle3,
    "eagle3 with a reduced vocabulary": lambda: Eagle3().reduce_vocabulary(KEPT),
    "eagle3 with norm_before_residual": lambda: Eagle3(norm_before_residual=True),
    "eagle3 with norm_before_fc": lambda: Eagle3(norm_before_fc=True),
    "eagle3 with fc_norm": lambda: Eagle3(fc_norm=True),
    "eagle3 with norm_output": lambda: Eagle3(norm_output=True),
    "eagle3 of two qwen3 layers and two taps": lambda: Eagle3(
        taps=(2, 1), family="qwen3", layers=2
    ),
    "eagle3 without fc": lambda: Eagle3("SafeAILab", ("final",), use_aux_hidden_state=False),
    "eagle3 with a window": lambda: Eagle3().changed(
        3, sliding_window=3, layer_types=["sliding_attention"]
    ),
    "eagle3 with SpecForge's window": lambda: flat().changed(
        3, sliding_window=3, use_sliding_window=True
    ),
    "eagle3 with a config copied from another family": lambda: flat().changed(
        model_type="phi3", architectures=["LlamaForCausalLMEagle3"], sliding_window=3
    ),
    "dflash": DFlash,
    "dflash with use_swa": lambda: DFlash(use_swa=True, swa_window_size=3).changed(3),
    "dflash with causal": lambda: DFlash(causal=True),
    "dflash with a window": lambda: DFlash(window=3),
    "dflash with a window both ways": lambda: DFlash(window=3, is_causal=False),
    "dflash that is causal": lambda: DFlash(is_causal=True),
    "dflash with scales": lambda: DFlash(
        input_embedding_scale=3.0, output_multiplier=0.5, final_logit_softcapping=2.0
    ),
    "dflash with a mask embedding, scaled values and interleaved RoPE": lambda: DFlash(
        attention_value_scale=0.6, is_neox_style=False
    ).with_mask_embedding(),
    "dflash from its anchor": lambda: DFlash("speculators", sample_from_anchor=True),
    "dflash with a reduced vocabulary": lambda: DFlash("speculators").reduce_vocabulary(KEPT),
    "dflash with an anchored window": lambda: DFlash(
        "speculators", window=3, sliding_window_non_causal=False
    ),
    "dflash with an anchored window both ways": lambda: DFlash(
        "speculators", window=3, sliding_window_non_causal=True
    ),
}
_FULL = {"head_dim": 16, "num_key_value_heads": 2}
_NEXT = {**_FULL, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_NEXT |= {"shared_expert_intermediate_size": 24, "full_attention_interval": 1}
MTP = {  # the family, the naming, the modules, and the sizes of the target and of its modules
    "deepseek": ("deepseek_v3", "DeepSeek", 1, {"first_k_dense_replace": 1}, {}),
    "deepseek, dense": ("deepseek_v3", "DeepSeek", 1, {}, {"first_k_dense_replace": 1}),
    "deepseek, three modules": ("llama", "DeepSeek", 3, {}, {}),
    "qwen": ("qwen3", "Qwen", 1, {}, {}),
    "qwen, moe": ("qwen3_moe", "Qwen", 1, {}, {}),
    "qwen, next": ("qwen3_next", "Qwen", 1, _NEXT, _NEXT),
}


def pair_of(name, folder):
    """A target, its head, and the arguments for a Speculator of the two."""
    if name in HEADS:
        target, head = tiny(), HEADS[name]()
        return target, head, (copy.deepcopy(target), head.save(folder))
    family, layout, modules, ours, theirs = MTP[name]
    head = Mtp(target := tiny(family, **ours), folder, layout, modules, **theirs)
    return target, head, (head.save(folder), "mtp")


def load(head, folder, target=None, **settings):
    return specfx.Speculator(target or tiny(), head.save(folder), eager=True, **settings)


def assert_drafts_as(speculator, head, target=None):
    expected = head.draft_logits(target or tiny(), PROMPT, 3)
    assert_same_logits(speculator.draft_logits(PROMPT), expected)
