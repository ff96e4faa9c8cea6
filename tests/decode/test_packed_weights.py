"""Packed formats against the `gguf` package, and models that hold them against widened ones."""

import copy
import json
import re
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import specfx
from specfx.decode.packed.layers import LazyWeight
from specfx.ir import ops
from specfx.ir.packing import ROUNDERS, Packed, rounded
from specfx.lowering.cpu import abi, gguf
from tests.support.checks import check, faults_of
from tests.support.cluster import on_ranks
from tests.support.devices import TRITON_DEVICE
from tests.support.gguf_files import blocks_of, model_for, widened, write_gguf
from tests.support.heads import Eagle3, matrix, scales
from tests.support.interpreter import quick_interpreter
from tests.support.models import plain_decoding, sweep_of, tiny
from tests.support.npu_wheel import NPU_DEVICE, vendor_ops
from tests.support.packed import PROMPTS, assert_near, assert_stays_packed, from_blocks, logits_of
from tests.support.stored import without_dynamo

Q4_K_M = {"format": "q4_k", "formats": {"attn_v": "q6_k", "ffn_down": "q5_k", "output.w": "q6_k"}}
pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize("format", gguf.TYPES)
def test_a_format_holds_exactly_what_its_gguf_type_does(format):
    blocks = blocks_of(torch.randn(3, 37, 512), format)
    weight = Packed(from_blocks(blocks, format), format, 37, torch.float32)
    assert torch.equal(ops.widen(*weight), widened(blocks, format))
    assert weight.data.nbytes * 37 <= 1.03 * 48 * blocks.nbytes


def test_the_smallest_and_largest_powers_of_mxfp4():
    blocks = torch.full((5, 1, 17), 0x11, dtype=torch.uint8)
    blocks[:, 0, 0] = torch.tensor([0, 1, 2, 128, 254])
    weight = Packed(from_blocks(blocks, "mxfp4"), "mxfp4", 5, torch.float32)
    look_up = specfx.compile(lambda ids, data: F.embedding(ids, ops.widen(data, *weight[1:])))
    for actual in (ops.widen(*weight), look_up(torch.arange(5), weight.data)):
        assert torch.equal(actual, widened(blocks, "mxfp4"))


@pytest.mark.parametrize("format", ROUNDERS)
def test_rounding_gives_what_the_gguf_package_does(format):
    weight = torch.randn(5000, 256).bfloat16()
    weight[0], weight[1, :32] = 0, torch.arange(-127, -111, 0.5)
    expected = widened(blocks_of(weight, format), format)
    assert torch.equal(ops.widen(*rounded(weight, format, torch.float32)), expected)


def test_eager_code_sees_a_plain_weight_that_it_cannot_change(monkeypatch):
    monkeypatch.setattr("specfx.decode.packed.layers._ELEMENTS_AT_ONCE", 2000)
    stack = LazyWeight(rounded(torch.randn(2, 37, 64), "q4_0", torch.float32))
    lazy, plain = stack[1], ops.widen(*stack.packed)[1]
    x, bias, ids = torch.randn(3, 64), torch.randn(37), torch.tensor([[36, 0, 17, 17]])
    assert (type(lazy), lazy.shape, lazy.dtype) == (LazyWeight, plain.shape, plain.dtype)
    torch.testing.assert_close(F.linear(x, lazy, bias), F.linear(x, plain, bias))
    assert torch.equal(F.embedding(ids, lazy), plain[ids])
    assert torch.equal(2 * lazy.T, 2 * plain.T)
    with pytest.raises(IndexError):
        F.embedding(torch.tensor([37]), lazy)
    with pytest.raises(specfx.SpecfxError, match="cannot be changed"):
        lazy.mul_(2)


@pytest.mark.parametrize(
    "family", sweep_of(["llama", "granitemoe", "qwen2"], "llama", "granitemoe")
)
def test_a_gguf_target_runs_on_its_packed_weights(family, tmp_path, new_reports):
    path = write_gguf(tmp_path / "m.gguf", model := model_for(family), **Q4_K_M)
    speculator = specfx.Speculator(path, dtype="float32")
    assert_near(speculator, model)
    assert_stays_packed(*new_reports())
    assert speculator._pair.target.weight_bytes < 1.05 * path.stat().st_size
    expected = logits_of(speculator)
    with without_dynamo():
        assert torch.equal(logits_of(specfx.Speculator(path, dtype="float32")), expected)


