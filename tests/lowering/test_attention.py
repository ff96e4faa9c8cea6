"""Attention against its reference, in every lowering."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from specfx.errors import ArgumentError
from specfx.ir import ops
from specfx.ir.ops.indexer import best_positions
from tests.support.attending import attention_cases, check_attention, widened
from tests.support.devices import quiet_interpreter
from tests.support.operands import (
    DTYPES,
    assert_near,
    attention_inputs,
    block_inputs,
    dtypes,
    exactly,
    layouts,
    random,
)
from tests.support.targets import CPU, INSTRUCTION_SETS, NPU, TRITON, slow_in_triton, with_draws

pytestmark = quiet_interpreter


def capacities(target):
    """An NPU reads whole pages. Two sequences of the last capacity share one."""
    return (None, 768, 768 + 64) if target is NPU else (None,)


@slow_in_triton
@with_draws(ops.cached_attention, triton=10, npu=20)
def test_cached_attention(target, draw):
    sizes, scalars = draw(attention_cases(target))
    for capacity in capacities(target):
        check_attention(target, ops.cached_attention, *attention_inputs(*sizes, capacity), *scalars)


@slow_in_triton
@with_draws(ops.block_attention, triton=4, npu=20)
def test_block_attention(target, draw):
    sizes, (scale, *_) = draw(attention_cases(target))
    for capacity in capacities(target):
        check_attention(target, ops.block_attention, *block_inputs(*sizes, capacity), scale)


@pytest.mark.parametrize("target", INSTRUCTION_SETS, indirect=True)
@with_draws(ops.masked_attention)
def test_masked_attention(target, draw):
    """A mask may show one run of slots, scattered ones, or none."""
    rows, heads, group = (draw(st.integers(1, most)) for most in (3, 3, 8))
    slots, depth, dtype = draw(st.integers(1, 70)), draw(st.integers(1, 70)), draw(dtypes)
    query = random([rows, heads * group, depth], dtype, draw(layouts))
    keys, values = (random([rows, heads, slots + 2, depth], dtype)[:, :, 2:] for _ in range(2))
    first, end = torch.randint(slots + 1, (2, rows, 1))
    one_run = (first <= torch.arange(slots)) & (torch.arange(slots) < end)
    mask = draw(st.sampled_from([None, one_run, torch.rand(rows, slots) < 0.5]))
    given = query, keys, values, mask, depth**-0.5
    assert_near(target.kernel(ops.masked_attention, *given), exactly(ops.masked_attention, *given))


@pytest.mark.parametrize("target", INSTRUCTION_SETS, indirect=True)
@with_draws(ops.paged_attention)
def test_paged_attention(target, draw):
    """Against PyTorch's attention to the same keys, before they are scattered over the pages."""
    heads, group, size = (draw(st.integers(1, most)) for most in (3, 5, 40))
    depth, dtype, is_causal = draw(st.integers(1, 70)), draw(dtypes), draw(st.booleans())
    spans = draw(st.lists(st.tuples(st.integers(0, 60), st.integers(1, 20)), max_size=3))
    window, padding = draw(st.sampled_from([0, 7])), draw(st.integers(0, 2))
    table = torch.randperm(3 * (each := 80 // size + 1), dtype=torch.int32).view(3, each)
    pages = torch.full((3 * each, heads, size, 2 * depth), torch.nan, dtype=dtype)
    key_pages, value_pages = ops.halves_of(pages)

    fresh, slots, places, exact = [], [], [], []
    for row, (cached, count) in enumerate(spans):
        query = random([count, heads * group, depth], dtype)
        keys, values = random([2, cached + count, heads, depth], dtype)
        at = torch.arange(cached + count)
        page, slot, own = table[row, at // size], at % size, at[cached:, None]
        key_pages[page[:cached], :, :, slot[:cached]] = keys[:cached]
        value_pages[page[:cached], :, slot[:cached]] = values[:cached]
        fresh.append((query, keys[cached:], values[cached:]))
        slots += (page * size + slot)[cached:].tolist()
        places += [(row, i, i + 1 if is_causal else len(at)) for i in range(cached, len(at))]
        seen = ((at <= own) | (not is_causal)) & ((at - own).abs() < (window or len(at)))
        wide = (x.double().transpose(0, 1) for x in (query, keys, values))
        exact.append(F.scaled_dot_product_attention(*wide, seen, enable_gqa=True).transpose(0, 1))
    fresh.append([random([padding, n, depth], dtype) for n in (heads * group, heads, heads)])
    exact = torch.cat([*exact, torch.zeros(padding, heads * group, depth).double()])

    query, key, value = map(torch.cat, zip(*fresh, strict=True))
    where = torch.tensor([*slots, -1]), torch.tensor(places).long().view(-1, 3), table
    for run in (ops.paged_attention, partial(target.kernel, ops.paged_attention)):
        given = pages.clone(), *where, depth**-0.5, window
        assert_near(run(query, key, value, *given, 0.0, None), exact)
        assert_near(run(query, None, None, *given, 0.0, None), exact)  # as a layer that shares them
    given = query, None, None, *given, 2.0, 3 * random([heads * group], draw(dtypes))
    assert_near(target.kernel(ops.paged_attention, *given), exactly(ops.paged_attention, *given))


@pytest.mark.parametrize(
    ("slot", "place", "page"),
    [(8, (0, 0, 1), 0), (0, (1, 0, 1), 0), (0, (0, 4, 5), 0), (0, (0, 0, 1), 2)],
)
def test_a_place_outside_the_pages_is_refused(slot, place, page):
    x, pages = torch.ones(1, 1, 8), torch.ones(2, 1, 4, 16)
    where = torch.tensor([slot]), torch.tensor([place]), torch.tensor([[page]], dtype=torch.int32)
    with pytest.raises(ArgumentError, match="outside its cache"):
        CPU.kernel(ops.paged_attention, x, x, x, pages, *where, 1.0, 0, 0.0, None)


on_kernels = pytest.mark.parametrize(
    "target", [*INSTRUCTION_SETS, pytest.param("triton", marks=pytest.mark.slow)], indirect=True
)


@on_kernels
@with_draws(cpu=30, triton=3)
def test_sinks_and_chunks(target, draw):
    sizes, scalars = draw(attention_cases(target))
    inputs = attention_inputs(*sizes)
    sinks = 3 * random([inputs[0].shape[1]], draw(dtypes)) if draw(st.booleans()) else None
    check_attention(target, ops.cached_attention, *inputs, *scalars, sinks, draw(st.booleans()))


@on_kernels
@with_draws(cpu=15, triton=2)
def test_slopes(target, draw):
    sizes, scalars = draw(attention_cases(target))
    inputs = attention_inputs(*sizes)
    slopes = torch.rand(inputs[0].shape[1]) / 4
    check_attention(target, ops.cached_attention, *inputs, *scalars, None, False, 0, slopes)


@on_kernels
@with_draws(ops.top_keys, cpu=20, triton=3)
def test_an_indexer_picks_the_best_keys(target, draw):
    """Small integers make every score exact, and many of them equal."""
    spans = [(draw(st.sampled_from([0, 30, 300])), 3), (2, 2)]
    heads, depth, budget = (draw(st.integers(1, most)) for most in (20, 40, 35))
    query, key, _, cache, _, starts, positions = attention_inputs(
        draw(dtypes), spans, 1, heads, depth
    )
    for each in (query, key, cache):
        each.round_()
    weights = torch.randn(len(query), heads).round()
    chosen = target.kernel(ops.top_keys, query, key, weights, cache, starts, positions, budget)
    assert torch.equal(cache[0, starts + positions], key[:, 0])
    assert torch.equal(chosen, ops.top_keys(query, key, weights, cache, starts, positions, budget))
    for token, (start, last) in enumerate(zip(starts.tolist(), positions.tolist(), strict=True)):
        products = cache[0, start : start + last + 1].double() @ query[token].double().T
        scores = (products.relu() @ weights[token].double()).tolist()
        best = sorted(sorted(range(last + 1), key=lambda at: -scores[at])[:budget])
        assert chosen[token].tolist() == best + [-1] * (budget - len(best))


@on_kernels
@with_draws(cpu=15, triton=2)
def test_a_token_attends_to_its_chosen_keys_alone(target, draw):
    sizes, (scale, _, softcap) = draw(attention_cases(target))
    inputs, budget = attention_inputs(*sizes), draw(st.integers(1, 70))
    query, key, _, cache, _, *places = inputs
    chosen = best_positions(torch.rand(len(query), cache.shape[1]), places[1], budget)
    scalars = scale, 0, softcap, None, False, 0, None, chosen
    check_attention(target, ops.cached_attention, *inputs, *scalars)
    arguments = [query, key, cache, *places, max(1, key.shape[2] // 2), *scalars]
    exact = ops.latent_attention(*widened(arguments))
    assert_near(target.kernel(ops.latent_attention, *arguments), exact)


@on_kernels
@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_ring_gives_the_bits_of_a_whole_cache(target, is_chunked):
    query, key, value, *caches, starts, positions = attention_inputs(torch.bfloat16, [(0, 30)])
    rings = [torch.full_like(cache[:, :13], torch.nan) for cache in caches]
    for own in torch.arange(30).split(5):
        step, scalars = (query[own], key[own], value[own]), (0.25, 9, 0.0, None, is_chunked)
        whole = target.kernel(
            ops.cached_attention, *step, *caches, starts[own], positions[own], *scalars
        )
        ringed = target.kernel(ops.cached_attention, *step, *rings, 0 * own, own, *scalars, 13)
        assert torch.equal(ringed, whole)


@on_kernels
@pytest.mark.parametrize(("heads", "depth", "width"), [(3, 12, 8), (32, 576, 512), (2, 512, 512)])
def test_latents_and_wide_heads(target, heads, depth, width):
    query, key, _, cache, _, *places = attention_inputs(
        torch.bfloat16, [(20, 2), (0, 1)], 1, heads, depth
    )
    arguments = [query, key, cache, *places, width, depth**-0.5, 0, 0.0]
    whole = widened([query, key, key[..., :width], cache, cache[..., :width], *places])
    exact = ops.cached_attention(*whole, *arguments[-3:])
    assert_near(ops.latent_attention(*widened(arguments)), exact)
    assert_near(target.kernel(ops.latent_attention, *arguments), exact)


@on_kernels
@with_draws(ops.latent_attention, ops.head_linear, cpu=15, triton=2)
def test_the_ops_of_latent_attention(target, draw):
    (dtype, spans, _, heads, *_), scalars = draw(attention_cases(target))
    query, key, _, cache, _, *places = attention_inputs(dtype, spans, 1, heads, 20)
    arguments = [query, key, cache, *places, 16, *scalars]
    exact = ops.latent_attention(*widened(arguments))
    assert_near(target.kernel(ops.latent_attention, *arguments), exact)
    weight = random([heads, 30, 20], dtype) / 4
    for x, own in ((query, weight[:, 5:]), (query[..., :12], weight[:, :12].mT)):
        exact = torch.einsum("thk,hnk->thn", x.double(), own.double())
        assert_near(target.kernel(ops.head_linear, x, own), exact)


@pytest.mark.parametrize("dtype", DTYPES)
def test_blocks_after_a_long_an_empty_and_a_short_context(target, dtype):
    if target is NPU and dtype == torch.float32:
        pytest.skip("it declines float32")
    inputs = block_inputs(dtype, [(70, 6), (0, 9), (3, 1)])
    check_attention(target, ops.block_attention, *inputs, 0.25)


def test_a_prompt_beside_a_step(target):
    """Triton does not split the context of so many queries."""
    inputs = attention_inputs(torch.bfloat16, [(0, 140), (60, 3)], cache_heads=1)
    check_attention(target, ops.cached_attention, *inputs, 0.25, 0, 0.0)


@pytest.mark.parametrize("window", [0, 21])
def test_a_token_has_the_same_bits_alone_and_among_drafts(target, window):
    if target is NPU:
        pytest.skip("the vendor does not promise it")
    cases = [(torch.bfloat16, [(125, 6), (3, 2)], (0, 2, 5, 7))]
    if target is not TRITON:  # where it holds only in a small step
        cases += [(dtype, [(70, 15), (3, 2)], range(17)) for dtype in DTYPES]
    for dtype, spans, tokens in cases:
        inputs, scalars = attention_inputs(dtype, spans), (0.25, window, 0.0)
        together = target.kernel(ops.cached_attention, *inputs, *scalars)
        for token in tokens:
            own = [t if i in (3, 4) else t[token : token + 1] for i, t in enumerate(inputs)]
            alone = target.kernel(ops.cached_attention, *own, *scalars)
            assert torch.equal(alone[0], together[token])
