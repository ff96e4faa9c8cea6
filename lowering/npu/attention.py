"""Attention over the cache, as one call of the vendor's kernel that reads only filled slots.

The kernel's mask is a term of the scores, so it hides no NaN or infinity. `Edges` takes those out
of the slots that a mask has to hide, and gives NaN afterwards to the queries that do see them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from specfx.ir.ops import PAGE
from specfx.lowering.npu import vendor
from specfx.lowering.npu.sight import Sight, union

MAX_SLOTS_FOR_ONE_QUERY = 262_144
MAX_PAGED_RUN = 32  # queries; `Pages` pads all runs to the longest, and has a mask for each head
_MAX_BATCH, _MAX_PAGED_ELEMENTS = 65_536, 2**31 - 1

_arange = partial(torch.arange, device="cpu")


@dataclass(frozen=True)
class Call:
    """The kernel's operands for one layer. `finish` makes the op's result of the kernel's."""

    query: Tensor
    key: Tensor
    value: Tensor
    finish: Callable[[Tensor], Tensor]
    mask: Tensor | None  # True hides
    table: Tensor | None = None
    lengths: list[int] | None = None
    page: int = 0


class Edges:
    """Sorted slots that the kernel reads for a query which does not see them."""

    def __init__(self, sight: Sight, slots: Tensor, device: torch.device) -> None:
        bounds = torch.searchsorted(slots, torch.stack([sight.first, sight.end]))
        self._bounds = bounds.to(device, non_blocking=True)

    def spoil(self, attended: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """NaN for each head of a query that sees one of these keys or values that is not finite."""
        is_bad = ~(keys.isfinite().all(-1) & values.isfinite().all(-1))
        counts = torch.nn.functional.pad(is_bad.cumsum(1), (1, 0)).t()
        before, through = counts[self._bounds]
        by_key_head: Tensor = attended.unflatten(1, (len(keys), -1))
        is_spoilt = (through > before)[..., None, None]
        return by_key_head.masked_fill(is_spoilt, torch.nan).flatten(1, 2).contiguous()


def _finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0, 0, 0)


