"""A second Speculator runs the first one's graphs without Dynamo, and never a stale one."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from functools import partial
from itertools import count
from pathlib import Path
from types import FunctionType
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from transformers.models.llama import modeling_llama as llama

import specfx
from specfx.backend import stored
from specfx.cache import cache_folder
from specfx.decode.steps import compiled_model
from specfx.decode.steps.runner import ModelRunner
from specfx.options import Options
from specfx.passes import in_place
from tests.support.cluster import on_ranks
from tests.support.models import plain_decoding, random_prompt, sweep_of, tiny
from tests.support.stored import Traces, remove_stored_graphs, stored_graphs, without_dynamo

PROMPTS = [random_prompt(9), random_prompt(1)]
OTHER_FAMILIES = ["mixtral", "deepseek_v3", "gpt2"]


def small(**overrides):
    return tiny(**{"num_hidden_layers": 1, **overrides})


def assert_right(speculator, model, prompts=PROMPTS):
    assert speculator.generate(prompts, 8).tokens == [plain_decoding(model, p, 8) for p in prompts]


def reports_of(run):
    before = len(specfx.reports())
    run()
    return [asdict(report) for report in specfx.reports()[before:]]


def why_not_stored():
    return [each.reason for each in specfx.reports()[-1].declined if "storing" in each.what]


@pytest.fixture(scope="module")
def first_entry():
    for family in OTHER_FAMILIES:  # a step reads transformers' table of the classes built so far
        small(family=family)
    remove_stored_graphs()
    specfx.Speculator(small()).warm_up()
    (path,) = stored_graphs()
    return path, path.read_bytes()


@pytest.fixture
def entry(first_entry, own_graphs):
    """The cache holds the graph of `small()`, and nothing else."""
    path, content = first_entry
    path.write_bytes(content)
    path.chmod(0o600)
    with without_dynamo():
        specfx.Speculator(small()).warm_up()
    return path


def test_a_stored_graph_serves_other_weights_and_every_size(entry):
    model = small(seed=3)
    with without_dynamo():
        for settings in ({}, {"draft": "ngram", "num_draft_tokens": 4}):
            assert_right(specfx.Speculator(model, **settings), model)
        assert_right(specfx.Speculator(model), model, [random_prompt(200)] * 6)


@pytest.mark.usefixtures("own_graphs")
@pytest.mark.parametrize("family", sweep_of(OTHER_FAMILIES, "mixtral"))
def test_a_stored_start_reports_what_a_fresh_one_does(family):
    """DeepSeek has a second graph, for a single token."""
    model = small(family=family)

    def run():
        assert_right(specfx.Speculator(model, "ngram", 2), model)

    fresh = reports_of(run)
    with without_dynamo():
        assert reports_of(run) == fresh
    assert fresh[0]["replays"]["replayed"]


def test_a_dump_is_the_same_with_a_stored_graph_and_without(entry, tmp_path):
    def files_of(name):
        specfx.Speculator(small(), dump_dir=tmp_path / name).warm_up()
        files = sorted(path for path in (tmp_path / name).rglob("*") if path.is_file())
        return [path.read_bytes() for path in files]

    with_one = files_of("with")
    remove_stored_graphs()
    assert with_one == files_of("without") != []


def mlp_of(model):
    return model.model.layers[0].mlp


def with_constant(function, old, new):
    """The function as it would be after an edit of its file."""
    constants = tuple(new if each == old else each for each in function.__code__.co_consts)
    assert constants != function.__code__.co_consts
    return FunctionType(function.__code__.replace(co_consts=constants), function.__globals__)


def twice(module, inputs, output):
    return 2 * output


def _set(owner_of, name, value):
    return lambda model, patch: patch.setattr(owner_of(model), name, value, raising=False)


# Each leaves the config and the weights' shapes as they are, and changes the tokens.
CHANGES = {
    "attribute": _set(
        lambda model: model.model.layers[0].input_layernorm, "variance_epsilon", 30.0
    ),
    "hook": lambda model, _: mlp_of(model).register_forward_hook(twice),
    "replaced module": _set(mlp_of, "act_fn", nn.Tanh()),
    "method of a module": _set(mlp_of, "forward", torch.relu),
    "method of a class": _set(lambda _: llama.LlamaMLP, "forward", nn.Identity.forward),
    "edited method": _set(
        lambda _: llama.LlamaRMSNorm, "forward", with_constant(llama.LlamaRMSNorm.forward, 2, 4)
    ),
    "function of the model's file": _set(lambda _: llama, "rotate_half", torch.neg),
    "function of torch": _set(lambda _: F, "silu", F.relu),
    "tied weights": lambda model, _: setattr(
        mlp_of(model).up_proj, "weight", mlp_of(model).gate_proj.weight
    ),
}


@pytest.mark.parametrize("change", [name for name in CHANGES if name != "tied weights"])
def test_no_changed_model_gets_the_stored_graph(entry, change, monkeypatch):
    model, running = small(), specfx.Speculator(loaded := small())
    with without_dynamo():
        running.generate(PROMPTS, 2)
        for each in (model, loaded):
            CHANGES[change](each, monkeypatch)
        with pytest.raises(Traces):
            specfx.Speculator(model).warm_up()
        with pytest.raises(Traces):
            running.generate(PROMPTS, 2)


@pytest.mark.parametrize("change", sweep_of(CHANGES, "attribute", "hook"))
def test_a_change_from_a_callback_reaches_the_next_step(entry, change):
    def answer(**options):
        with pytest.MonkeyPatch.context() as patch:
            model, chunks = small(), count()

            def on_chunk(_):
                if next(chunks) == 3:
                    CHANGES[change](model, patch)

            speculator = specfx.Speculator(model, **options)
            return speculator.generate(PROMPTS[:1], 24, on_chunk=on_chunk).tokens[0]

    assert answer() == answer(eager=True) != plain_decoding(small(), PROMPTS[0], 24)


def test_a_graph_of_tied_weights_does_not_serve_untied_ones(own_graphs):
    CHANGES["tied weights"](tied := small(), None)
    specfx.Speculator(tied).warm_up()
    assert stored_graphs()
    runner = ModelRunner(tied, Options())
    with without_dynamo():
        runner.warm_up()
        mlp_of(tied).up_proj.weight = nn.Parameter(mlp_of(tied).up_proj.weight + 1)
        with pytest.raises(Traces):
            runner.states_of([1, 2])


def _edited(module):
    def edit(patch):
        read = Path.read_bytes
        patch.setattr(Path, "read_bytes", lambda p: read(p) + b"#" * p.samefile(module.__file__))
        patch.setattr(stored, "own_source", stored.own_source.__wrapped__)

    return edit


SURROUNDINGS = {
    "specfx's version": _edited(specfx),
    "a pass": _edited(in_place),
    "the model's source": _edited(llama),
    "torch": lambda patch: patch.setattr(torch, "__version__", f"{torch.__version__}.post1"),
    "transformers": lambda patch: patch.setattr(compiled_model, "version", lambda _: "0.1"),
    "an edit since the import": lambda patch: (
        patch.setattr(stored, "own_source", stored.own_source.__wrapped__),
        patch.setattr(stored, "IMPORTED_AT", 0),
    ),
    "what a function of torch calls": lambda patch: patch.setattr(
        torch, "embedding", lambda weight, ids, *_: -weight[ids]
    ),
    "a function of torch for another": lambda patch: patch.setattr(torch, "relu", torch.tanh),
    "processor": lambda patch: patch.setattr("platform.machine", lambda: "other"),
}
OTHERS = {
    "config": lambda: ModelRunner(small(rms_norm_eps=0.1), Options()),
    "config that no step reads": lambda: ModelRunner(small(initializer_range=0.1), Options()),
    "dtype": lambda: ModelRunner(small().bfloat16(), Options()),
    "options": lambda: ModelRunner(small(), Options(lowering="reference")),
    "role": lambda: ModelRunner(small(), Options(role="draft")),
    "taps": lambda: ModelRunner(small(), Options(), taps=(1,)),
}


@pytest.mark.parametrize("part", SURROUNDINGS)
def test_the_key_covers_the_surroundings(entry, part, monkeypatch):
    speculator = specfx.Speculator(small())
    SURROUNDINGS[part](monkeypatch)
    with without_dynamo(), pytest.raises(Traces):
        speculator.warm_up()


@pytest.mark.parametrize("part", OTHERS)
def test_the_key_covers_the_request(entry, part):
    with without_dynamo():
        ModelRunner(small(), Options()).warm_up()
        with pytest.raises(Traces):
            OTHERS[part]().warm_up()


@pytest.mark.parametrize(
    "mode",
    [
        lambda: torch.autocast("cpu"),
        lambda: torch.device("cpu"),
        lambda: torch.compiler.set_stance("force_eager"),
        lambda: torch.compiler.config.patch(force_disable_caches=True),
    ],
)
def test_a_mode_leaves_the_call_to_dynamo(entry, mode):
    with without_dynamo(), mode(), pytest.raises(Traces):
        specfx.Speculator(small()).warm_up()


def test_a_graph_with_the_users_code_is_not_stored_and_the_report_says_so(own_graphs):
    CHANGES["hook"](model := small(), None)
    assert_right(specfx.Speculator(model), model)
    assert not stored_graphs()
    (reason,) = why_not_stored()
    assert "such as a hook" in reason


def test_a_graph_with_a_patched_method_of_tensors_is_not_stored(own_graphs):
    with mock.patch.object(torch.Tensor, "pow", lambda x, _: x * x * x * x):
        assert_right(specfx.Speculator(model := small()), model)
    assert not stored_graphs()
    assert why_not_stored() == ["Tensor.pow has been replaced, so each process traces it"]


def test_a_damaged_entry_is_made_anew(entry):
    entry.write_bytes(entry.read_bytes()[:-100])
    assert_right(specfx.Speculator(model := small()), model)
    with without_dynamo():
        assert_right(specfx.Speculator(model), model)


def test_a_folder_that_others_can_write_is_neither_read_nor_written(entry):
    content, model = entry.read_bytes(), small()
    cache_folder().chmod(0o770)
    try:
        assert_right(specfx.Speculator(model), model)
    finally:
        cache_folder().chmod(0o700)
    (reason,) = why_not_stored()
    assert "can be written by other users" in reason
    assert entry.read_bytes() == content


@pytest.mark.slow
@pytest.mark.usefixtures("own_graphs")
@on_ranks(2)
def test_ranks_load_their_own_graphs_or_all_trace():
    specfx.Speculator(whole := small()).warm_up()  # both ranks write this entry at once
    expected = [plain_decoding(whole, prompt, 8) for prompt in PROMPTS]

    def run():
        sharded = specfx.Speculator(small(), mesh=dist.group.WORLD, sp_min_tokens=8)
        assert sharded.generate(PROMPTS, 8).tokens == expected

    (fresh,) = reports_of(run)
    assert all(fresh["calls"].values())
    with without_dynamo():
        assert reports_of(run) == [fresh]
        specfx.Speculator(whole).warm_up()

    dist.barrier()
    assert len(stored_graphs()) == 3
    wrapped = partial(llama.rotate_half)  # which fails a guard on one rank alone
    compiled = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with mock.patch.object(llama, "rotate_half", llama.rotate_half if dist.get_rank() else wrapped):
        run()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == compiled + 1


@pytest.mark.slow
@pytest.mark.usefixtures("own_graphs")
def test_a_second_process_prints_the_same_and_traces_nothing(checkpoints):
    def run(hash_seed):
        command = "generate target --draft draft --prompt Hello --num-draft-tokens 3 --json"
        done = subprocess.run(
            [sys.executable, "-m", "specfx", *command.split(), "--max-new-tokens", "12"],
            cwd=checkpoints,
            env=os.environ | {"PYTHONHASHSEED": hash_seed, "TORCH_LOGS": "dynamo"},
            capture_output=True,
            check=True,
            text=True,
            timeout=300,
        )
        document = json.loads(done.stdout)
        return done.stderr.count("start tracing"), document["outputs"], document["reports"]

    (traces, *fresh), (later_traces, *later) = run("1"), run("2")
    assert (traces, later_traces) == (2, 0)
    assert later == fresh
