"""Inputs for the tests of kernels, and the means to run one."""

import operator

import torch
from hypothesis import strategies as st
from torch.fx import Graph, GraphModule
from torch.utils._pytree import tree_map_only

from specfx.ir import ops

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
dtypes, seeds = st.sampled_from(DTYPES), st.integers(0, 2**16)
layouts = st.sampled_from(["dense", "padded", "stepped", "transposed"])
leading = st.lists(st.integers(0, 5), max_size=3) | st.tuples(st.integers(1, 135)).map(list)


def lowered(lower, op, *arguments, suffix=""):
    """Call the op in a graph of its own, which must get a kernel."""
    graph, tensors, operands = Graph(), [], []
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            tensors.append(argument)
            argument = graph.placeholder(f"input{len(tensors)}")
            argument.meta["val"] = tensors[-1]
        operands.append(argument)
    result = graph.call_function(op, tuple(operands))
    if len(op._schema.returns) == 2:
        result = [graph.call_function(operator.getitem, (result, i)) for i in (0, 1)]
    graph.output(result)
    record = lower(graph)
    assert (record.changed, record.declined) == ({ops.DEFINITIONS[op].name + suffix: 1}, [])
    assert not graph.find_nodes(op="call_function", target=op)
    return GraphModule({}, graph)(*tensors)


def random(shape, dtype, layout="dense", scale=1.0):
    *rows, width = shape
    if layout == "transposed":
        return (scale * torch.randn(shape[::-1])).to(dtype).permute(*reversed(range(len(shape))))
    whole = (scale * torch.randn(*rows, 2 * width + 3)).to(dtype)
    if layout == "stepped":
        return whole[..., : 2 * width : 2]
    return whole[..., 3 : 3 + width] if layout == "padded" else whole[..., :width].contiguous()


def exactly(op, *arguments):
    """The reference in float64."""
    is_float = [isinstance(a, torch.Tensor) and a.is_floating_point() for a in arguments]
    return op(*(a.double() if wide else a for a, wide in zip(arguments, is_float, strict=True)))


def assert_near(actual, exact):
    """For results that pass through several roundings, of values near 1."""
    assert actual.is_contiguous()
    tolerance = 4 * torch.finfo(actual.dtype).eps + 1e-5
    torch.testing.assert_close(actual.double(), exact, rtol=tolerance, atol=tolerance)


def assert_rounded(actual, exact, roundings=1):
    """Within that many roundings to its dtype, and float32's error in a sum of values near 1."""
    assert actual.is_contiguous()
    tolerance = roundings * torch.finfo(actual.dtype).eps / 2 + 1e-5
    torch.testing.assert_close(actual.double(), exact, rtol=tolerance, atol=2e-5)


depths = st.integers(0, 100) | st.sampled_from([576, 1500, 4099])
weight_layouts = st.sampled_from(["dense", "padded", "transposed"])


norm_settings = st.tuples(
    st.sampled_from([1e-8, 1e-5, 0.5]), st.sampled_from([0.0, 1.0]), st.booleans()
)


def attention_inputs(
    dtype, spans, cache_heads=2, group=2, depth=16, width=16, layout="dense", capacity=None
):
    """`spans` gives each sequence's cached and new tokens. Slots that nobody may read hold NaN."""
    capacity = capacity or max(old + new for old, new in spans) + 3
    starts = torch.tensor(
        [row * capacity for row, (_, new) in enumerate(spans) for _ in range(new)]
    )
    positions = torch.tensor([old + i for old, new in spans for i in range(new)])
    caches = [random([cache_heads, len(spans) * capacity, size], dtype) for size in (depth, width)]
    for cache in caches:
        for row, (old, _) in enumerate(spans):
            cache[:, row * capacity + old : (row + 1) * capacity] = torch.nan
    shapes = (cache_heads * group, depth), (cache_heads, depth), (cache_heads, width)
    return [
        *(random([len(starts), *shape], dtype, layout) for shape in shapes),
        *caches,
        starts,
        positions,
    ]


@st.composite
def routings(draw):
    groups, size = draw(st.integers(1, 8)), draw(st.sampled_from([2, 3, 16, 40]))
    top_groups = draw(st.integers(1, groups))
    top_k = draw(st.integers(1, min(20, top_groups * size)))
    scoring = draw(st.sampled_from(list(ops.SCORINGS)))
    ending = draw(st.sampled_from([None, 0.0, 1e-20])), draw(st.sampled_from([1.0, 2.5]))
    return groups * size, (scoring, top_k, groups, top_groups, *ending, draw(dtypes))


def block_inputs(dtype, spans, *sizes):
    """A few of each sequence's new tokens are queries, and see from some slot to its last."""
    query, *rest, starts, positions = attention_inputs(dtype, spans, *sizes)
    ends = torch.tensor([old + new - 1 for old, new in spans for _ in range(new)])
    asking = positions >= ends - 3
    skipped = (positions * (starts > 0) // 2)[asking]
    return [
        query[asking],
        *rest,
        starts,
        positions,
        starts[asking] + skipped,
        ends[asking] - skipped,
    ]


def expert_inputs(dtype, tokens, top_k, held, depth, width, layout="dense", first=0, spare=0):
    """Ids run from `spare` before the experts that are held to `spare` after them."""
    ids = torch.randint(first - spare, first + max(held + spare, 1), (top_k, tokens)).t()
    stacked = [
        random([held * rows, columns], dtype, "padded", columns**-0.5).unflatten(0, (held, rows))
        for rows, columns in ((2 * width, depth), (depth, width))
    ]
    if layout == "transposed":
        stacked = [weight.mT.contiguous().mT for weight in stacked]
    weights = torch.rand(tokens, top_k).div(top_k)
    return [random([tokens, depth], dtype, layout), weights, ids, *stacked]


def some_logits(rows, size, dtype, layout, kind):
    logits = random([rows, size], dtype, layout, scale={"flat": 0.01, "steep": 30}.get(kind, 3))
    if kind == "tied":
        logits.round_()
    if kind == "masked":
        logits[:, 1:].masked_fill_(torch.rand(rows, size - 1) < 0.9, -torch.inf)
    if kind == "rising":
        logits.copy_(logits.sort().values)
    return logits


def pick(rows, *choices, dtype=torch.float64):
    return torch.tensor(choices, dtype=dtype)[torch.randint(len(choices), (rows,))]


def sampler_settings(rows, size):
    return [
        pick(rows, 0, 1e-3, 0.7, 1, 1, 50),
        pick(rows, -1, 0, 0, 1, 2, 7, 50, size - 1, size, dtype=torch.int64),
        pick(rows, 0, 1e-9, 0.31, 0.913, 0.9999999, 1, 1),
        pick(rows, 0, 0, 0, 1e-6, 0.1, 1),
    ]


def moved(tensor, device):
    """With the same strides and alignment."""
    storage = tensor.untyped_storage().to(device=torch.device(device))
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device=device).set_(storage, *layout)


def on_device(device, function, *arguments):
    """Operands and results are the CPU's, and what the call writes to is copied back."""
    if device == "cpu":
        return function(*arguments)
    theirs = tree_map_only(torch.Tensor, lambda tensor: moved(tensor, device), arguments)
    result = function(*theirs)
    for ours, copy in zip(arguments, theirs, strict=True):
        if isinstance(ours, torch.Tensor):
            ours.untyped_storage().copy_(copy.untyped_storage())
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, result)
