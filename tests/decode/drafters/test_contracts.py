"""Which weights a drafter borrows, on modules of a user's own."""

import gc
import logging
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import ProfilerActivity, profile

import specfx
from tests.support.cluster import on_ranks, same_everywhere
from tests.support.models import VOCAB, tiny

pytestmark = pytest.mark.usefixtures("no_grad")


class Holder(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, ids):
        return self.lm_head(self.model.embed_tokens(ids))


def model(seed=0, rows=10, width=4, **others):
    torch.manual_seed(seed)
    inner = Holder(embed_tokens=nn.Embedding(rows, width), **others)
    return Holder(model=inner, lm_head=nn.Linear(width, rows, bias=False))


def actions(bindings):
    return {binding.name: binding.action for binding in bindings}


def weights(each):
    return each.model.embed_tokens.weight, each.lm_head.weight


@pytest.mark.parametrize("contract", ["eagle", "eagle3", "mtp", "dflash"])
@pytest.mark.parametrize("head", ["None", "unset", "meta", "missing", "identical", "distinct"])
@pytest.mark.parametrize("embedding", ["None", "missing", "identical", "distinct"])
def test_what_is_absent_or_identical_is_borrowed_and_its_copy_freed(contract, head, embedding):
    target, drafter, missing = model(), model(), []
    old = [weakref.ref(weight) for weight in weights(drafter)]
    parts = (drafter.model, "model.embed_tokens", embedding), (drafter, "lm_head", head)
    for owner, name, state in parts:
        attribute = name.rpartition(".")[2]
        if state in ("missing", "distinct"):
            getattr(owner, attribute).weight[-1, -1] += 1
            missing += [f"{name}.weight"] * (state == "missing")
        elif state == "unset":
            delattr(owner, attribute)
        elif state != "identical":
            setattr(owner, attribute, nn.Linear(4, 10, False, "meta") if state == "meta" else None)

    bindings = specfx.bind_weights(drafter, target, contract, missing=missing)
    for (_, name, state), binding, ours, theirs, copy in zip(
        parts, bindings, weights(drafter), weights(target), old, strict=False
    ):
        reason = {"identical": "identical", "distinct": "values differ"}.get(state, "has none")
        assert (binding.name, reason in binding.reason) == (name, True)
        is_kept = state == "distinct"
        assert (binding.action, ours is theirs) == ("kept" if is_kept else "borrowed", not is_kept)
        assert (copy() is None) != is_kept


def test_another_shape_dtype_or_bias_is_kept():
    biased = model()
    biased.lm_head.bias = nn.Parameter(torch.zeros(10))
    for drafter, reason in (
        (model(rows=6), "shape"),
        (model().double(), "dtype"),
        (biased, "differ"),
    ):
        head = specfx.bind_weights(drafter, model(), "eagle")[1]
        assert (head.action, reason in head.reason) == ("kept", True)


def test_an_absent_part_of_another_shape_is_an_error_and_nothing_changes():
    drafter = model()
    drafter.lm_head, before = nn.Linear(4, 6, False, "meta"), drafter.model.embed_tokens.weight
    with pytest.raises(
        specfx.ArgumentError, match=r"lm_head.weight is missing.*\[10, 4\], not \[6, 4\]"
    ):
        specfx.bind_weights(drafter, model(), "eagle3")
    assert drafter.model.embed_tokens.weight is before


def test_the_targets_embedding_is_found_under_its_other_names():
    plain, gpt2 = model(), tiny("gpt2")
    table = plain.model.embed_tokens
    renamed = Holder(model=Holder(embedding=table), lm_head=plain.lm_head)
    tower = Holder(embed_tokens=nn.Embedding(10, 4))
    for target, expected in [
        (renamed, weights(plain)),
        (Holder(vision_tower=tower, language_model=plain), weights(plain)),
        (
            Holder(model=Holder(vision=tower, language_model=plain.model), lm_head=plain.lm_head),
            weights(plain),
        ),
        (torch.compile(plain, backend="specfx"), weights(plain)),
        (gpt2, (gpt2.transformer.wte.weight, gpt2.lm_head.weight)),
    ]:
        specfx.bind_weights(drafter := Holder(model=Holder()), target, "eagle")
        assert all(a is b for a, b in zip(weights(drafter), expected, strict=True))


