"""Find the parts that a drafter may borrow, in anybody's modules, and compare or share them."""

import copy
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from specfx.ir.comm.groups import Group
from specfx.ir.comm.transport import rows_per_rank

EMBEDDING, HEAD, INDEX_BUFFER = "embedding", "output head", "topk_indices_buffer"

# The attributes that may hold a part, and the method by which transformers gives it.
_PLACES = {
    EMBEDDING: (("embed_tokens", "embedding"), "get_input_embeddings"),
    HEAD: (("lm_head",), "get_output_embeddings"),
}
_COMPARED_AT_ONCE = 1 << 20  # elements


@dataclass(frozen=True)
class Part:
    """An attribute of `owner`, which may be unset, None or a placeholder without a weight."""

    role: str
    name: str
    owner: nn.Module
    missing: Collection[str] = ()

    @property
    def _attribute(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def value(self) -> Any:
        return getattr(self.owner, self._attribute, None)

    @property
    def is_declared(self) -> bool:
        return hasattr(self.owner, self._attribute)

    @property
    def has_weight(self) -> bool:
        return isinstance(getattr(self.value, "weight", None), Tensor)

    @property
    def is_loaded(self) -> bool:
        is_listed = f"{self.name}.weight" in self.missing
        weight = self.value.weight if self.has_weight else None
        # Another pipeline stage's weight is empty.
        return weight is not None and not (weight.is_meta or is_listed or 0 in weight.shape)

    @property
    def whole_shape(self) -> list[int]:
        """Over all ranks, as far as the module tells."""
        rows, *rest = self.value.weight.shape
        totals = (getattr(self.value, name, None) for name in ("vocabulary", "num_embeddings"))
        return [next(filter(None, totals), rows), *rest]

    def fits(self, other: "Part") -> bool:
        return self._is_shaped_like(other) or self.whole_shape == other.whole_shape

    def equals(self, other: "Part", group: Group | None) -> bool:
        """Where only one of the two is sliced, in this rank's rows."""
        ours, theirs = self._parameters(), other._parameters()
        return ours.keys() == theirs.keys() and all(
            _are_equal(_local(ours[name]), _local(theirs[name]), group) for name in ours
        )

    def borrow(self, other: "Part") -> None:
        """The weights alone if they fit, so that the drafter's module computes as it did."""
        if self.has_weight and self._is_shaped_like(other):
            for name, parameter in other._parameters().items():
                setattr(self.value, name, parameter)
        else:
            setattr(self.owner, self._attribute, _unscaled(other.value))

    def _parameters(self) -> dict[str, Tensor]:
        return {"weight": self.value.weight, **dict(self.value.named_parameters(recurse=False))}

    def _is_shaped_like(self, other: "Part") -> bool:
        ours, theirs = (
            {name: (p.shape, hasattr(p, "placements")) for name, p in part._parameters().items()}
            for part in (self, other)
        )
        return ours == theirs and self.whole_shape == other.whole_shape


def _unscaled(module: Any) -> Any:
    """Gemma's embedding scales its rows, and drafters are trained on the table itself."""
    if not hasattr(module, "embed_scale"):
        return module
    twin = copy.copy(module)
    vars(twin)["_buffers"] = dict(module.named_buffers(recurse=False))
    twin.embed_scale = module.embed_scale**0
    return twin


def _local(tensor: Any) -> Tensor:
    local: Tensor = tensor.to_local() if hasattr(tensor, "placements") else tensor
    return local


def _are_equal(ours: Tensor, theirs: Tensor, group: Group | None) -> bool:
    """Piece by piece, since a comparison makes a tensor of its operands' size on some devices."""
    if group and len(ours) != len(theirs):
        share = rows_per_rank(max(len(ours), len(theirs)), group.size)
        part, whole = sorted((ours, theirs), key=len)
        ours, theirs = whole[group.rank * share : (group.rank + 1) * share], part
    rows = max(1, _COMPARED_AT_ONCE // max(1, ours.shape[1:].numel()))
    return ours is theirs or (
        ours.shape == theirs.shape
        and all(
            torch.equal(piece.to(other.device), other)
            for piece, other in zip(ours.split(rows), theirs.split(rows), strict=True)
        )
    )


def _trunks(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The model and the language models inside it, outermost first. No vision tower is one."""
    found = [("", model)]
    for prefix, trunk in found:
        yield prefix, trunk
        for name in ("language_model", "model", "transformer", "gpt_neox", "decoder"):
            inner = getattr(trunk, name, None)
            if isinstance(inner, nn.Module) and all(inner is not seen for _, seen in found):
                found.append((f"{prefix}{name}.", inner))


def find(model: Any, role: str, missing: Collection[str] = ()) -> Part:
    names, getter = _PLACES[role]
    candidates = [
        Part(role, prefix + name, trunk, missing)
        for prefix, trunk in _trunks(model)
        for name in names
    ]
    if declared := [part for part in candidates if part.is_declared]:
        return next((part for part in declared if part.has_weight), declared[0])
    module = getattr(model, getter)() if hasattr(model, getter) else None
    for name, each in model.named_modules():
        if each is module:
            return Part(role, name, model.get_submodule(name.rpartition(".")[0]), missing)
    is_inside = role == EMBEDDING and isinstance(getattr(model, "model", None), nn.Module)
    return Part(role, f"model.{names[0]}", model.model) if is_inside else candidates[0]


def layer_heads(model: nn.Module, missing: Collection[str]) -> Iterator[Part]:
    for name, module in model.named_modules():
        if name.rpartition(".")[2] == "shared_head":
            yield Part(HEAD, f"{name}.head", module, missing)


def index_buffers(model: nn.Module) -> list[Part]:
    """Every module that holds one, since each layer keeps a reference of its own."""
    everywhere = [
        Part(INDEX_BUFFER, f"{name}.{INDEX_BUFFER}".lstrip("."), module)
        for name, module in model.named_modules()
    ]
    holders = [part for part in everywhere if part.is_declared]
    inside = (part for part in everywhere if part.name == f"model.{INDEX_BUFFER}")
    return holders or [next(inside, everywhere[0])]
