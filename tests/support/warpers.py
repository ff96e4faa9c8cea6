"""Top-k and top-p as users spell them, with a sort, a running sum and a mask."""

import torch


def per_row(logits, k, p, restore="scatter", **sorting):
    """The steps of vLLM's PyTorch path: one ascending sort serves both filters."""
    ranked, ids = logits.sort(dim=-1, descending=False, **sorting)
    if k is not None:
        lowest = ranked.gather(1, (ranked.size(1) - k.to(torch.long)).unsqueeze(dim=1))
        ranked.masked_fill_(ranked < lowest, -torch.inf)
    if p is not None:
        chances = ranked.softmax(dim=-1)
        is_cut = torch.cumsum(chances, dim=-1, out=chances) <= 1 - p.unsqueeze(dim=1)
        is_cut[:, -1] = False
        ranked.masked_fill_(is_cut, -torch.inf)
    if restore == "in place":
        return logits.scatter_(dim=-1, index=ids, src=ranked)
    blank = torch.empty_like(ranked) if restore == "empty" else ranked
    return blank.scatter(dim=-1, index=ids, src=ranked)


def shifted(logits, p, dim=-1):
    ranked, ids = logits.sort(dim, descending=True)
    is_cut = ranked.softmax(dim).cumsum(dim) > p
    is_cut[..., 1:] = is_cut[..., :-1].clone()
    is_cut[..., 0] = False
    return logits.masked_fill(is_cut.scatter(dim, ids, is_cut), -torch.inf)


def subtracted(logits, p, **sorting):
    ranked, ids = logits.sort(dim=-1, descending=True, **sorting)
    chances = ranked.softmax(-1)
    ranked = ranked.masked_fill(chances.cumsum(-1) - chances > p, -torch.inf)
    return torch.empty_like(ranked).scatter(-1, ids, ranked)


def in_place(logits, k, p):
    logits[logits < logits.topk(k).values[:, [-1]]] = -torch.inf
    ranked, ids = logits.sort(-1, descending=True)
    chances = ranked.softmax(-1)
    is_cut = chances.cumsum(-1) - chances > p
    logits[is_cut.scatter(1, ids, is_cut)] = -torch.inf
    return logits


def below_the_kth(logits, k):
    lowest = logits.topk(k).values.select(-1, -1).unsqueeze(-1)
    return torch.where(logits < lowest, -torch.inf, logits)