def test_a_weight_that_was_loaded_through_its_tie_is_not_missing():
    target, drafter = model(), model(seed=1)
    for each in (target, drafter):
        each.lm_head.weight = each.model.embed_tokens.weight
    names = {"missing": ["lm_head.weight"], "target_missing": ["lm_head.weight"]}
    assert [each.reason for each in specfx.bind_weights(drafter, target, "eagle3", **names)] == [
        "its values differ from the target's"
    ] * 2


@pytest.mark.parametrize("has_module", [True, False])
def test_a_targets_scaled_embedding_lends_its_weight_and_not_its_scale(has_module):
    target = tiny("gemma2")
    drafter, ids = model(rows=VOCAB, width=48), torch.tensor(3)
    scaled = target.model.embed_tokens(ids)
    if not has_module:
        drafter.model.embed_tokens = None
    specfx.bind_weights(
        drafter, target, "eagle", missing=["model.embed_tokens.weight"] * has_module
    )
    assert torch.equal(target.model.embed_tokens(ids), scaled)
    assert torch.equal(
        drafter.model.embed_tokens(torch.tensor(3)), target.model.embed_tokens.weight[3]
    )


@pytest.mark.parametrize(
    "container", [nn.ModuleList, lambda layers: nn.ModuleDict(zip("01", layers, strict=True))]
)
@pytest.mark.parametrize(
    "contract", ["mtp", "dflash", specfx.Contract(layer_heads=True, index_buffer=True)]
)
def test_mtp_also_borrows_each_layers_head_and_the_index_buffer(container, contract):
    target = model(topk_indices_buffer=torch.zeros(3))
    layers = [
        Holder(shared_head=Holder(head=model(seed).lm_head), topk_indices_buffer=torch.ones(3))
        for seed in (0, 1)
    ]
    drafter = model(layers=container(layers), topk_indices_buffer=None)
    decided = actions(specfx.bind_weights(drafter, target, contract))
    is_mtp, buffer = contract != "dflash", target.model.topk_indices_buffer
    assert [each.shared_head.head.weight is target.lm_head.weight for each in layers] == [
        is_mtp,
        False,
    ]
    assert [each.topk_indices_buffer is buffer for each in (drafter.model, *layers)] == [is_mtp] * 3
    assert decided.get("model.layers.1.shared_head.head") == ("kept" if is_mtp else None)
    assert len(decided) == (7 if is_mtp else 2)


def test_a_target_without_an_index_buffer_leaves_the_drafters():
    drafter = model(topk_indices_buffer=(own := torch.ones(3)))
    assert (
        actions(specfx.bind_weights(drafter, model(), "mtp"))["model.topk_indices_buffer"]
        == "skipped"
    )
    assert drafter.model.topk_indices_buffer is own


LAST = {"stage": 2, "num_stages": 3}


def test_with_pipeline_stages_eagle_loads_its_own_embedding():
    target, drafter = model(), model()
    embedding, head = specfx.bind_weights(drafter, target, "eagle", **LAST)
    assert (embedding.action, "first pipeline stage" in embedding.reason) == ("kept", True)
    assert head.action == "borrowed"
    with pytest.raises(specfx.ArgumentError, match=r"embed_tokens.weight is missing.*load its own"):
        specfx.bind_weights(drafter, target, "eagle", missing=["model.embed_tokens.weight"], **LAST)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no embedding", "target's embedding is missing on the last pipeline stage"),
        ("unfilled", r"embedding on the last pipeline stage, model.embed_tokens.weight, was never"),
        ("meta", "was never loaded"),
        ("no head", "target's output head is missing on the last pipeline stage"),
    ],
)
def test_dflash_needs_the_targets_embedding_and_head_on_the_last_stage(fault, message):
    target, drafter = model(), Holder(model=Holder())
    assert set(actions(specfx.bind_weights(Holder(), target, "dflash", **LAST)).values()) == {
        "borrowed"
    }
    unfilled = ["model.embed_tokens.weight"] * (fault == "unfilled")
    if fault == "no head":
        target.lm_head = nn.Identity()
    elif not unfilled:
        target.model.embed_tokens = (
            nn.Embedding(10, 4, device="meta") if fault == "meta" else nn.Identity()
        )
    with pytest.raises(specfx.ArgumentError, match=message):
        specfx.bind_weights(drafter, target, "dflash", target_missing=unfilled, **LAST)
    earlier = specfx.bind_weights(drafter, target, "dflash", target_missing=unfilled, num_stages=3)
    assert (set(actions(earlier).values()), list(drafter.parameters())) == ({"skipped"}, [])


