"""Quantised safetensors give the weights that their own tools find in them, and stay packed."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import specfx
from specfx.decode.loading.arguments import Loading
from specfx.decode.loading.checkpoints import Checkpoint
from specfx.decode.loading.quantised.settings import settings_of
from specfx.decode.loading.quantised.weights import QuantisedWeights
from specfx.decode.loading.stored_weights import NeedsWholeLoad, Source
from specfx.decode.packed.layers import packed_weights_of, widened_copy
from specfx.ir.formats import FORMATS
from specfx.parallel.sharding.edits import Cut, cut_from
from tests.support import STORED
from tests.support import quantised_files as files
from tests.support.cluster import on_ranks
from tests.support.families import tiny_model
from tests.support.packed import assert_near, assert_stays_packed

pytestmark = pytest.mark.usefixtures("no_grad")
METHODS = {
    "W4A16": "int4_g128",
    "W4A16_ASYM": "int4_g128",
    "W8A16": "int8_g128",
    "W8A8": "int8_g128",
    "FP8": "fp8_g128",
    "FP8_DYNAMIC": "fp8_g128",
    "FP8_BLOCK": "fp8_g128",
    "MXFP8": "fp8_g32",
    "MXFP4": "mxfp4",
    "NVFP4": "nvfp4_g128",
    files.fp8_by_block: "fp8_g128",
    files.modelopt_nvfp4: "nvfp4_g128",
    files.awq: "int4_g128",
    files.gptq: "int4_g128",
    files.gptq_by_importance: "int4_g128",
}
DOWN = "model.layers.0.mlp.down_proj"


def loaded(folder):
    return Checkpoint(folder, "target", Loading()).load()


def assert_same_weights(model, expected):
    """To a last bit, since compressed-tensors rounds a scale of FP4 before it multiplies."""
    ours = dict(widened_copy(model).named_parameters())
    torch.testing.assert_close(ours, dict(expected.named_parameters()), rtol=2**-7, atol=0)


def edited(folder, changes):
    tensors = safetensors.torch.load_file(folder / "model.safetensors") | changes
    files.save({name: each for name, each in tensors.items() if each is not None}, folder)
    return folder


@pytest.mark.parametrize("method", METHODS)
def test_each_method_gives_its_tools_weights_whole_and_in_slices(method, tmp_path):
    expected = files.write_quantised(tmp_path, method)
    assert_same_weights(model := loaded(tmp_path), expected)
    assert packed_weights_of(model.get_submodule(DOWN))["weight"].format == METHODS[method]

    stored = QuantisedWeights(str(tmp_path), settings_of(model.config.quantization_config))
    source = Source([f"{DOWN}.weight"])
    assert stored.misfit(source, [256, 512]) is None
    whole, order = stored.mapped(*source.keys), stored.order_of(source)
    whole, format = whole if order is None else whole[:, order], stored.formats_of(source)[-1]
    for cut in (Cut(0, (range(3, 21), range(130, 256))), Cut(1, (range(96, 288),))):
        part = cut_from(whole, cut)
        assert torch.equal(format.widen(stored.packed(source, format, cut))[: len(part)], part)


@pytest.mark.parametrize("name", ["gptq-4", "gptq-8", "gptq_v2-4", "awq-4"])
def test_layers_that_auto_round_wrote_give_what_it_computes(name):
    folder = STORED / "quantised" / name
    stored = QuantisedWeights(
        str(folder), settings_of(json.loads((folder / "config.json").read_text()))
    )
    expected, source = stored.mapped("widened"), Source(["layer.weight"])
    assert stored.misfit(source, expected.shape) is None
    format = stored.formats_of(source)[0]
    assert format is FORMATS[f"int{name[-1]}_g64"]
    assert torch.equal(format.widen(stored.packed(source, format, None)).half(), expected)


def test_experts_are_stacked_packed(tmp_path):
    expected = files.write_quantised(tmp_path, "FP8_DYNAMIC", "qwen3_moe")
    assert_same_weights(model := loaded(tmp_path), expected)
    packed = packed_weights_of(model.model.layers[0].mlp.experts)
    assert [each.format for each in packed.values()] == ["fp8_g128", "fp8_g64"]


def test_sizes_that_no_format_holds_are_widened(tmp_path):
    expected = files.write_quantised(tmp_path, "FP8_DYNAMIC", intermediate_size=72)
    with pytest.warns(
        specfx.SpecfxWarning, match="down_proj.weight, which is fp8, so it is widened"
    ):
        assert_same_weights(loaded(tmp_path), expected)


@pytest.mark.parametrize(
    "method",
    [
        pytest.param(files.gptq_by_importance, marks=pytest.mark.slow),
        *(
            pytest.param(each, marks=pytest.mark.sweep)
            for each in ("FP8_BLOCK", "NVFP4", files.awq)
        ),
    ],
)
def test_a_target_runs_on_its_packed_weights(method, tmp_path, new_reports):
    expected = files.write_quantised(tmp_path, method)
    assert_near(specfx.Speculator(tmp_path), expected)
    (report,) = new_reports()
    # Gate and up then read their inputs in two orders, so they are two kernels.
    apart = ["gated_mlp"] if method is files.gptq_by_importance else []
    assert [each.what for each in report.declined] == apart
    assert_stays_packed(replace(report, declined=()))


@pytest.mark.slow
@on_ranks(2)
def test_fp8_is_sharded_and_runs_sequence_parallel():
    with tempfile.TemporaryDirectory() as name:
        expected = files.write_quantised(Path(name), files.fp8_by_block, intermediate_size=384)
        sharded = specfx.Speculator(name, mesh=dist.group.WORLD, sp_min_tokens=8)
        assert_near(sharded, expected)
        assert_stays_packed(report := specfx.reports()[-1])
        assert all(report.calls.values())

        files.write_quantised(Path(name), files.gptq_by_importance)
        with pytest.raises(specfx.ArgumentError, match=r"o_proj\.weight groups its inputs out of"):
            specfx.Speculator(name, mesh=dist.group.WORLD)


@pytest.mark.parametrize(
    ("method", "part", "value", "cause"),
    [
        ("W4A16", "weight_scale", None, "weight_scale is missing"),
        ("W4A16", "weight_scale", torch.ones(255, 4), r"weight_scale is \[255, 4\]"),
        ("W4A16", "weight_packed", torch.ones(256, 60).int(), r"weight_packed is \[256, 60\]"),
        (files.gptq, "g_idx", torch.zeros(512).int(), "g_idx has groups of unequal sizes"),
        (files.awq, "qzeros", None, "qzeros is missing"),
        (files.modelopt_nvfp4, "pre_quant_scale", torch.ones(512), "pre_quant_scale"),
        (
            "FP8",
            "weight",
            torch.full((256, 512), torch.nan).to(torch.float8_e4m3fn),
            "weight has a NaN",
        ),
    ],
)
def test_a_faulty_tensor_is_named(method, part, value, cause, tmp_path):
    files.write_quantised(tmp_path, method)
    with pytest.raises(specfx.ArgumentError, match=f"{DOWN}.{cause}"):
        loaded(edited(tmp_path, {f"{DOWN}.{part}": value}))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "the method 'bitsandbytes'"),
        ({"quant_method": "gptq", "bits": 3}, "weights of 3 bits"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "the format 'marlin'"),
        ({"quant_method": "awq", "version": "GEMV"}, "the format 'gemv'"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "rotates"),
    ],
)
def test_other_methods_are_left_to_transformers(config, cause):
    with pytest.raises(NeedsWholeLoad, match=cause):
        settings_of(config)


def test_awqs_scales_of_activations_are_not_passed_over(tmp_path):
    files.write_quantised(tmp_path, files.awq)
    edited(tmp_path, {"model.layers.0.mlp.act.scales": torch.ones(512)})
    with pytest.raises(NeedsWholeLoad, match=r"mlp\.act\.scales"):
        QuantisedWeights(str(tmp_path), settings_of({"quant_method": "awq"}))


def write_gpt_oss(folder):
    """Random blocks in OpenAI's layout, and the model that transformers makes of them."""
    model = tiny_model("gpt_oss", num_hidden_layers=2, layer_types=["full_attention"] * 2)
    tensors = {name: each.clone() for name, each in model.state_dict().items()}
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, features = tensors.pop(name).shape
        scales = torch.randint(121, 124, (experts, features, inputs // 32), dtype=torch.uint8)
        blocks = torch.randint(256, (*scales.shape, 16), dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales))
    config = model.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    files.save(tensors, folder)
    return model


def test_gpt_oss_keeps_its_experts_in_mxfp4(tmp_path, new_reports):
    expected = write_gpt_oss(tmp_path)
    assert_same_weights(loaded(tmp_path), expected)
    for eager in (False, True):
        assert_near(specfx.Speculator(tmp_path, eager=eager), expected)
    assert_stays_packed(new_reports()[0])
    edited(tmp_path, {"model.layers.1.mlp.experts.down_proj_scales": None})
    with pytest.raises(
        specfx.ArgumentError, match=r"layers\.1\.mlp\.experts\.down_proj_blocks and"
    ):
        loaded(tmp_path)


@pytest.mark.slow
@on_ranks(2)
def test_gpt_oss_keeps_its_experts_in_mxfp4_on_two_ranks():
    """A rank's experts transpose their weights to and fro, which must not widen them."""
    with tempfile.TemporaryDirectory() as name:
        with mock.patch.object(dist, "is_initialized", return_value=False):  # or one rank saves
            expected = write_gpt_oss(Path(name))
        assert_near(specfx.Speculator(name, mesh=dist.group.WORLD), expected)
    assert_stays_packed(specfx.reports()[-1])
