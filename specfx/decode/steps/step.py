"""One packed call of a model. Whatever passes between its tokens goes through a `Step`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from specfx.decode.steps.cache import Memory
from specfx.decode.steps.latents import attend_to_latents
from specfx.decode.steps.overrides import in_this_thread
from specfx.decode.steps.packed_cache import PackedCache
from specfx.errors import SpecfxError
from specfx.ir import ops
from specfx.ir.ops.recurrent import PLACE_COLUMNS, POSITION


class Step(ABC):
    cached: Any = None  # what the current layer gave to transformers' cache
    ranking: Any = None  # an indexer's query, key and weights, until its layer attends
    # The hidden states that come to a pipeline stage's first layer, and those after its last.
    arriving: Tensor | None = None
    leaving: Tensor | None = None

    @abstractmethod
    def attend(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, settings: Any
    ) -> Tensor:
        """Takes [1, heads, tokens, features] three times. Gives [1, tokens, heads, features]."""

    @abstractmethod
    def advance(self, op: Any, by_token: Sequence[Tensor], others: Sequence[Any]) -> Tensor:
        """Call a recurrent op, given the operands that come before its state."""


class Use(NamedTuple):
    """How one call of attention or of a recurrent op is made. Calls are known by their order."""

    layer: int  # among the model's states
    window: int = 0
    is_chunked: bool = False
    ring: int = 0
    expansion: str = ""  # the submodule that makes keys and values of a latent
    slopes: Tensor | None = None


class CachedStep(Step):
    def __init__(
        self, uses: Sequence[Use], rings: Sequence[int], memory: Memory, places: Tensor
    ) -> None:
        self._uses, self._memory, self._calls = uses, memory, 0
        self._places, self.positions = places[:, :PLACE_COLUMNS], places[:, POSITION]
        self._starts = {ring: places[:, PLACE_COLUMNS + at] for at, ring in enumerate(rings)}
        self._chosen: Tensor | None = None  # by the last indexer, which later layers may share

    def attend(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, settings: Any
    ) -> Tensor:
        indices = settings.get("indices")
        if self.ranking is not None:
            places = *self._memory[self._next_use().layer], self._starts[0], self.positions
            self._chosen = ops.top_keys(*self.ranking, *places, indices.shape[-1])
            self.ranking = None
        use, query = self._next_use(), tokens_first(query)
        state = *self._memory[use.layer], self._starts[use.ring], self.positions
        scale, softcap, sinks = scoring_of(query, settings)
        chosen = None if indices is None else self._chosen
        scalars = scale, use.window, softcap, sinks, use.is_chunked, use.ring, use.slopes, chosen
        if use.expansion:
            latent, rotary = map(tokens_first, self.cached)
            weight = getattr(layer, use.expansion).weight
            return attend_to_latents(query, weight, latent, rotary, state, scalars)[None]
        operands = query, tokens_first(key), tokens_first(value)
        out: Tensor = ops.cached_attention(*operands, *state, *scalars)
        return out[None]

    def advance(self, op: Any, by_token: Sequence[Tensor], others: Sequence[Any]) -> Tensor:
        out: Tensor = op(*by_token, *others, *self._memory[self._next_use().layer], self._places)
        return out

    def stored(self, use: Use) -> tuple[Tensor, ...]:
        """What a layer's cache holds for the step's tokens, in the shape that `attend` takes."""
        slots = self._starts[use.ring] + (self.positions % use.ring if use.ring else self.positions)
        caches = self._memory[use.layer]
        return tuple(cache.index_select(1, slots.to(cache.device))[None] for cache in caches)

    def finish(self) -> None:
        if self._calls != len(self._uses):
            raise SpecfxError(_OTHER_LAYERS)

    def _next_use(self) -> Use:
        if self._calls == len(self._uses):
            raise SpecfxError(_OTHER_LAYERS)
        self._calls += 1
        return self._uses[self._calls - 1]


_OTHER_LAYERS = "the model runs other layers in this step than it did when specfx first tried it"


def tokens_first(x: Tensor) -> Tensor:
    return x[0].transpose(0, 1)


def scoring_of(query: Tensor, settings: Any) -> tuple[float, float, Tensor | None]:
    """The scale, the soft cap and the sinks that a layer asks of attention."""
    scale, softcap = settings.get("scaling"), settings.get("softcap") or 0.0
    return query.shape[-1] ** -0.5 if scale is None else scale, softcap, settings.get("s_aux")


class Calling(NamedTuple):
    """How a model takes a packed call."""

    cache_keyword: str | None
    # Without a mask, transformers may look for packed sequences itself. With one, recurrent layers
    # would multiply by it, in all steps but those of one token.
    takes_a_mask: bool
    by_hand: bool = False  # whether it attends by its own code


def call_packed(
    model: nn.Module,
    step: Step,
    calling: Calling,
    tokens: Tensor,
    positions: Tensor,
    keep: Tensor | None,
    states: Tensor | None,
    **replaced: Any,
) -> Any:
    """Run the tokens of several sequences as one row. Only `step` knows which is whose.

    `states` are for a head.
    """
    positions = positions.to(tokens.device, non_blocking=True)  # an NPU's are kept on the host
    keyword = calling.cache_keyword
    arguments = {
        "input_ids": tokens[None],
        "position_ids": positions[None],
        "attention_mask": tokens.new_ones((1, tokens.shape[0])) if calling.takes_a_mask else None,
        "use_cache": False,
        "return_dict": True,
        "logits_to_keep": keep,
        "output_hidden_states": False,
        "output_attentions": False,
        "states": states,
        **({keyword: PackedCache(positions, calling.by_hand)} if keyword else {}),
        **replaced,
    }
    # Not as an argument, which many models drop on the way to their layers.
    outer, in_this_thread.step = in_this_thread.step, step
    try:
        return model(**{name: value for name, value in arguments.items() if value is not None})
    finally:
        in_this_thread.step = outer
