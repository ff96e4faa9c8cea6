"""vLLM generates with specfx, and its workers' reports show what ran."""

import functools
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from specfx.backend.dump.folders import read
from specfx.vllm import compilation_config, compiling, private
from tests.support.families import tiny_config, tiny_model
from tests.vllm.conftest import SIZES
from tests.vllm.engines import PROMPTS, TIMEOUT, run, run_on_two, started
from tests.vllm.layers import OWN_PIPELINE, SUMS_AS_OPS

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# What a GPU's graphs hold.
CUDA_SPELLINGS = (
    SUMS_AS_OPS,
    mock.patch.object(MoERunner, "_select_forward", return_value=torch.ops.vllm.moe_forward),
)


@functools.cache
def eager_tokens(folder):
    return run_on_two(folder, enforce_eager=True).tokens


def assert_sharded(report, layers):
    assert report.collectives["reduce_scatter"] == 2 * layers + 1
    assert "all_reduce" not in report.collectives
    assert (
        report.calls["sequence_parallel"] > 0,
        report.forward_context.group_name is not None,
    ) == (True, True)


def test_a_real_model_gives_its_eager_tokens_on_our_kernels():
    prompts = ["The capital of France is", "def is_prime(n):"]
    outcome = run(SMOLLM, prompts, compilation_config=compilation_config())
    assert outcome.tokens == run(SMOLLM, prompts, enforce_eager=True).tokens
    (report,) = outcome.reports_of("target")
    kernels = {"rms_norm": 1, "add_rms_norm": 60, "linear": 90, "gated_mlp": 30, "rope": 60}
    kernels |= {"embedding": 1, "paged_attention": 30}
    assert (report.lowering, report.kernels, report.declined) == ("cpu", kernels, ())
    assert report.code["plain"].count("cpu_program(") == 1


@pytest.mark.filterwarnings("ignore:.*MoE layer is opaque")
@pytest.mark.parametrize("patches", [(), CUDA_SPELLINGS], ids=["CPU", "CUDA"])
@pytest.mark.parametrize(("name", "layers"), [("dense", 2), ("moe", 3)])
def test_sequence_parallel_gives_the_eager_tokens_at_every_count(folders, name, layers, patches):
    config = compilation_config(
        sequence_parallel=True, moe_comm="auto" if patches else "all_to_all"
    )
    outcome = run_on_two(folders[name], patches=patches, compilation_config=config)
    assert outcome.tokens == eager_tokens(folders[name])
    for report in outcome.reports_of("target"):
        assert_sharded(report, layers)
        assert (report.is_moe, report.calls["plain"]) == (name == "moe", 0)
        assert report.kernels["add_rms_norm"] == 2 * layers
        assert ("torch.ops.vllm.moe_forward" in report.code["plain"]) == (
            bool(patches) and report.is_moe
        )
        is_declined = any("vLLM's MoE layer is opaque" in each.reason for each in report.declined)
        assert is_declined == (report.is_moe and not patches)


def test_a_second_start_follows_its_own_options(folders, tmp_path):
    """All engines share one cache folder, and these a folder for dumps."""
    for threshold in (3, 30):
        config = compilation_config(sp_min_tokens=threshold, dump_dir=str(tmp_path))
        outcome = run_on_two(folders["dense"], compilation_config=config)
        assert outcome.tokens == eager_tokens(folders["dense"])
        for report in outcome.reports_of("target"):
            assert (report.sp_min_tokens, min(report.calls.values()) > 0) == (threshold, True)
    dumped = [(g.rank, g.contexts[-1].min_tokens) for g in read(tmp_path).graphs]
    assert dumped == [(0, 3), (0, 30), (1, 3), (1, 30)]


def test_pipeline_stages_give_the_eager_tokens(folders):
    settings = {"pipeline_parallel_size": 2, "tensor_parallel_size": 1}
    outcome = run_on_two(folders["dense"], compilation_config=compilation_config(), **settings)
    assert outcome.tokens == eager_tokens(folders["dense"])
    first, last = outcome.reports_of("target")
    assert [each.kernels["gated_mlp"] for each in (first, last)] == [1, 1]
    assert ("embedding" in first.kernels, "embedding" in last.kernels) == (True, False)


def test_attention_that_lays_its_cache_out_otherwise_stays_vllms(folders):
    other = mock.patch.object(private, "_PLAIN_PAGES", ())
    config = compilation_config(sp_min_tokens=500)  # a key of its own in the cache
    outcome = run_on_two(folders["dense"], patches=[other], compilation_config=config)
    assert outcome.tokens == eager_tokens(folders["dense"])
    for report in outcome.reports_of("target"):
        assert "paged_attention: vLLM's own kernel runs, since it lays" in str(report)
        assert "paged_attention" not in report.kernels