def test_every_decision_is_logged_once(caplog):
    with caplog.at_level(logging.INFO, "specfx"):
        bindings = specfx.bind_weights(model(), model(), "mtp")
    assert caplog.messages == list(map(str, bindings))
    assert (
        caplog.messages[1] == "lm_head: borrowed, since the drafter's was identical to the target's"
    )


def test_comparing_needs_no_memory_of_a_weights_size(monkeypatch):
    target, drafter = model(rows=70_000, width=64), model(rows=70_000, width=64)
    monkeypatch.setattr(torch, "equal", lambda a, b: bool((a == b).all()))  # as on a GPU
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        assert set(actions(specfx.bind_weights(drafter, target, "eagle")).values()) == {"borrowed"}
    largest = max(event.cpu_memory_usage for event in recording.events())
    assert 0 < largest < target.lm_head.weight.nbytes / 10


@pytest.mark.slow
def test_a_graph_that_was_compiled_before_sees_the_bound_weights(new_reports):
    target, drafter, ids = model(), model(seed=1), torch.arange(5)
    compiled, old = specfx.compile(drafter, role="draft"), list(map(weakref.ref, weights(drafter)))
    assert not torch.allclose(compiled(ids), target(ids))
    specfx.bind_weights(compiled, target, "eagle", missing=list(drafter.state_dict()))
    torch.testing.assert_close(compiled(ids), target(ids))
    assert new_reports()[-1].kernels == {"embedding": 1, "linear": 1}
    gc.collect()
    assert [each() for each in old] == [None, None]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"contract": "eagel"}, "did you mean 'eagle'"),
        ({"drafter": "path"}, "the drafter must be a module, not str"),
        ({"stage": 2, "num_stages": 2}, "no stage 2 among 2"),
        (
            {"drafter": Holder(wte=nn.Embedding(10, 4)), "missing": ["wte.weight"]},
            "wte.weight is missing, and the contract lends only",
        ),
        ({"missing": "lm_head.weight"}, "missing must be a list of names"),
        ({"missing": ["lm_head"]}, "missing names 'lm_head'.*did you mean 'lm_head.weight'"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(specfx.ArgumentError, match=message):
        specfx.bind_weights(
            **{"drafter": model(), "target": model(), "contract": "mtp"} | arguments
        )


@on_ranks(2)
def test_where_one_shard_differs_no_rank_borrows():
    rank, mesh = dist.get_rank(), dist.group.WORLD
    target, drafter = model(seed=rank), model(seed=rank)
    drafter.model.embed_tokens.weight[3] += rank == 0
    bindings = specfx.bind_weights(drafter, target, "eagle", mesh=mesh)
    assert same_everywhere(bindings)
    assert str(bindings[0]).endswith("kept, since its values differ from the target's on rank 0")
    assert [a is b for a, b in zip(weights(drafter), weights(target), strict=True)] == [False, True]

    with pytest.raises(specfx.ArgumentError, match="missing on rank 1, but rank 0 cannot borrow"):
        specfx.bind_weights(
            drafter, target, "eagle", missing=["model.embed_tokens.weight"] * rank, mesh=mesh
        )
    target.lm_head = None if rank else target.lm_head
    with pytest.raises(specfx.ArgumentError, match="output head is missing"):
        specfx.bind_weights(Holder(), target, "dflash", mesh=mesh)


@on_ranks(2)
def test_a_whole_drafter_is_compared_with_each_ranks_slice_of_the_target():
    whole, ids = tiny(), torch.tensor([0, 50, VOCAB - 1])
    target, drafter = specfx.shard(tiny(), dist.group.WORLD), tiny()
    drafter.lm_head.weight[-1] += 1
    embedding, head = specfx.bind_weights(drafter, target, "eagle")
    assert (embedding.action, head.action, head.reason[-9:]) == ("borrowed", "kept", "on rank 1")
    assert drafter.model.embed_tokens is target.model.embed_tokens
    assert torch.equal(drafter.model.embed_tokens(ids), whole.model.embed_tokens(ids))