class Pages:
    """For decoding: the kernel reads the cache where it lies, by a table of pages and lengths.

    Each key head of each run is one entry of its batch, since the cache keeps its heads apart.
    """

    @staticmethod
    def fit(sight: Sight, heads: int, slots: int, features: int) -> bool:
        """Whether the call is within the vendor's limits for paged attention."""
        spans = _from_page_starts(sight)
        return (
            slots % PAGE == 0
            and heads * slots * features <= _MAX_PAGED_ELEMENTS
            and 0 < heads * len(spans) <= _MAX_BATCH
            and max(len(run.queries) for run in sight.runs) <= MAX_PAGED_RUN
            and max(map(len, spans)) <= MAX_SLOTS_FOR_ONE_QUERY
            and sum(len(span[::PAGE]) for span in spans) <= slots // PAGE
        )

    def __init__(self, sight: Sight, heads: int, slots: int, device: torch.device) -> None:
        runs, spans = sight.runs, _from_page_starts(sight)
        self._lengths = [len(span) for span in spans for _ in range(heads)]
        self._longest = longest = max(len(run.queries) for run in runs)
        pages = _padded([range(s.start // PAGE, s[-1] // PAGE + 1) for s in spans])
        table = (pages[:, None] + _arange(heads)[:, None] * (slots // PAGE)).flatten(0, 1).int()
        queries = _padded([run.queries for run in runs])
        own = [i * longest + j for i, run in enumerate(runs) for j in range(len(run.queries))]
        self._table, self._queries, self._own = (
            x.to(device, non_blocking=True)
            for x in (table, queries.flatten(), torch.tensor(own, device="cpu"))
        )

        edges = union(
            [range(span.start, run.shared.start) for span, run in zip(spans, runs, strict=True)]
            + [range(run.shared.stop, run.seen.stop) for run in runs]
        )
        self._mask = None
        if len(edges):
            read = pages[:, :1] * PAGE + _arange(pages.shape[1] * PAGE)
            mask = sight.hides(queries[:, :, None], read[:, None], device)
            self._mask = mask.repeat_interleave(heads, 0)[:, None]
            self._edges = Edges(sight, edges, device)
            self._places = places_in_cache(edges, heads, device)

    def call(self, query: Tensor, *caches: Tensor) -> Call:
        """The edges are made finite in the cache itself, for as long as the kernel runs."""
        heads, _, features = caches[0].shape
        padded = query.index_select(0, self._queries).unflatten(0, (-1, self._longest))
        by_head = padded.transpose(1, 2).reshape(len(self._lengths), -1, self._longest, features)
        saved = []
        if self._mask is not None:
            for each in caches:
                saved.append(each.index_select(1, self._places[:, 0, 1]))
                self._write_edges(each, _finite(saved[-1]))

        def finish(attended: Tensor) -> Tensor:
            by_token = attended.unflatten(0, (-1, heads)).permute(0, 3, 1, 2, 4)
            attended = by_token.reshape(-1, *query.shape[1:]).index_select(0, self._own)
            for each, own in zip(caches, saved, strict=False):
                self._write_edges(each, own)
            return self._edges.spoil(attended, *saved) if saved else attended

        key, value = (each.view(-1, 1, PAGE, features) for each in caches)
        paging = self._table, self._lengths, PAGE
        return Call(by_head.contiguous(), key, value, finish, self._mask, *paging)

    def _write_edges(self, cache: Tensor, contents: Tensor) -> None:
        vendor.scatter_nd_update_(cache, self._places, contents.transpose(0, 1))


def _from_page_starts(sight: Sight) -> list[range]:
    return [range(run.seen.start // PAGE * PAGE, run.seen.stop) for run in sight.runs]


def _padded(rows: list[range]) -> Tensor:
    """A table in which the shorter rows repeat their last number."""
    first, last = torch.tensor([(row[0], row[-1]) for row in rows], device="cpu").split(1, 1)
    return torch.minimum(first + _arange(max(map(len, rows))), last)


class Copies:
    """For a prompt, whose arithmetic outweighs a copy: all queries over a copy of what they see."""

    def __init__(self, sight: Sight, device: torch.device) -> None:
        slots, queries = union([run.seen for run in sight.runs]), _arange(len(sight.end))
        if len(queries) == 1 and len(slots) > MAX_SLOTS_FOR_ONE_QUERY:
            queries = queries.repeat(2)  # for which the kernel has no such limit
        spare = -len(slots) % PAGE
        read = torch.cat([slots, slots[:1].repeat(spare)])
        masked = torch.nn.functional.pad(slots, (0, spare), value=-1)
        self._mask = sight.hides(queries[:, None], masked, device)[None, None]
        self._queries, self._slots = (x.to(device, non_blocking=True) for x in (queries, read))
        self._edges = Edges(sight, slots, device)

    def call(self, query: Tensor, *caches: Tensor) -> Call:
        keys, values = (each.index_select(1, self._slots) for each in caches)

        def finish(attended: Tensor) -> Tensor:
            return self._edges.spoil(attended[0, :, : len(query)].transpose(0, 1), keys, values)

        by_head = query.transpose(0, 1).index_select(1, self._queries).contiguous()
        return Call(by_head[None], _finite(keys)[None], _finite(values)[None], finish, self._mask)


class Step:
    """What the layers of one step share, if they have one window."""

    def __init__(self, starts: Tensor, reaches: Tensor, window: int) -> None:
        self._plan = cache(partial(_plan, Sight(starts, reaches, window)))

    def call(self, query: Tensor, key_cache: Tensor, value_cache: Tensor) -> Call:
        is_dense = key_cache.is_contiguous() and value_cache.is_contiguous()
        plan = self._plan(key_cache.shape, is_dense, key_cache.device)
        return plan.call(query, key_cache, value_cache)


def _plan(sight: Sight, shape: torch.Size, is_dense: bool, device: torch.device) -> Pages | Copies:
    heads, slots, features = shape
    if is_dense and Pages.fit(sight, heads, slots, features):
        return Pages(sight, heads, slots, device)
    return Copies(sight, device)


def places_in_cache(slots: Tensor, heads: int, device: torch.device) -> Tensor:
    """[slots, heads, 2]: each head and slot."""
    own = torch.arange(heads, device=device), slots.to(device, non_blocking=True)[:, None]
    return torch.stack(torch.broadcast_tensors(*own), -1)


def attend(query: Tensor, fresh: Any, caches: Any, places: Tensor, step: Any, scale: float) -> Any:
    """`fresh` are the step's keys and values."""
    for each, own in zip(caches, fresh, strict=True):
        vendor.scatter_nd_update_(each, places, own)
    call = step.call(query, *caches)
    attended = vendor.fused_infer_attention_score(
        call.query,
        call.key,
        call.value,
        atten_mask=call.mask,
        block_table=call.table,
        actual_seq_lengths_kv=call.lengths,
        block_size=call.page,
        num_heads=call.query.size(1),
        num_key_value_heads=call.key.size(1),
        scale=scale,
        input_layout="BNSD",
    )[0]
    return call.finish(attended)
