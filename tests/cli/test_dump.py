"""`specfx dump`, `dump_dir` and TORCH_TRACE."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import sympy
import torch
import torch.distributed as dist

import specfx
from specfx.backend.dump import folders
from specfx.backend.dump.summary import summaries_of
from tests.support import ROOT, STORED
from tests.support.cluster import on_ranks, shared_folder
from tests.support.families import tiny_config
from tests.support.heads import DFlash, flat
from tests.support.models import tiny

LLAMA_70B = ROOT / "examples" / "llama-70b.json"


def config_file(folder, family="llama", **settings):
    tiny(family, torch.bfloat16, **settings).config.to_json_file(path := folder / f"{family}.json")
    return path


def graphs_of(run, *arguments):
    code, out, err = run("dump", *arguments, "--json")
    assert code == 0, err
    document = json.loads(out)
    assert (document["format"], document["format_version"]) == ("specfx.dump", 1)
    return document["graphs"], " ".join(document["notes"])


@pytest.mark.slow
def test_a_70b_model_on_eight_npus_needs_no_weights_and_little_memory():
    command = [sys.executable, "-m", "specfx", "dump", LLAMA_70B, "--tp=8", "--lowering=npu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        out = re.sub(" +", " ", process.stdout.read())
        _, status, usage = os.wait4(process.pid, 0)
    assert (status, usage.ru_maxrss * 1024 < 2e9) == (0, True)
    for words in (
        "2 of 80 layers are traced; layer 1 stands for layers 1-79",
        "2048 or more tokens sequence parallel on, padded to 8*ceiling(T/8)",
        f"each of layers 0-1 2 all_reduce {2 * 7 * 8192 * 2 // 8}*T",
        f"each of layers 0-1 2 reduce_scatter {7 * 8192 * 2}*ceiling(T/8)",
        "4 linear_reduce_scatter",
    ):
        assert words in out


@pytest.mark.parametrize("lowering", ["cpu", "triton"])
def test_it_finds_what_a_real_run_compiles(run, lowering, new_reports):
    graphs, _ = graphs_of(run, "target", "--lowering", lowering)
    specfx.Speculator("target", lowering=lowering).warm_up()
    real = new_reports()[-1]
    assert [(g["lowering"], g["kernels"], g["aten_ops"], g["declined"]) for g in graphs] == [
        (lowering, real.kernels, real.aten_ops, [])
    ]


@pytest.mark.slow
def test_each_kind_of_layer_is_traced_and_repeats_are_folded(run, tmp_path):
    path = config_file(tmp_path, "qwen2", num_hidden_layers=6, max_window_layers=4)
    (graph,), notes = graphs_of(run, path)
    assert (
        "3 of 6 layers are traced; layer 1 stands for layers 1-3; layer 2 stands for layers 4-5"
        in notes
    )
    assert graph["kernels"]["cached_attention"] == 3

    code, out, _ = run(
        "dump", path, "--layers", "all", "--pass", "traced", "--out", tmp_path / "out"
    )
    assert (code, re.findall(r"\+# (.*): as above", out)[:2]) == (0, ["layers 1-3", "layer 5"])
    whole = (tmp_path / "out" / "target.3-in_place.txt").read_text()
    assert re.findall(r"= cached_attention\(.*?, (\d+), 0.0[,)]", whole) == ["0"] * 4 + ["5"] * 2


@pytest.mark.parametrize("tp", [1, 2])
def test_a_mixture_need_not_be_in_bfloat16(run, tmp_path, tp):
    path = config_file(tmp_path, "mixtral", num_hidden_layers=1)
    (graph,), _ = graphs_of(run, path, "--dtype", "float16", "--tp", tp)
    assert graph["kernels"]["moe_experts"] == 1


def test_a_mixture_shows_each_exchange_and_reads_back_the_same(run, tmp_path):
    path, out = config_file(tmp_path, "qwen3_moe", num_hidden_layers=1), tmp_path / "out"
    options = "--option", "moe_comm=all_to_all", "--option", "sp_min_tokens=8"
    _, shown, _ = run("dump", path, "--tp", 4, "--out", out, *options)
    assert run("dump", out)[1] == shown
    (graph,), _ = graphs_of(run, out)
    assert [(c["min_tokens"], c["moe_comm"]) for c in graph["contexts"]] == [
        (1, "all_reduce"),
        (8, "all_to_all"),
    ]
    plain, by_all_to_all = graph["traffic"]
    at_8 = [
        (sent["kind"], sympy.sympify(sent["bytes"]).subs("T", 8))
        for traffic in (plain, by_all_to_all)
        for sent in traffic["collectives"]
        if sent["layers"]
    ]
    row, choices = 48 * 2, 2 * (2 + 8)
    assert set(at_8) == {
        ("all_reduce", 2 * 3 * 2 * row),
        *((kind, 3 * 2 * row) for kind in ("all_gather", "reduce_scatter", "all_to_all")),
        ("all_to_all", 3 * 2 * (row + choices)),
    }
    diff = run("dump", out, "--pass", "expert_parallel.all_to_all")[1]
    assert re.search(r"^\+dispatch_tokens_1: ", diff, re.M)
    assert re.search(r"^-reduce_scatter_\d+: .*# tokens$", diff, re.M)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "op", "count", "is_bare"),
    [(flat, "cached_attention", 2, False), (DFlash, "block_attention", 1, True)],
)
def test_a_head_needs_no_weights_either(run, tmp_path, make, op, count, is_bare):
    head = make().save(tmp_path / "head")
    target = config_file(tmp_path)
    draft = head / "config.json" if is_bare else head
    (_, *drafters), notes = graphs_of(run, target, "--layers", 1, "--draft", draft, "--tp", 2)
    assert [(g["role"], g["num_ranks"], op in g["kernels"]) for g in drafters] == [
        ("draft", 2, True)
    ] * count
    assert ("presumed from its config" in notes, "are traced as [" in notes) == (is_bare, True)


@pytest.mark.slow
def test_the_targets_own_mtp_module_from_a_bare_config(run, tmp_path):
    path = config_file(tmp_path, "deepseek_v3", num_nextn_predict_layers=1, first_k_dense_replace=1)
    graphs, _ = graphs_of(run, path, "--draft", "mtp", "--tp", 2, "--device", "cuda")
    assert [(g["role"], g["is_moe"], g["lowering"]) for g in graphs] == [
        ("target", True, "triton"),
        ("draft", True, "triton"),
    ]


FACTORIES = """
import torch, specfx

