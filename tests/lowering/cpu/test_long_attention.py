"""Attention over several spans of positions, which threads take apart."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from specfx.ir import ops
from tests.support.operands import assert_near, attention_inputs, dtypes, exactly, random, seeds
from tests.support.targets import CPU, INSTRUCTION_SETS, on_threads, ready

SPAN = 512
lengths = st.sampled_from([0, SPAN - 7, SPAN, 2 * SPAN - 1, 3 * SPAN + 40, 5 * SPAN])
sequences = st.lists(st.tuples(lengths, st.integers(1, 13)), min_size=1, max_size=2)


@pytest.fixture(scope="module", params=INSTRUCTION_SETS, autouse=True)
def instruction_set(request):
    with ready(request.param):
        yield


@settings(max_examples=20)
@given(dtypes, sequences, st.integers(1, 3), st.sampled_from([24, 64, 128]), st.data(), seeds)
def test_a_token_is_right_and_has_the_same_bits_alone_and_on_any_threads(
    dtype, spans, cache_heads, depth, data, seed
):
    torch.manual_seed(seed)
    group, is_chunked = data.draw(st.integers(1, 4)), data.draw(st.booleans())
    window = data.draw(st.sampled_from([0, 0, 5, SPAN, 2 * SPAN + 9]))
    sinks = 4 * torch.randn(cache_heads * group) if data.draw(st.booleans()) else None
    slopes = torch.rand(cache_heads * group) / 100 if data.draw(st.booleans()) else None
    inputs = attention_inputs(dtype, spans, cache_heads, group, depth, depth)
    rest = depth**-0.5, window, 0.0, sinks, is_chunked and bool(window), 0, slopes

    def attend(threads, tokens=slice(None)):
        own = [each if at in (3, 4) else each[tokens] for at, each in enumerate(inputs)]
        with on_threads(threads):
            return CPU.kernel(ops.cached_attention, *own, *rest)

    whole = attend(1)
    assert_near(whole, exactly(ops.cached_attention, *inputs, *rest))
    for threads in (2, 5):
        assert torch.equal(attend(threads), whole)
        assert torch.equal(attend(threads, slice(-1, None)), whole[-1:])


@pytest.mark.parametrize("threads", [1, 3])
def test_one_score_far_above_the_rest_decides_in_whichever_span(threads):
    query, *others = attention_inputs(torch.float32, [(3 * SPAN, 1)], 1, 1)
    _, _, keys, values, *_ = others
    for slot in (0, SPAN + 1, 3 * SPAN - 1):
        keys[0, slot] = 1000 * (1 + slot) * query[0, 0]
        with on_threads(threads):
            out = CPU.kernel(ops.cached_attention, query, *others, 1.0, 0, 0.0)
        assert torch.equal(out[0, 0], values[0, slot])


def test_a_nan_in_another_threads_span_is_not_lost():
    inputs = attention_inputs(torch.float32, [(4 * SPAN, 1)], 1, 1)
    inputs[3][0, 3 * SPAN] = torch.nan
    with on_threads(2):
        assert CPU.kernel(ops.cached_attention, *inputs, 1.0, 0, 0.0).isnan().all()


def test_a_token_that_has_chosen_no_key_gives_all_weight_to_its_sink():
    inputs, none = attention_inputs(torch.float32, [(3, 1)]), torch.full((1, 2), -1)
    rest = 1.0, 0, 0.0, torch.zeros(4), False, 0, None, none
    assert torch.equal(CPU.kernel(ops.cached_attention, *inputs, *rest), torch.zeros(1, 4, 16))


def test_spans_of_pages():
    size, end = 48, 3 * SPAN + 5
    pages, table = random([40, 1, size, 32], torch.float32), torch.randperm(40)[None].int()
    places = torch.tensor([[0, at, at + 1] for at in range(end - 9, end)])
    where = torch.empty(0, dtype=torch.int64), places, table
    given = random([9, 2, 16], torch.float32), None, None, pages, *where, 0.25, 0, 0.0, None
    results = []
    for threads in (1, 2, 3):
        with on_threads(threads):
            results.append(CPU.kernel(ops.paged_attention, *given))
    assert_near(results[0], exactly(ops.paged_attention, *given))
    assert all(map(results[0].equal, results))
