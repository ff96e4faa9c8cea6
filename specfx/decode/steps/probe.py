"""Show that a model gives in a packed step what it gives in transformers' `generate`, or refuse it.

The model runs with attention and recurrent ops that let no token see another. So all that it
computes for a token must follow from that token and its position, however the call is made up.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from specfx.decode.steps.attention_checks import (
    check_definition,
    check_selection,
    check_settings,
    reach_of,
    slopes_of,
    sources_of,
)
from specfx.decode.steps.context_length import context_of
from specfx.decode.steps.latents import find_expansion, is_latent
from specfx.decode.steps.mixers import check_mixers, mixers_in
from specfx.decode.steps.narrowing import NarrowLinears
from specfx.decode.steps.packed_cache import FilledCache, cache_keyword
from specfx.decode.steps.scores import BY_HAND, StandIn
from specfx.decode.steps.states import STATES, LayerState, Slots
from specfx.decode.steps.step import Calling, Step, Use, call_packed, tokens_first
from specfx.errors import ArgumentError, RankError, SpecfxError, summarise
from specfx.ir import ops
from specfx.ir.ops.attention import Reach
from specfx.ir.report import Declined

PROBE_TOKENS = 2  # in the packed call

# Calls of one size round alike, but for experts. Another size may take TF32 or integer kernels.
_SAME_KERNELS, _OTHER_KERNELS = 1e-4, 3e-2
_FARTHEST = 1 << 24  # float32 tells no positions apart beyond it
_RECURRENT_MASK = "create_recurrent_attention_mask"  # called even if no layer needs it
_ROLLBACK = "cannot be rolled back when a draft is rejected"
_OWN_ATTENTION = f"no layer of it uses transformers' attention interface, so its state {_ROLLBACK}"


_EXPANDS = Declined(
    "latent_attention",
    "the cache holds every head's keys and values, since no plain linear layer makes them",
)


@dataclass(frozen=True)
class ModelSpec:
    layers: list[LayerState]
    uses: list[Use]
    vocabulary: int
    selects_logits: bool
    calling: Calling
    context: tuple[int, str]  # the most tokens in a sequence, and words for that limit
    declined: tuple[Declined, ...]
    leaving: torch.dtype | None  # of the states that a pipeline stage hands on


def probe(model: PreTrainedModel, fed: tuple[int, ...] | None, slack: int | None) -> ModelSpec:
    """Raises, naming the model and the cause, if speculation could change its output.

    `fed` is the shape of the state that a head takes with each token. A layer with a window gets a
    ring of `slack` more slots, unless that is None.
    """
    try:
        if model.config.is_encoder_decoder:
            raise SpecfxError("it is an encoder-decoder model")
        try:
            return _Probe(model, fed, slack, by_hand=False).run()
        except _NoAttention:
            return _Probe(model, fed, slack, by_hand=True).run()
    except RankError:
        raise
    except SpecfxError as error:
        message = f"{type(model).__name__} is not supported: {error}{_advice()}"
        raise ArgumentError(message) from None


def _advice() -> str:
    if Version(installed := transformers.__version__).release >= (5, 25, 1):
        return ""
    return f". If it is a hybrid or has an indexer, upgrade transformers from {installed}"


class _NoAttention(SpecfxError):
    """The model did not get as far as specfx's attention."""