def test_one_seed_gives_one_text_with_any_drafter(tmp_path):
    target = write_gguf(tmp_path / "target.gguf", model := model_for(), **Q4_K_M)
    draft = write_gguf(tmp_path / "draft.gguf", model, "q8_0")
    speculator = specfx.Speculator(target, draft, draft_weights="int8")
    results = []
    for speculator.num_draft_tokens in (0, 2, 5, 7):
        results.append(speculator.generate(PROMPTS, 24, temperature=0.8, seed=1, eos_token_id=None))
    assert all(each.tokens == results[0].tokens for each in results)
    assert results[-1].stats.num_accepted_tokens > 24


def round_like_llama_cpp(model, format):
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and not name.endswith("gate.weight"):
            kind = "q8_0" if "embed" in name or "lm_head" in name else format
            weight.copy_(widened(blocks_of(weight, kind), kind))
    return model


@pytest.mark.parametrize("family", sweep_of(["phi3", "mixtral", "gemma2", "gpt_neox"], "phi3"))
def test_weights_are_rounded_while_they_load(family, tmp_path, new_reports):
    """Phi-3's gate and up are halves of one weight."""
    (model := model_for(family)).save_pretrained(tmp_path)
    round_like_llama_cpp(model, "q4_0")
    eager = specfx.Speculator(tmp_path, weights="q4_0", eager=True)
    assert eager.generate(PROMPTS, 6).tokens == [plain_decoding(model, p, 6) for p in PROMPTS]
    assert_near(specfx.Speculator(tmp_path, weights="q4_0"), model)
    assert_stays_packed(new_reports()[-1])


def test_what_cannot_be_rounded_is_named(tmp_path):
    (model := tiny()).save_pretrained(tmp_path)
    with pytest.warns(specfx.SpecfxWarning, match="cannot round .*100% of LlamaForCausalLM"):
        specfx.Speculator(tmp_path, weights="q8_0")
    with pytest.raises(specfx.ArgumentError, match="the target is a loaded model"):
        specfx.Speculator(model, weights="q8_0")
    with pytest.raises(specfx.ArgumentError, match="did you mean 'q4_0'"):
        specfx.Speculator(tmp_path, weights="q4_k")