def doubles():
    return torch.nn.RMSNorm(8, dtype=torch.float64), (torch.ones(5, 8, dtype=torch.float64),)

def unsummed():
    def block(x):
        return specfx.gather_tokens(specfx.split_tokens(x).cumsum(0), x.shape[0])
    return block, (torch.ones(5, 8),)

def branches():
    return (lambda x: x + 1 if x.sum() > 0 else x), (torch.ones(5, 8),)

def number():
    return 3
"""


@pytest.fixture
def factories(run, tmp_path, monkeypatch):
    (tmp_path / "my_factories.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("my_factories", None)


def test_a_factory_and_what_was_declined(run, factories):
    code, out, _ = run("dump", "my_factories:doubles")
    assert code == 0
    assert re.search(r"rms_norm +runs its reference: there is no kernel for torch.float64", out)


def test_a_call_that_needs_values_shows_its_graph_break(run, factories):
    code, out, err = run("dump", "my_factories:branches")
    assert (code, "graph break" in out, 'device="cpu"' in err) == (1, True, True)


def test_a_refused_graph_is_shown_as_far_as_it_came(run, factories):
    arguments = "my_factories:unsummed", "--tp", 2, "--option", 'replicated=["x"]'
    code, out, err = run("dump", *arguments)
    assert (code, "my_factories.py:9" in err) == (1, True)
    assert re.search(r"in_place .*\n +failed +VerificationError", out)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["my_factories:number"], "must return a transformers model"),
        (["my_factories:absent"], "has no attribute 'absent'"),
        (["./absent"], "there is no such folder"),
        (["my_factories.py"], "not a valid JSON"),
        (["x", "--pass", "recognize"], "did you mean 'recognise'"),
        (["x", "--layers", "0"], "--layers takes"),
        (["x", "--lowering", "ascend"], "lowering cannot be"),
        (["x", "--device", "tpu"], "--device cannot be"),
        (["x", "--out", "."], "nothing is overwritten"),
        (["x", "--out", "my_factories.py"], "cannot be used"),
        ([STORED / "dump-1", "--tp", 2], "only --pass, --json and --out apply"),
        ([STORED / "dump-1", "--pass", "expert_parallel"], "these ran: traced"),
    ],
)
def test_bad_input(run, factories, arguments, message):
    code, out, err = run("dump", *arguments)
    assert (code, out, message in err) == (2, "", True), err


def test_layers_whose_kinds_follow_from_their_numbers_are_all_traced(run, tmp_path):
    kinds = {"attn_layer_period": 3, "attn_layer_offset": 2, "num_experts": 1}
    config = tiny_config("jamba", num_hidden_layers=3, **kinds)
    config.save_pretrained(tmp_path)
    (graph, *_), _ = graphs_of(run, tmp_path)
    assert [graph["kernels"][op] for op in ("selective_scan", "cached_attention")] == [2, 1]


def test_a_config_past_the_limit_of_layers_is_refused(run, tmp_path):
    (tmp_path / "config.json").write_text(LLAMA_70B.read_text().replace(": 80,", ": 1000000,"))
    assert "the limit is 1024" in run("dump", tmp_path)[2]


def test_a_dump_of_format_1_still_opens(run):
    code, out, _ = run("dump", STORED / "dump-1")
    assert (code, "1 reduce_scatter" in out) == (0, True)
    assert "+reduce_scatter_1" in run("dump", STORED / "dump-1", "--pass", "sequence_parallel")[1]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:500], "truncated"),
        (lambda text: text.replace('"format_version":1', '"format_version":2'), "upgrade specfx"),
        (lambda text: text.replace('"rank":0', '"rank":"0"'), "$.graphs[0].rank"),
        (lambda text: text.replace("specfx.dump", "specfx.check"), "its format is"),
    ],
)
def test_a_damaged_dump_is_named(run, tmp_path, damage, message):
    (tmp_path / "dump.json").write_text(damage((STORED / "dump-1" / "dump.json").read_text()))
    code, _, err = run("dump", tmp_path)
    assert (code, message in err, "dump.json" in err) == (2, True, True), err


@pytest.mark.slow
@on_ranks(2)
def test_a_running_program_writes_each_rank_role_and_graph_apart(tmp_path):
    folder = shared_folder(tmp_path)
    target, draft = tiny(num_hidden_layers=1), tiny(num_hidden_layers=1, seed=1)
    specfx.Speculator(target, draft, 2, mesh=dist.group.WORLD, dump_dir=folder).warm_up()
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setenv("SPECFX_DUMP_DIR", str(folder))
        specfx.compile(torch.nn.RMSNorm(4))(torch.ones(3, 4))
    dist.barrier()
    names = [
        f"{r}-rank{rank}-{n}"
        for r, n in (("draft", 1), ("target", 1), ("target", 2))
        for rank in (0, 1)
    ]
    assert sorted(path.parent.name for path in folder.glob("*/index.html")) == sorted(names)
    assert [each.title for each in summaries_of(folders.read(folder).graphs)] == [
        f"{role} graph: dense, lowering cpu, ranks 0-1{sharded}"
        for role, sharded in (
            ("target", ", sharded over 2"),
            ("target", ""),
            ("draft", ", sharded over 2"),
        )
    ]


def test_a_folder_that_cannot_be_written_only_warns(tmp_path, no_grad):
    (tmp_path / "file").touch()
    norm, x = torch.nn.RMSNorm(4), torch.randn(3, 4)
    with pytest.warns(specfx.SpecfxWarning, match="cannot write its dump"):
        torch.testing.assert_close(specfx.compile(norm, dump_dir=tmp_path / "file")(x), norm(x))


@pytest.mark.slow
def test_tlparse_shows_the_stages(tmp_path):
    script = """