@dataclass
class _Recorder(Step):
    """`seen` has the inputs of each call that it stands in for and then the logits, by token."""

    seen: list[Tensor] = field(default_factory=list)

    def attend(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, settings: Any
    ) -> Tensor:
        self.seen += [tokens_first(tensor).clone() for tensor in (query, key, value)]
        self.seen += [tensor.clone() for tensor in self.ranking or ()]
        self.ranking = None
        if (bias := settings.get("alibi")) is not None and key.shape[2] > PROBE_TOKENS:
            slopes_of(bias, query.shape[1])
        heads = value.repeat_interleave(query.shape[1] // value.shape[1], dim=1)
        return heads.transpose(1, 2).contiguous()

    def advance(self, op: Any, by_token: Sequence[Tensor], others: Sequence[Any]) -> Tensor:
        self.seen += [tensor.clone() for tensor in by_token]
        return by_token[0].clone(memory_format=torch.contiguous_format)


@dataclass
class _Inspector(_Recorder):
    """Also checks each call, and notes the state that it needs."""

    last_position: int = 0
    slack: int | None = None
    layers: list[LayerState] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)
    windows: dict[int, int] = field(default_factory=dict)  # by the model's own index of a layer
    declined: set[Declined] = field(default_factory=set)
    _attended: list[tuple[Tensor, Tensor, Use]] = field(default_factory=list)
    _indices: Any = None  # of the last layer with an indexer

    def attend(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, settings: Any
    ) -> Tensor:
        check_settings(settings)
        if not query.shape[2] == key.shape[2] == PROBE_TOKENS or len(query) != 1:
            raise SpecfxError("its attention does not have one query and one key for each token")
        window, is_chunked, _ = self._reach(layer, mask, settings.get("indices"), query.device)
        if layer is not None:
            check_definition(layer, (query, key, value), settings)
        if isinstance(index := getattr(layer, "layer_idx", None), int) and index >= 0:
            self.windows[index] = window
        ring = window + self.slack if window and self.slack else 0
        use = Use(len(self.layers), window, is_chunked, ring if ring <= self.last_position else 0)
        if (bias := settings.get("alibi")) is not None:
            use = use._replace(slopes=slopes_of(bias, query.shape[1]))
        self.uses.append(self._shared(key, value, use) or self._own(layer, key, value, use))
        self._attended.append((key, value, self.uses[-1]))
        self.cached = None
        return super().attend(layer, query, key, value, mask, settings)

    def _reach(self, layer: Any, mask: Any, indices: Any, device: torch.device) -> Reach:
        """Also notes the state of the layer's indexer, if it has one."""
        if self.ranking:
            self._indices, key = indices, self.ranking[1]
            self.uses.append(Use(len(self.layers)))
            self.layers.append(Slots(1, (key.shape[2],), key.dtype))
        elif indices is None:
            return reach_of(layer, mask, self.last_position, device)
        if indices is None or indices is not self._indices:
            raise SpecfxError("it picks the keys to attend to in a way that specfx has no op for")
        check_selection(mask, indices)
        return Reach()

    def _shared(self, key: Tensor, value: Tensor, use: Use) -> Use | None:
        """A layer that attends to an earlier one's very keys and values needs no slots."""
        alike = (own for k, v, own in self._attended if k is key and v is value)
        return next((own for own in alike if own == use._replace(layer=own.layer)), None)

    def _own(self, layer: Any, key: Tensor, value: Tensor, use: Use) -> Use:
        if is_latent(self.cached, key):
            if expansion := find_expansion(layer, self.cached, key, value):
                features = sum(each.shape[3] for each in self.cached)
                self.layers.append(Slots(1, (features,), key.dtype, use.ring, self.slack or 0))
                return use._replace(expansion=expansion)
            self.declined.add(_EXPANDS)
        widths = key.shape[3], value.shape[3]
        self.layers.append(Slots(key.shape[1], widths, key.dtype, use.ring, self.slack or 0))
        return use

    def advance(self, op: Any, by_token: Sequence[Tensor], others: Sequence[Any]) -> Tensor:
        definition = ops.DEFINITIONS[op]
        if any(len(tensor) != PROBE_TOKENS for tensor in by_token):
            raise SpecfxError(f"its {definition.name} does not run along its tokens")
        self.uses.append(Use(len(self.layers)))
        given = zip(definition.formals, (*by_token, *others), strict=False)
        self.layers.append(STATES[op](**dict(given)))
        return super().advance(op, by_token, others)