run_on_one = functools.partial(run, skip_tokenizer_init=True)


def test_a_hybrid_gives_transformers_tokens(tmp_path):
    """vLLM's eager mode on a CPU does not, for this family."""
    model = tiny_model("lfm2", **SIZES, num_hidden_layers=2, layer_types=["conv", "full_attention"])
    model.config.update({"conv_dim": 128, "block_dim": 128})  # which only vLLM reads
    model.save_pretrained(tmp_path)
    outcome = run_on_one(str(tmp_path), compilation_config=compilation_config())
    for prompt, tokens in zip(PROMPTS * 2, outcome.tokens, strict=True):
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        assert tokens == logits.argmax(-1).tolist()
    (report,) = outcome.reports_of("target")
    assert (report.kernels["paged_attention"], report.aten_ops["vllm::short_conv"]) == (1, 1)


def test_gemmas_assistant_is_a_drafter_and_reads_the_pages_that_the_target_wrote(tmp_path):
    """Its target has windows, and layers that share their keys."""
    kinds = ["sliding_attention", "full_attention"]
    sizes = SIZES | {"global_head_dim": 64, "num_kv_shared_layers": 2, "vocab_size": 8}
    sizes |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    target = tiny_model("gemma4_text", **sizes, num_hidden_layers=4, layer_types=kinds * 2)
    own = tiny_config("gemma4_text", **sizes, num_hidden_layers=2, layer_types=kinds)
    config = transformers.Gemma4AssistantConfig(text_config=own, backbone_hidden_size=128)
    transformers.Gemma4AssistantForCausalLM(config).save_pretrained(tmp_path / "assistant")
    target.save_pretrained(tmp_path / "target")
    drafting = {"model": str(tmp_path / "assistant"), "num_speculative_tokens": 2, "method": "mtp"}
    start = functools.partial(run_on_one, str(tmp_path / "target"), speculative_config=drafting)
    ours, theirs = start(compilation_config=compilation_config()), start(enforce_eager=True)
    assert (ours.tokens, ours.acceptance) == (theirs.tokens, theirs.acceptance)
    layers = [ours.reports_of(role)[0].kernels["paged_attention"] for role in ("target", "draft")]
    assert layers == [4, 2]


def speculation(folders, method, **settings):
    own = {
        "draft_model": {"model": folders["draft"]},
        "eagle3": {"model": folders["head"]},
        "ngram": {"prompt_lookup_max": 3, "prompt_lookup_min": 1},
    }
    return {"method": method, "num_speculative_tokens": 3, **own[method], **settings}


@functools.cache
def speculate(target, settings, **options):
    config = compilation_config(**json.loads(options.get("options", "{}")))
    return run_on_two(target, speculative_config=json.loads(settings), compilation_config=config)


def outcome_of(folders, method, settings=None, **options):
    target = folders["moe" if method == "eagle3" else "dense"]
    settings = json.dumps(speculation(folders, method, **settings or {}))
    outcome = speculate(target, settings, options=json.dumps(options))
    assert outcome.tokens == eager_tokens(target)
    return outcome


@pytest.mark.parametrize("method", ["draft_model", "ngram", "eagle3"])
def test_acceptance_is_the_same_with_sequence_parallelism_on_and_off(folders, method):
    on, off = (outcome_of(folders, method, sequence_parallel=each) for each in (True, False))
    assert on.acceptance == off.acceptance
    assert 0 < on.acceptance["accepted_tokens"] < on.acceptance["draft_tokens"]
    assert all(report.sp_min_tokens is None for own in off.reports for report in own)
    for role in ("target",) if method == "ngram" else ("target", "draft"):
        for report in on.reports_of(role):
            context = report.forward_context
            is_moe = (role, method) == ("target", "eagle3")
            assert (context.role, context.is_moe, context.sequence_parallel) == (role, is_moe, True)


def test_a_second_start_takes_target_and_drafter_from_vllms_cache(folders):
    first = outcome_of(folders, "eagle3", sequence_parallel=True)
    second = run_on_two(
        folders["moe"],
        patches=[mock.patch.object(compiling, "compile_graph", side_effect=AssertionError)],
        speculative_config=speculation(folders, "eagle3"),
        compilation_config=compilation_config(sequence_parallel=True),
    )
    assert (second.tokens, second.acceptance) == (first.tokens, first.acceptance)
    for role in ("target", "draft"):
        for ours, theirs in zip(second.reports_of(role), first.reports_of(role), strict=True):
            assert (ours.code, ours.calls) == (theirs.code, theirs.calls)


