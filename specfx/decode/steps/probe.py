"""Show that a model gives in a packed step what it gives in transformers' `generate`, or refuse it.

The model runs with an attention function that lets no token see another. So all that it computes
for a token must follow from that token and its position, however the call is made up.
"""

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from specfx.decode.steps.attention import call_packed
from specfx.decode.steps.attention_checks import (
    check_definition,
    check_settings,
    sources_of,
    window_of,
)
from specfx.decode.steps.cache import LayerShape
from specfx.decode.steps.context_length import context_of
from specfx.decode.steps.narrowing import NarrowLinears
from specfx.decode.steps.packed_cache import FilledCache, cache_keyword
from specfx.errors import ArgumentError, RankError, SpecfxError, summarise

PROBE_TOKENS = 2  # in the packed call

# Calls of one size round alike, but for experts. Another size may take TF32 or integer kernels.
_SAME_KERNELS, _OTHER_KERNELS = 1e-4, 3e-2
_FARTHEST = 1 << 24  # float32 tells no positions apart beyond it
_ROLLBACK = "cannot be rolled back when a draft is rejected"
_OWN_ATTENTION = f"no layer of it uses transformers' attention interface, so its state {_ROLLBACK}"


@dataclass(frozen=True)
class ModelSpec:
    layers: list[LayerShape]
    places: dict[int, tuple[int, int]]  # by the model's layer index: cache index and window
    vocabulary: int
    selects_logits: bool
    cache_keyword: str | None
    context: tuple[int, str]  # the most tokens in a sequence, and words for that limit


def probe(model: PreTrainedModel, fed: tuple[int, ...] | None) -> ModelSpec:
    """Raises, naming the model and the cause, if speculation could change its output.

    `fed` is the shape of the state that a head takes with each token.
    """
    try:
        _check_config(model.config)
        return _Probe(model, fed).run()
    except RankError:
        raise
    except SpecfxError as error:
        raise ArgumentError(f"{type(model).__name__} is not supported: {error}") from None


def _check_config(config: Any) -> None:
    if config.is_encoder_decoder:
        raise SpecfxError("it is an encoder-decoder model")
    kinds = set(getattr(config.get_text_config(), "layer_types", None) or ())
    if stateful := sorted(
        k for k in kinds if any(s in k for s in ("mamba", "linear", "conv", "hybrid"))
    ):
        raise SpecfxError(f"the state of its {' and '.join(stateful)} layers {_ROLLBACK}")


@dataclass
class _Recorder:
    """Stands in for attention. `seen` has its inputs and then the logits, with tokens first."""

    seen: list[Tensor] = field(default_factory=list)

    def attend(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, settings: Any
    ) -> Tensor:
        self.seen += [tensor[0].transpose(0, 1).clone() for tensor in (query, key, value)]
        heads = value.repeat_interleave(query.shape[1] // value.shape[1], dim=1)
        return heads.transpose(1, 2).contiguous()


@dataclass
class _Inspector(_Recorder):
    """Also checks each layer, and notes the cache that it needs."""

    last_position: int = 0
    layers: list[LayerShape] = field(default_factory=list)
    places: dict[int, tuple[int, int]] = field(default_factory=dict)

    def attend(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, settings: Any
    ) -> Tensor:
        index = getattr(layer, "layer_idx", None)
        if index is None or index in self.places:
            raise SpecfxError("its attention calls do not each have a `layer_idx` of their own")
        check_settings(settings)
        if not query.shape[2] == key.shape[2] == PROBE_TOKENS or len(query) != 1:
            raise SpecfxError("its attention does not have one query and one key for each token")
        self.places[index] = len(self.layers), window_of(mask, self.last_position)
        check_definition(layer, (query, key, value), settings)
        self.layers.append(LayerShape(key.shape[1], key.shape[3], value.shape[3], key.dtype))
        return super().attend(layer, query, key, value, mask, settings)


class _Probe:
    def __init__(self, model: PreTrainedModel, fed: tuple[int, ...] | None) -> None:
        self._model, self._fed, self._keyword = model, fed, cache_keyword(model)
        self._context = context_of(model.config)
        self._packed = _Inspector(last_position=max(min(self._context[0], _FARTHEST) - 1, 1))
        embedding: Any = model.get_input_embeddings()
        self._vocabulary = getattr(embedding, "num_embeddings", None) or len(embedding.weight)

    def run(self) -> ModelSpec:
        packed, last = self._packed, self._packed.last_position
        self._call(packed, [3, 4], [last, 1])
        if not packed.layers:
            raise SpecfxError(_OWN_ATTENTION)
        if not packed.seen[-1].is_meta:
            self._compare(0, self._as_generate_would([1, 3], last), _SAME_KERNELS)
            self._compare(1, self._as_generate_would([2, 4], 1), _SAME_KERNELS)
            self._compare(0, self._as_generate_would([3], last), _OTHER_KERNELS)
        context = min([self._context, *_windows_of_the_cache(self._model.config, packed.places)])
        selects = self._selects_logits
        return ModelSpec(
            packed.layers, packed.places, self._vocabulary, selects, self._keyword, context
        )

    def _as_generate_would(self, tokens: list[int], last: int) -> _Recorder:
        """A step of one sequence, whose last token is at the position `last`."""
        model, recorder, first = self._model, _Recorder(), last + 1 - len(tokens)
        given: dict[str, Any] = {}
        if self._keyword:
            one = torch.ones((), dtype=torch.int64, device=model.device)
            given[self._keyword] = FilledCache(first, self._packed.places)
            given |= {"use_cache": True, "attention_mask": one.expand(1, last + 1)}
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
                    "it passes state between tokens outside attention (a recurrence, a "
                    f"convolution, or positions of its own), which {_ROLLBACK}"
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
                out = call_packed(model, recorder, self._keyword, *inputs, **given)
        except (SpecfxError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            if not any(hasattr(each, "ALL_ATTENTION_FUNCTIONS") for each in sources_of(model)):
                raise SpecfxError(_OWN_ATTENTION) from error
            cause = summarise(error)
            raise SpecfxError(
                f"it does not run with specfx's attention and cache ({cause})"
            ) from error
        self._selects_logits = out.logits.shape[1] == len(keep)
        recorder.seen.append(out.logits[0])


def _windows_of_the_cache(config: Any, places: dict[int, tuple[int, int]]) -> list[tuple[int, str]]:
    """Past a window that only transformers' cache applies, a prompt and a step see other keys."""
    layers = DynamicCache(config=config).layers
    return [
        (kept, f"{kept} tokens (then transformers' cache drops keys that the model's mask allows)")
        for index, (_, window) in places.items()
        if index < len(layers) and (kept := getattr(layers[index], "sliding_window", None))
        if not 0 < window <= kept
    ]
