"""Random programs, and random faults in what the pass makes of them."""

import random
from collections import Counter

import pytest
import torch
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from torch.fx import GraphModule

import specfx
from specfx.backend import pipeline
from specfx.backend.dispatch import Dispatcher
from specfx.ir.comm import collectives
from specfx.ir.comm.fused import unfuse
from specfx.ir.graph import aten, copy_of, tensors_among, value_of
from tests.support.blocks import assert_close, tokens, whole_and_sliced
from tests.support.cluster import each_size, run_on
from tests.support.programs import DECLARED, LOCAL, MIXING, SUMS, Program, programs

counts, batches = st.integers(2, 11), st.integers(2, 4)
shapes = st.one_of(
    st.lists(st.tuples(counts), min_size=3, max_size=3),
    st.lists(st.tuples(batches, counts), min_size=3, max_size=3),
    st.lists(st.sampled_from([(1,), (1, 1), (1, 5), (3, 1)]), min_size=1, max_size=1),
)


def compare_with_unsharded(steps, shapes):
    whole, sliced = whole_and_sliced(Program(steps))
    compiled = specfx.compile(sliced, sequence_parallel=True, replicated=DECLARED)
    for shape in shapes:
        inputs = tokens(*shape), tokens(*shape)
        results = compiled(*inputs)
        assert_close(results, whole(*inputs))
        if 1 not in shape:
            assert [r.stride() for r in results] == [r.stride() for r in sliced(*inputs)]
    return specfx.reports()[-1]


@pytest.mark.slow
@each_size(2, 3, 4)
def test_sequence_parallel_equals_unsharded(size):
    @settings(max_examples=24 // size, phases=[Phase.explicit, Phase.generate])
    @given(programs, shapes)
    @example([*SUMS, *LOCAL, *MIXING], [(3, 3), (2, 5)])
    def check(steps, shapes):
        report = run_on(size, compare_with_unsharded, steps, shapes)[0]
        assert report.calls["sequence_parallel"] > 0

    check()


@pytest.mark.slow
def test_token_local_work_is_never_gathered_for():
    report = run_on(3, compare_with_unsharded, ["residual", *LOCAL], [(2, 5), (4, 2)])[0]
    assert report.collectives == {"reduce_scatter": 1, "all_gather": 1}


def swap(old, new):
    def mutate(node, _):
        if node.target is old:
            node.target = new
            return True
        return False

    return mutate


def drop(op):
    def mutate(node, _):
        if node.target is not op:
            return False
        node.replace_all_uses_with(node.args[0])
        node.graph.erase_node(node)
        return True

    return mutate


def miscount(node, _):
    if node.target is not collectives.gather_tokens:
        return False
    node.update_arg(1, [*node.args[1], 2])
    return True


def is_shard(node):
    value = value_of(node)
    return isinstance(value, torch.Tensor) and value.ndim > 1 and "//" in str(value.shape[0])


def wrap(op, *arguments):
    def mutate(node, _):
        if not is_shard(node):
            return False
        with node.graph.inserting_after(node):
            extra = node.graph.call_function(op, (node, *arguments))
        extra.meta = dict(node.meta)
        node.replace_all_uses_with(extra, lambda user: user is not extra)
        return True

    return mutate


def use_a_ranks_weight(node, chance):
    """At three ranks, a slice of a bias has the shape of the norm weight."""
    inputs = tensors_among(node.graph.find_nodes(op="placeholder"))
    vectors = [n for n in inputs if value_of(n).ndim == 1]
    used = [n for n in vectors if n in node.all_input_nodes]
    if not used or not any(map(is_shard, node.all_input_nodes)):
        return False
    node.replace_input_with(used[0], chance.choice([n for n in vectors if n not in used]))
    return True


MUTATIONS = {
    "split for a sum": swap(collectives.reduce_scatter, collectives.split_tokens),
    "sum for a split": swap(collectives.split_tokens, collectives.reduce_scatter),
    "no gather": drop(collectives.gather_tokens),
    "no split": drop(collectives.split_tokens),
    "no sum": drop(collectives.reduce_scatter),
    "wrong count": miscount,
    "mixing": wrap(aten.cumsum.default, 0),
    "reversal": wrap(aten.flip.default, [0]),
    "summed shard": wrap(collectives.all_reduce, "0"),
    "per-rank weight": use_a_ranks_weight,
    "harmless copy": wrap(aten.clone.default),
    "harmless product": wrap(aten.mul.Tensor, 1),
}


def judge_mutants(steps, trials):
    """What the verifier lets through is run, and must be right."""
    whole, sliced = whole_and_sliced(Program(steps))
    inputs, verdicts, passed = (tokens(7), tokens(7)), Counter(), []
    verify_variant, call = pipeline.verify_variant, Dispatcher.__call__

    def try_mutants(variant, *rest):
        chance = random.Random(0)
        for _ in range(trials):
            mutant, name = copy_of(variant), chance.choice(list(MUTATIONS))
            unfuse(mutant)
            nodes = chance.sample(list(mutant.nodes), len(mutant.nodes))
            assert any(MUTATIONS[name](node, chance) for node in nodes), name
            try:
                verify_variant(mutant, *rest)
                passed.append(GraphModule(variant.owning_module, mutant))
                verdicts[name, "passed"] += 1
            except specfx.VerificationError:
                verdicts[name, "refused"] += 1

    def run_mutants(dispatcher, *flat):
        for mutant in passed:
            assert_close(tuple(mutant(*flat)), whole(*inputs))
        return call(dispatcher, *flat)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "verify_variant", try_mutants)
        patch.setattr(Dispatcher, "__call__", run_mutants)
        specfx.compile(sliced, sequence_parallel=True, replicated=DECLARED)(*inputs)
    return verdicts


@pytest.mark.slow
def test_the_verifier_refuses_every_harmful_mutation_and_no_other():
    steps = [
        "residual",
        "norm",
        "side",
        "pre-norm",
        "heads",
        "attend",
        "post-norm",
        "join",
        "parallel",
    ]
    verdicts = run_on(3, judge_mutants, steps, 200)[0]
    assert set(verdicts) == {(n, "passed" if "harmless" in n else "refused") for n in MUTATIONS}
