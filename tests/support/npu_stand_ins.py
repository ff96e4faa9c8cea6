"""CPU stand-ins for torch_npu's kernels, written from the vendor's documentation.

They refuse what it rules out, and put NaN where it leaves a result undefined. They show that the
lowering means the right thing by each argument, and nothing about a real kernel's rounding.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from specfx.ir.comm.groups import Group

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32)
STAND_INS = {}


def stand_in(function):
    STAND_INS[function.__name__] = function
    return function


def alike(first, *others, dtypes=FLOATS):
    assert first.dtype in dtypes
    assert all(each is None or each.dtype == first.dtype for each in others)


def contiguous(*tensors):
    assert all(each.is_contiguous() for each in tensors)


def normed(x, gamma, epsilon, offset=0):
    alike(x, gamma)
    contiguous(x, gamma)
    assert 2 <= x.ndim <= 8
    assert gamma.shape == x.shape[-1:]
    rstd = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * rstd * (gamma.float() + offset)).to(x.dtype), rstd


@stand_in
def npu_rms_norm(x, gamma, epsilon=1e-6):
    return normed(x, gamma, epsilon)


@stand_in
def npu_gemma_rms_norm(x, gamma, epsilon=1e-6):
    return normed(x, gamma, epsilon, 1)


@stand_in
def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    alike(x1, x2)
    assert x1.shape == x2.shape
    return *normed(x1 + x2, gamma, epsilon), x1 + x2


@stand_in
def npu_add_layer_norm(x1, x2, gamma, beta, epsilon=1e-5, additional_output=False):
    alike(x1, x2, gamma, beta)
    contiguous(x1, x2, gamma, beta)
    assert x1.shape == x2.shape
    assert gamma.shape == beta.shape == x1.shape[-1:]
    total = x1 + x2
    variance, mean = torch.var_mean(total.float(), -1, correction=0, keepdim=True)
    rstd = (variance + epsilon).rsqrt()
    y = ((total - mean) * rstd * gamma + beta).to(x1.dtype)
    return y, mean, rstd, total if additional_output else torch.full_like(total, torch.nan)


@stand_in
def npu_swiglu(x, dim=-1):
    alike(x)
    assert x.shape[dim] % 2 == 0
    first, second = x.float().unflatten(dim, (2, -1)).unbind(dim % x.ndim)
    return (F.silu(first) * second).to(x.dtype).contiguous()


@stand_in
def npu_weight_quant_batchmatmul(
    x, weight, scale, offset=None, _scale=None, _offset=None, bias=None, group=0
):
    alike(x, scale, offset, dtypes=HALVES)
    assert (weight.dtype in (torch.int8, torch.int32), weight.t().is_contiguous()) == (True, True)
    if weight.dtype == torch.int32:
        nibbles = weight[:, None] >> torch.arange(0, 32, 4)[:, None] & 15
        weight = ((nibbles ^ 8) - 8).flatten(0, 1)
    depth, features = weight.shape
    assert (x.shape[1:], x.numel() > 0, max(weight.shape) <= 65535) == ((depth,), True, True)
    assert group in (0, *range(32, depth, 32))
    assert scale.shape == (depth // (group or depth), features)
    assert offset is None or offset.shape == scale.shape
    groups = weight.float().unflatten(0, (len(scale), -1))
    groups = groups if offset is None else groups + offset[:, None]
    result = x.float() @ (groups * scale[:, None]).flatten(0, 1).to(x.dtype).float()
    if bias is not None:
        contiguous(bias)
        assert bias.dtype == (torch.float32 if x.dtype == torch.bfloat16 else torch.float16)
        result += bias
    return result.to(x.dtype)


@stand_in
def npu_rotary_mul(x, cos, sin, rotary_mode="half"):
    alike(x, cos, sin)
    batch, length, heads, depth = x.shape
    assert max(batch, heads) < 1000
    assert depth in range(2, 896, 2)
    assert cos.shape == sin.shape
    assert cos.shape in [(1, length, 1, depth), (batch, length, 1, depth), x.shape]
    if rotary_mode == "interleave":
        assert batch * heads < 1000
        assert cos.shape == (1, length, 1, depth)
        partners = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2).float()
        return (cos * x.float() + sin * partners).to(x.dtype)
    first, second = x.float().chunk(2, -1)
    return (cos * x.float() + sin * torch.cat((-second, first), -1)).to(x.dtype)


@stand_in
def npu_scatter_nd_update_(x, indices, updates):
    alike(x, updates)
    assert indices.ndim >= 2
    assert updates.shape == indices.shape[:-1] + x.shape[indices.shape[-1] :]
    assert (indices >= 0).all()
    return x.index_put_(indices.unbind(-1), updates)


def from_pages(cache, table, lengths, size):
    """Each entry of the batch, up to its length."""
    assert (table.dtype, table.ndim, len(table)) == (torch.int32, 2, len(lengths))
    assert (size in (128, 256, 384, 512), cache.shape[2], cache.numel() < 2**31) == (1, size, 1)
    counts = [-(-length // size) for length in lengths]
    assert (max(counts) <= table.shape[1], sum(counts) <= len(cache)) == (True, True)
    assert ((table >= 0) & (table < len(cache))).all()
    return [
        cache[pages[:count]].transpose(0, 1).flatten(1, 2)[:, :length]
        for pages, count, length in zip(table, counts, lengths, strict=True)
    ]


@stand_in
def npu_fused_infer_attention_score(
    query,
    key,
    value,
    *,
    input_layout,
    atten_mask=None,
    block_table=None,
    actual_seq_lengths_kv=None,
    block_size=0,
    num_heads=1,
    scale=1.0,
    num_key_value_heads=0,
):
    alike(query, key, value, dtypes=HALVES)
    contiguous(*(x for x in (query, key, value, atten_mask, block_table) if x is not None))
    (batch, heads, length, depth), key_heads, slots = query.shape, *key.shape[1:3]
    assert (input_layout, heads, key.shape) == ("BNSD", num_heads, value.shape)
    assert key_heads == (num_key_value_heads or heads)
    assert (batch <= 65536, heads <= 256, heads // key_heads <= 64, depth <= 512) == (1, 1, 1, 1)
    if block_table is not None:
        paging, slots = (block_table, actual_seq_lengths_kv, block_size), block_size
        key, value = from_pages(key, *paging), from_pages(value, *paging)
        slots *= block_table.shape[1]
    if atten_mask is None:
        atten_mask = torch.zeros(batch, 1, length, slots, dtype=torch.bool)
    assert (atten_mask.dtype, atten_mask.shape) == (torch.bool, (batch, 1, length, slots))
    results = []
    for queries, mask, *read in zip(query, atten_mask, key, value, strict=True):
        keys, values = (x.float().repeat_interleave(heads // key_heads, 0) for x in read)
        assert length > 1 or keys.shape[1] <= 262_144
        # The mask is a term of the scores, so what it hides is read all the same.
        hiding = torch.where(mask[..., : keys.shape[1]], -torch.inf, 0)
        results.append((scale * queries.float() @ keys.mT + hiding).softmax(-1) @ values)
    return torch.stack(results).to(query.dtype), torch.empty(0)


@stand_in
def npu_moe_gating_top_k(
    x,
    k,
    *,
    bias=None,
    k_group=1,
    group_count=1,
    group_select_mode=0,
    norm_type=0,
    out_flag=False,
    routed_scaling_factor=1.0,
    eps=1e-20,
):
    alike(x, bias)
    rows, experts = x.shape
    each = experts // group_count
    assert (each * group_count, each > 2) == (experts, True)
    assert -(-each // 32) * 32 * group_count <= 2048
    assert 1 <= k <= each * k_group <= experts
    scores = x.float().sigmoid() if norm_type else x.float().softmax(-1)
    merits = (scores if bias is None else scores + bias).view(rows, group_count, each)
    by_group = merits.topk(2).values.sum(-1) if group_select_mode else merits.amax(-1)
    is_open = by_group.argsort(descending=True).argsort() < k_group
    ids = merits.where(is_open[..., None], -torch.inf).flatten(1).topk(k).indices
    weights = scores.gather(1, ids)
    if norm_type:
        weights = weights / (weights.sum(1, keepdim=True) + eps)
    scores = scores if out_flag else torch.full_like(scores, torch.nan)
    return (weights * routed_scaling_factor).to(x.dtype), ids.int(), scores


@stand_in
def npu_moe_init_routing_v2(
    x, ids, *, expert_num, active_expert_range, expert_tokens_num_type, expert_tokens_num_flag
):
    alike(x)
    assert (ids.dtype, len(ids)) == (torch.int32, len(x))
    assert (expert_tokens_num_type, expert_tokens_num_flag) == (1, True)
    assert active_expert_range == [0, expert_num]
    assert ((ids >= 0) & (ids < expert_num)).all()
    order = ids.flatten().argsort(stable=True)
    counts = ids.flatten().bincount(minlength=expert_num)
    return x[order // ids.shape[1]], order.argsort().int(), counts, torch.empty(len(order))


@stand_in
def npu_grouped_matmul(x, weight, *, group_list, split_item, group_type, group_list_type=0):
    (rows,), (weights,) = x, weight
    alike(rows, weights)
    assert (split_item, group_type, group_list.dtype) == (2, 0, torch.int64)
    assert len(group_list) == len(weights) <= 1024
    assert len(group_list) > 1 or group_list_type == 0
    ends = (group_list.cumsum(0) if group_list_type else group_list).tolist()
    assert ends[-1] <= len(rows)
    product = rows.new_full((len(rows), weights.shape[2]), torch.nan)
    for begin, end, matrix in zip([0, *ends], ends, weights, strict=False):
        product[begin:end] = rows[begin:end].float() @ matrix.float()
    return [product]


@stand_in
def npu_moe_token_unpermute(permuted, indices, probs):
    assert (indices.dtype, probs.dtype in FLOATS, probs.shape[1] <= 512) == (torch.int32, 1, 1)
    assert sorted(indices.tolist()) == list(range(probs.numel()))
    chosen = permuted[indices].view(*probs.shape, permuted.shape[1]).float()
    return (chosen * probs[..., None]).sum(1).to(permuted.dtype)


@stand_in
def npu_top_k_top_p(logits, p=None, k=None):
    alike(logits, p)
    ranked, ids = logits.sort(stable=True)
    if k is not None:
        assert k.dtype == torch.int32
        assert ((k >= 1) & (k <= min(1024, logits.shape[1]))).all()
        kth = ranked.gather(1, logits.shape[1] - k.long()[:, None])
        ranked = ranked.masked_fill(ranked < kth, -torch.inf)
    if p is not None:
        is_cut = ranked.softmax(-1).cumsum(-1) <= 1 - p[:, None]
        is_cut[:, -1] = False
        ranked = ranked.masked_fill(is_cut, -torch.inf)
    return torch.empty_like(logits).scatter_(1, ids, ranked)


def from_every_rank(tensor, communicator, size):
    group = Group(communicator).handle
    assert group.size() == size
    pieces = [torch.empty_like(tensor.contiguous()) for _ in range(size)]
    dist.all_gather(pieces, tensor.contiguous(), group)
    return torch.cat(pieces)


def check_fused(x, weight, communicator, size, comm_mode):
    alike(x, weight, dtypes=HALVES)
    contiguous(x)
    assert (x.ndim, size in (2, 4, 8), comm_mode in ("aiv", "ai_cpu")) == (2, True, True)
    assert 256 <= x.shape[1] < 65535


@stand_in
def npu_mm_reduce_scatter_base(x, weight, communicator, size, *, comm_mode):
    check_fused(x, weight, communicator, size, comm_mode)
    assert len(x) % size == 0
    terms = from_every_rank((x.float() @ weight.float())[None], communicator, size)
    return terms.sum(0).chunk(size)[Group(communicator).rank].to(x.dtype)


@stand_in
def npu_all_gather_base_mm(x, weight, communicator, size, *, comm_mode, gather_output=True):
    check_fused(x, weight, communicator, size, comm_mode)
    assert gather_output or comm_mode != "aiv"
    whole = from_every_rank(x, communicator, size)
    return (whole.float() @ weight.float()).to(x.dtype), whole if gather_output else x.new_empty(0)


def arrivals(ids, mask, communicator, size, rank, experts):
    """Which of all the ranks' choices come to this one, by expert, and how many for each."""
    assert communicator != dist.group.WORLD.group_name, "MC2 shares with no other collective"
    assert (ids.dtype, mask.dtype, experts % size) == (torch.int32, torch.bool, 0)
    assert (1 <= len(ids) <= 512, ids.shape[1] <= 16) == (True, True)
    assert mask.tolist() == sorted(mask.tolist(), reverse=True)
    assert all(len(set(own) & set(range(experts))) == len(own) for own in ids[mask].tolist())
    choices = from_every_rank(ids.where(mask[:, None], -1), communicator, size).flatten()
    held = range(rank * experts // size, (rank + 1) * experts // size)
    places = [(choices == expert).nonzero()[:, 0] for expert in held]
    return torch.cat(places), torch.tensor(list(map(len, places)))


@stand_in
def npu_moe_distribute_dispatch_v2(x, ids, *group, x_active_mask, expert_scales=None, comm_alg=""):
    alike(x, dtypes=HALVES)
    places, counts = arrivals(ids, x_active_mask, *group)
    (rows, top_k), size = ids.shape, group[1]
    room = rows * size * min(len(counts), top_k)
    arrived = x.new_full((room, x.shape[1]), torch.nan)
    arrived[: len(places)] = from_every_rank(x, *group[:2])[places // top_k]
    # What these hold is the vendor's secret. Combine checks that it gets each in its place.
    assist, sent = torch.full((128 * room,), 1).int(), torch.full((size * len(counts),), 2).int()
    scales = torch.empty(0 if expert_scales is None else room)
    return arrived, torch.empty(room), assist, counts, sent, torch.empty(0).int(), scales


@stand_in
def npu_moe_distribute_combine_v2(
    results, ids, assist, sent, scales, *group, x_active_mask, expand_scales, comm_alg=""
):
    """It takes no `tp_send_counts`, which is only for a second group that specfx never gives."""
    assert expand_scales.dtype == torch.float32
    assert ((assist == 1).all(), (sent == 2).all(), scales.dtype) == (True, True, torch.float32)
    places, _ = arrivals(ids, x_active_mask, *group)
    communicator, size, rank, _ = group
    terms = torch.zeros(size * ids.numel(), results.shape[1])
    terms[places] = results[: len(places)].float()
    own = from_every_rank(terms[None], communicator, size).sum(0).chunk(size)[rank]
    mixed = (own.view(*ids.shape, -1) * scales[..., None]).sum(1)
    return mixed.where(x_active_mask[:, None], torch.nan).to(results.dtype)