import torch
with torch.no_grad():
    torch.compile(torch.nn.RMSNorm(4), backend="specfx")(torch.ones(3, 4))
"""
    traced = os.environ | {"TORCH_TRACE": str(tmp_path / "trace")}
    subprocess.run([sys.executable, "-c", script], env=traced, check=True, timeout=300)
    (log,), tlparse = (tmp_path / "trace").iterdir(), Path(sys.executable).with_name("tlparse")
    subprocess.run([tlparse, log, "--no-browser", "-o", tmp_path / "out"], check=True, timeout=60)
    (stage,) = (tmp_path / "out").glob("*/specfx_target_recognise*")
    assert "= rms_norm(" in stage.read_text()


_ONE_LIGHTNING_LAYER = {"layer_types": ["full_attention", "linear_attention"], "head_dim": 12}


@pytest.mark.parametrize(
    ("family", "settings", "flags", "cause"),
    [
        ("llama", {"is_causal": False}, ["--tp", 2], "its attention is bidirectional"),
        ("llama", {"is_causal": False}, ["--tp", 3], "its attention is bidirectional"),
        ("jetmoe", {"kv_channels": 8}, ["--tp", 2], "cannot be traced without weights"),
        ("minimax", _ONE_LIGHTNING_LAYER, ["--layers", 1], "is not supported"),
    ],
)
def test_a_refusal_gives_the_cause_that_would_hold_without_the_flags(
    run, tmp_path, family, settings, flags, cause
):
    path = config_file(tmp_path, family, num_key_value_heads=2, **settings)
    code, _, err = run("dump", path, *flags)
    assert (code, cause in err) == (2, True), err
    assert err.splitlines()[-1] == run("dump", path)[2].splitlines()[-1]


def test_a_config_with_a_trailing_comma_is_named_with_its_line(run, tmp_path):
    (path := tmp_path / "config.json").write_text('{\n"model_type": "llama",\n}')
    code, _, err = run("dump", path)
    assert (code, bool(re.search("not a valid JSON.* line [23]", err))) == (2, True), err
    assert "Hub" not in err


def test_flags_without_effect_are_said_to_have_none(run, factories):
    flags = "--layers", 1, "--dtype", "float16", "--lowering", "reference", "--device", "cuda"
    code, out, err = run("dump", "my_factories:doubles", *flags)
    assert (code, re.findall(r"(--\w+) has no effect", out)) == (0, ["--layers", "--dtype"])
    assert "--device has no effect, since --lowering is 'reference'" in err