def test_a_packed_model_is_copied_but_not_saved(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", model_for())
    model, ids = specfx.Speculator(path, path).draft_model, torch.tensor(PROMPTS[1:])
    assert torch.equal(copy.deepcopy(model)(ids).logits, model(ids).logits)
    with pytest.raises(specfx.SpecfxError, match="packed weights has no state_dict"):
        model.state_dict()


def test_a_weight_that_other_ops_read_is_widened_and_reported(new_reports):
    weight, x = rounded(torch.randn(8, 32), "q8_0", torch.float32), torch.randn(3, 32)

    def run(x, data):
        plain = ops.widen(data, *weight[1:])
        return F.linear(x, plain) + plain.sum()

    torch.testing.assert_close(specfx.compile(run)(x, weight.data), run(x, weight.data))
    (report,) = new_reports()
    assert [each.what for each in report.declined] == ["widen"]


@pytest.mark.parametrize("family", sweep_of(["llama", "granitemoe"], "llama"))
@on_ranks(2)
def test_each_rank_packs_its_own_slice(family):
    with tempfile.TemporaryDirectory() as folder:
        model = model_for(family)
        path = write_gguf(Path(folder, "m.gguf"), model, "q4_k", {"attn_output": "q5_0"})
        settings = {"mesh": dist.group.WORLD, "dtype": "float32"}
        sharded = specfx.Speculator(path, sp_min_tokens=8, **settings)
        assert_near(sharded, model)
        assert_stays_packed(report := specfx.reports()[-1])
        assert all(report.calls.values())
        assert sharded._pair.target.weight_bytes < 0.58 * path.stat().st_size

        write_gguf(path, model, "q4_k")
        with pytest.raises(
            specfx.ArgumentError, match=r"o_proj\.weight is Q4_K, whose blocks of 256"
        ):
            specfx.Speculator(path, **settings)
        draft = specfx.Speculator(model, path, eager=True, **settings).draft_model
        assert draft.model.layers[0].self_attn.o_proj.weight.shape == (256, 256)  # it stays whole


@pytest.mark.parametrize(
    "family",
    [
        pytest.param("llama", marks=pytest.mark.slow),
        pytest.param("granitemoe", marks=pytest.mark.sweep),
    ],
)
def test_triton_reads_them_too(family, tmp_path, new_reports):
    path = write_gguf(tmp_path / "m.gguf", model := model_for(family), **Q4_K_M)
    with quick_interpreter():
        assert_near(
            specfx.Speculator(path, dtype="float32", device=TRITON_DEVICE, lowering="triton"), model
        )
    assert_stays_packed(report := new_reports()[0], "triton")
    assert "linears_packed_triton" in report.code["plain"]


@pytest.mark.slow
def test_an_npu_holds_them_as_its_kernel_takes_them(tmp_path, new_reports):
    model = model_for(tie_word_embeddings=True)
    path = write_gguf(tmp_path / "m.gguf", model, "q4_0", {"token_embd": "q8_0", "attn_v": "q4_k"})
    speculator = specfx.Speculator(
        path, dtype="float16", device=NPU_DEVICE, lowering="npu", npu_chip="A2"
    )
    with vendor_ops():
        assert_near(speculator, model)
    (report,) = new_reports()
    assert [each.what for each in report.declined] == ["widen"]
    assert report.code["plain"].count("torch.ops.npu.npu_weight_quant_batchmatmul") == 7
    assert speculator._pair.target.weight_bytes < 1.05 * path.stat().st_size


@pytest.mark.parametrize("eager", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_head_borrows_packed_weights(eager, tmp_path):
    head, wide = Eagle3(taps=(0, 1, 1)), {48: 256, 96: 512, 144: 768, 97: 259}
    head.changed(hidden_size=256, vocab_size=259).config["draft_vocab_size"] = 259
    shapes = {name: [wide.get(n, n) for n in x.shape] for name, x in head.tensors.items()}
    own = (name for name in shapes if not re.search("lm_head|embed_tokens", name))
    head.tensors = {n: (matrix if shapes[n][1:] else scales)(*shapes[n]) for n in own}
    path, folder = (
        write_gguf(tmp_path / "m.gguf", model := model_for()),
        head.save(tmp_path / "head"),
    )
    packed = specfx.Speculator(path, folder, dtype="float32", eager=eager)
    assert {each.action for each in packed.wiring.bindings} == {"borrowed"}
    expected = specfx.Speculator(model, folder, eager=True).draft_logits(PROMPTS[0])[0]
    error = (packed.draft_logits(PROMPTS[0])[0] - expected).norm() / expected.norm()
    assert error < (1e-5 if eager else 0.04)


@pytest.mark.slow
def test_check_passes_a_packed_model_and_names_a_kernel_that_misreads_one(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", model_for(), formats={"ffn_down": "mxfp4"})
    assert faults_of(results := check(path, tokens=6, dtype="float32")) == {}
    assert "target: lower" in [each.topic for each in results.correctness]
    with mock.patch(
        "specfx.lowering.cpu.packed.FORMAT_PLACES",
        abi.FORMAT_PLACES | {"q8_0": abi.FORMAT_PLACES["q4_0"]},
    ):
        assert re.match(
            "embedding|linear", faults_of(check(path, tokens=6, dtype="float32"))["target: lower"]
        )


@pytest.mark.slow
def test_dump_and_bench_take_a_file(tmp_path, run):
    path = write_gguf(tmp_path / "m.gguf", model_for(), "q4_0")
    status, out, err = run("dump", path, "--tp", 2, "--json")
    assert status == 0, err
    (graph,) = (document := json.loads(out))["graphs"]
    assert (graph["kernels"]["widen"], document["notes"]) == (9, [])
    asked = "--prompt", "ab", "--max-new-tokens", 3, "--no-inductor", "--json"
    status, out, err = run("bench", path, *asked)
    assert status == 0, err
    assert "widened copies" in json.loads(out)["notes"][0]
