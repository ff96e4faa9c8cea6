"""Each family that runs on a CPU lowers for an NPU, at the size of its default config."""

from unittest import mock

import pytest
import torch
import transformers

from specfx.cli.dump.layers import keep_layers
from specfx.ir import devices
from tests.support.families import IN_ONE_PROCESS
from tests.support.npu_graphs import follow_the_tokens, lowered_graphs, run_on_meta_functions
from tests.support.npu_wheel import needs_no_npu

NEED_WEIGHTS = {"dbrx", "jetmoe", "xmod"}  # their code reads the values of tensors
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [16, 16, 32]}
# What the defaults leave unset, or set to what no checkpoint has.
COMPLETED = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "deepseek_v2": {"num_experts_per_tok": 6, "moe_intermediate_size": 1408},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 64, "moe_topk": 8},
    "jamba": {"num_hidden_layers": 8},
    **{name: {"layer_types": ["conv", "full_attention"] * 16} for name in ("lfm2", "lfm2_moe")},
    "nemotron": {"num_key_value_heads": 8},
    **{name: {"head_dim": 128} for name in ("glm4_moe", "hunyuan_v1_dense", "ministral")},
}
_SCANS = "bamba falcon_h1 falcon_mamba granitemoehybrid jamba mamba mamba2 nemotron_h"
_DELTA_RULES = """bailing_hybrid kimi_linear lara_mini olmo_hybrid qwen3_5 qwen3_5_moe
    qwen3_5_moe_text qwen3_5_text qwen3_next"""
_INDEXERS = "axk2 deepseek_v32 dots3_note_text glm_moe_dsa hy_v4"
# The ops that run their references, as docs/lowerings.md lists them.
REFERENCES = {
    "cached_attention": """bloom falcon flint gemma2 gpt_oss granite_swa granitemoe_swa llama4
        llama4_text mimo_v2_flash mpt vaultgemma""",
    "latent_attention": f"""{_INDEXERS} axk1 bailing_hybrid deepseek_v2 deepseek_v3 glm4_moe_lite
        kimi_linear longcat_flash minicpm3 sarvam_mla youtu""",
    "top_keys": _INDEXERS,
    "delta_rule": _DELTA_RULES,
    "selective_scan": _SCANS,
    "short_conv": f"{_SCANS} {_DELTA_RULES} lfm2 lfm2_moe lfm3",
    "gated_mlp": """bitnet gemma gemma2 gemma3 gemma3_text gemma3n_text gemma4 gemma4_text
        gemma4_unified_text modernbert-decoder vaultgemma""",
    "moe_experts": "gpt_oss nemotron_h",
    "rms_norm": "bailing_hybrid ergo falcon_mamba kimi_linear lara_mini mamba mamba2",
}


@pytest.mark.sweep
@needs_no_npu
@pytest.mark.usefixtures("no_grad")
@pytest.mark.filterwarnings("ignore::specfx.SpecfxWarning")
@pytest.mark.parametrize("family", sorted({*IN_ONE_PROCESS.split()} - NEED_WEIGHTS))
def test_it_runs_on_the_wheels_meta_functions_with_the_listed_references(family, new_reports):
    config = transformers.AutoConfig.for_model(family, is_decoder=True, **COMPLETED.get(family, {}))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    keep_layers(model, "auto")
    torch.compiler.reset()
    with mock.patch.object(devices, "PAGED_DEVICES", ("meta",)):
        run_on_meta_functions(graphs := lowered_graphs(model, npu_chip="A3"))
    fixed = sum(follow_the_tokens(before).count(False) for before, _ in graphs)
    assert fixed == (family == "ctrl")  # which stores its table of positions anew in each step
    declined = (each for report in new_reports() for each in report.declined)
    found = {each.what for each in declined if each.reason.startswith("runs its reference")}
    assert found == {op for op, families in REFERENCES.items() if family in families.split()}