@pytest.mark.parametrize(
    ("method", "settings", "options"),
    [("eagle3", {"enforce_eager": True}, {}), ("draft_model", {}, {"eager": True})],
)
def test_an_eager_drafter_is_never_traced(folders, method, settings, options):
    outcome = outcome_of(folders, method, settings, sequence_parallel=True, draft_options=options)
    assert outcome.acceptance == outcome_of(folders, method, sequence_parallel=True).acceptance
    for target, draft in zip(*map(outcome.reports_of, ("target", "draft")), strict=True):
        assert (target.lowering, target.forward_context.sequence_parallel) == ("cpu", True)
        context = draft.forward_context
        assert (draft.lowering, context.role, context.is_moe) == ("eager", "draft", False)
        assert not context.sequence_parallel


def test_the_passes_alone_shard_the_graphs_above_the_threshold(folders):
    config = compilation_config(passes_only=True, sp_min_tokens=3) | {"splitting_ops": []}
    patches = *OWN_PIPELINE, *CUDA_SPELLINGS
    settings = {"patches": patches, "compilation_config": config, "optimization_level": 0}
    outcome, from_the_cache = (run_on_two(folders["dense"], **settings) for _ in range(2))
    assert outcome.tokens == from_the_cache.tokens == eager_tokens(folders["dense"])
    for few, many in (*outcome.reports, *from_the_cache.reports):
        assert (few.forward_context.sequence_parallel, many.forward_context.role) == (
            False,
            "target",
        )
        assert [each.reason for each in few.declined] == ["this graph is for fewer than 3 tokens"]
        assert (many.sp_min_tokens, many.collectives["reduce_scatter"], many.declined) == (3, 5, ())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def gather_rows(communicator, tensors, dim, sizes):
    gathered = [[None] * communicator.world_size for _ in tensors]
    for parts, tensor in zip(gathered, tensors, strict=True):
        dist.all_gather_object(parts, tensor, communicator.cpu_group)
    return [torch.cat(parts, dim) for parts in gathered]


def sum_own_rows(communicator, tensor, dim, sizes):
    dist.all_reduce(total := tensor.clone(), group=communicator.cpu_group)
    return total.split(sizes, dim)[communicator.rank_in_group]


def test_data_parallel_ranks_that_share_their_experts_give_the_eager_tokens(folders):
    """A CPU's communicator lacks the two collectives by which tokens reach the experts."""
    uneven = mock.patch.multiple(
        CpuCommunicator, all_gatherv=gather_rows, reduce_scatterv=sum_own_rows
    )
    meeting = {"VLLM_DP_SIZE": "2", "VLLM_DP_MASTER_PORT": str(free_port())}

    def start(rank):
        own = {"VLLM_DP_RANK": str(rank), "VLLM_DP_RANK_LOCAL": str(rank), **meeting}
        patches = uneven, *CUDA_SPELLINGS, mock.patch.dict(os.environ, own)
        return started(
            folders["moe"],
            patches=patches,
            skip_tokenizer_init=True,
            compilation_config=compilation_config(),
        )

    with start(0) as first, start(1) as second:
        for outcome in (first(), second()):
            assert outcome.tokens == eager_tokens(folders["moe"])
            assert outcome.reports_of("target")[0].kernels["paged_attention"] == 3


def test_a_request_through_vllm_serve(folders, tmp_path):
    """With nothing patched, and the engine and its workers in processes of their own."""
    port, log, config = free_port(), tmp_path / "log", compilation_config(sequence_parallel=True)
    command = [
        *(Path(sys.executable).with_name("vllm"), "serve", folders["dense"], "-tp=2"),
        *("--host=127.0.0.1", f"--port={port}", "--skip-tokenizer-init", "--dtype=float32"),
        *("--max-model-len=128", f"--kv-cache-memory-bytes={1 << 27}"),
        *("--compilation-config", json.dumps(config)),
    ]
    body = {"prompt": PROMPTS[3], "max_tokens": 12, "temperature": 0, "return_token_ids": True}
    headers = {"Content-Type": "application/json"}
    url = f"http://127.0.0.1:{port}/v1/completions"
    with log.open("w") as file:
        server = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
    try:
        deadline = time.monotonic() + TIMEOUT
        while "startup complete" not in log.read_text():
            assert (server.poll(), time.monotonic() < deadline) == (None, True), log.read_text()
            time.sleep(0.5)
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=60) as response:
            (choice,) = json.load(response)["choices"]
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    assert choice["token_ids"] == eager_tokens(folders["dense"])[3]
    assert "sequence parallel always" in log.read_text()