class _Probe:
    def __init__(
        self, model: PreTrainedModel, fed: tuple[int, ...] | None, slack: int | None, by_hand: bool
    ) -> None:
        check_mixers(mixers := mixers_in(model.modules()))
        self._model, self._fed = model, fed
        is_hybrid = any(hasattr(each, _RECURRENT_MASK) for each in sources_of(model))
        self._calling = Calling(cache_keyword(model), not (mixers or is_hybrid or by_hand), by_hand)
        self._context = context_of(model.config)
        last_position = max(min(self._context[0], _FARTHEST) - 1, 1)
        self._packed = _Inspector(last_position=last_position, slack=slack)
        embedding: Any = model.get_input_embeddings()
        self._vocabulary = getattr(embedding, "num_embeddings", None) or len(embedding.weight)

    def run(self) -> ModelSpec:
        packed, last = self._packed, self._packed.last_position
        self._call(packed, [3, 4], [last, 1])
        if not packed.layers:
            raise _NoAttention(_OWN_ATTENTION)
        if self._calling.by_hand:  # any bias of two keys looks even
            self._call(_Recorder(), [*range(8)], [*range(8)])
        if not packed.seen[-1].is_meta:
            self._compare(0, self._as_generate_would([1, 3], last), _SAME_KERNELS)
            self._compare(1, self._as_generate_would([2, 4], 1), _SAME_KERNELS)
            self._compare(0, self._as_generate_would([3], last), _OTHER_KERNELS)
        context = min([self._context, *_windows_of_the_cache(self._model.config, packed.windows)])
        return ModelSpec(
            packed.layers,
            packed.uses,
            self._vocabulary,
            self._selects_logits,
            self._calling,
            context,
            tuple(packed.declined),
            None if packed.leaving is None else packed.leaving.dtype,
        )

    def _as_generate_would(self, tokens: list[int], last: int) -> _Recorder:
        """A step of one sequence, whose last token is at the position `last`."""
        model, recorder, first = self._model, _Recorder(), last + 1 - len(tokens)
        given: dict[str, Any] = {}
        if keyword := self._calling.cache_keyword:
            cache = FilledCache(first, self._packed.windows, self._calling.by_hand)
            given |= {keyword: cache, "use_cache": True}
            if self._calling.takes_a_mask:
                one = torch.ones((), dtype=torch.int64, device=model.device)
                given["attention_mask"] = one.expand(1, last + 1)
            takes_positions = "position_ids" in inspect.signature(model.forward).parameters
            if self._fed is None and not takes_positions:
                given["position_ids"] = None
        self._call(recorder, tokens, [*range(first, last + 1)], **given)
        return recorder

    def _compare(self, place: int, alone: _Recorder, tolerance: float) -> None:
        """The packed call's token at `place` with the other call's last, layer by layer."""
        packed = self._packed.seen
        eps = max(torch.finfo(dtype).eps for dtype in (self._model.dtype, packed[0].dtype))
        for ours, theirs in zip(packed, alone.seen, strict=False):
            ours, theirs = (x.float().nan_to_num(0, 0, 0) for x in (ours[place], theirs[-1]))
            gap = (ours - theirs).norm() if ours.shape == theirs.shape else torch.inf
            if gap > max(4 * eps, tolerance) * theirs.norm():
                raise SpecfxError(
                    "it passes state between tokens in a way that specfx has no op for (a "
                    f"recurrence, a convolution or positions of its own), which {_ROLLBACK}"
                )
            # Coarse rounding grows from layer to layer, and may pick other experts.
            if gap > (0 if eps > _SAME_KERNELS else _SAME_KERNELS * theirs.norm()):
                return

    def _call(self, recorder: _Recorder, ids: list[int], places: list[int], **given: Any) -> None:
        model, fed = self._model, self._fed
        tokens, positions = torch.tensor([ids, places], device=model.device)
        tokens = tokens % self._vocabulary
        states = None if fed is None else tokens.new_ones((len(ids), *fed), dtype=model.dtype)
        # Its length shows whether the model heeds it.
        keep = tokens.new_tensor([*range(len(ids)), len(ids) - 1])
        try:
            with NarrowLinears():
                inputs = tokens, positions, keep, states
                out = call_packed(model, recorder, self._calling, *inputs, **given)
        except (SpecfxError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            cause = summarise(error)
            if isinstance(error, AttributeError) and isinstance(error.obj, StandIn):
                raise SpecfxError(f"{BY_HAND} (it uses `{error.name}`)") from error
            attends = any(hasattr(each, "ALL_ATTENTION_FUNCTIONS") for each in sources_of(model))
            if not (attends or recorder.seen):
                reason = f"{BY_HAND} ({cause})" if recorder.cached else _OWN_ATTENTION
                raise _NoAttention(reason) from error
            raise SpecfxError(
                f"it does not run with specfx's attention and cache ({cause})"
            ) from error
        self._selects_logits = out.logits.shape[1] == len(keep)
        recorder.seen.append(out.logits[0])


def _windows_of_the_cache(config: Any, windows: dict[int, int]) -> list[tuple[int, str]]:
    """Past a window that only transformers' cache applies, a prompt and a step see other keys."""
    layers = DynamicCache(config=config).layers
    return [
        (kept, f"{kept} tokens (then transformers' cache drops keys that the model's mask allows)")
        for index, window in windows.items()
        if index < len(layers) and (kept := getattr(layers[index], "sliding_window", None))
        if not 0 < window <= kept
    ]
