"""A cache's rows grow, move and are copied, and no token's state is lost on the way."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from specfx.decode.steps.cache import BatchCache, bytes_for
from specfx.decode.steps.states import Slots
from specfx.ir.ops.recurrent import PLACE_COLUMNS, POSITION

WINDOW, SLACK = 100, 200
LAYERS = [Slots(1, (1,), torch.int64), Slots(1, (1,), torch.int64, WINDOW + SLACK, SLACK)]
rows = st.integers(0, 4)
actions = st.one_of(
    st.tuples(st.just("append"), st.dictionaries(rows, st.integers(1, SLACK), min_size=1)),
    st.tuples(st.just("take over"), st.tuples(rows, rows, st.integers(0, 400))),
    st.tuples(st.sampled_from(["free", "shrink"]), rows),
)


def slots_of(places, ring):
    positions = places[:, POSITION]
    return places[:, PLACE_COLUMNS + bool(ring)] + (positions % ring if ring else positions)


@settings(max_examples=150)
@given(st.lists(actions, min_size=10, max_size=60))
@torch.inference_mode()
def test_each_row_keeps_all_that_its_next_token_would_see(history):
    """Each slot holds a number that no other token has."""
    cache, texts, written = BatchCache(LAYERS, [], 0, torch.device("cpu")), {}, 0
    for action, given_ in history:
        if action == "append":
            places = cache.append([*given_], [*given_.values()])
            new = torch.arange(written, written := written + len(places))
            for layer, (tensor,) in zip(LAYERS, cache.memory, strict=True):
                tensor[0, slots_of(places, layer.ring), 0] = new
            for row, own in zip(given_, new.split([*given_.values()]), strict=True):
                texts[row] = texts.get(row, []) + own.tolist()
        elif action == "take over":
            row, source, dropped = given_
            length = cache.reach(source, max(0, len(texts.get(source, ())) - dropped))
            cache.take_over(row, source, length)
            texts[row] = texts.get(source, [])[:length]
        elif action == "free":
            cache.free(given_)
            texts.pop(given_, None)
        else:
            expected = cache.nbytes(once_shrunk=True)
            cache.shrink()
            assert sum(tensor.nbytes for (tensor,) in cache.memory) == expected
        for row, text in texts.items():
            places = cache.places_of_last([row]).repeat(len(text), 1)
            places[:, POSITION] = torch.arange(len(text))
            for layer, (tensor,) in zip(LAYERS, cache.memory, strict=True):
                seen = slice(-WINDOW, None) if layer.ring else slice(None)
                assert tensor[0, slots_of(places, layer.ring)[seen], 0].tolist() == text[seen]


def test_memory_follows_the_tokens_and_is_seldom_replaced():
    cache, allocations = BatchCache(LAYERS[:1], [], 0, torch.device("cpu")), set()
    for length in range(10, 5001, 10):
        cache.append([*range(8)], [10] * 8)
        allocations.add(cache.allocation)
        assert cache.nbytes() <= bytes_for(LAYERS[:1], [int(1.5 * length) + 256] * 8)
    assert len(allocations) < 16
