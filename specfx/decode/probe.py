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

from specfx.decode.attention import call_packed
from specfx.decode.attention_checks import check_definition, check_settings, sources_of, window_of
from specfx.decode.cache import LayerShape
from specfx.decode.context_length import context_of
from specfx.decode.packed_cache import FilledCache, cache_keyword
from specfx.ir.errors import ArgumentError, RankError, SpecfxError, summarise

PROBE_TOKENS = 2  # in each call

_FARTHEST = 1 << 24  # float32 tells no positions apart beyond it
_ROLLBACK = "cannot be rolled back when a draft is rejected"
_OWN_ATTENTION = f"no layer of it uses transformers' attention interface, so its state {_ROLLBACK}"


@dataclass(frozen=True)
class Anatomy:
    layers: list[LayerShape]
    places: dict[int, tuple[int, int]]  # by the model's layer index: cache index and window
    vocabulary: int
    selects_logits: bool
    cache_keyword: str | None
    context: tuple[int, str]  # the most tokens in a sequence, and words for that limit


def probe(model: PreTrainedModel, fed: tuple[int, ...] | None) -> Anatomy:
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
    """`seen` has what each layer gave to attention, and then the logits, with tokens first."""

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

    def run(self) -> Anatomy:
        packed, last = self._packed, self._packed.last_position
        self._call(packed, [3, 4], [last, 1])
        if not packed.layers:
            raise SpecfxError(_OWN_ATTENTION)
        if not packed.seen[-1].is_meta:
            # The same two tokens, each after another neighbour and in a sequence of its own.
            for place, (tokens, position) in enumerate([([1, 3], last), ([2, 4], 1)]):
                alone = self._as_generate_would(tokens, position)
                _compare([x[place] for x in packed.seen], [x[1] for x in alone.seen], self._model)
        context = min([self._context, *_windows_of_the_cache(self._model.config, packed.places)])
        selects = self._selects_logits
        return Anatomy(
            packed.layers, packed.places, self._vocabulary, selects, self._keyword, context
        )

    def _as_generate_would(self, tokens: list[int], position: int) -> _Recorder:
        """A step whose second token is at `position`."""
        model, recorder = self._model, _Recorder()
        mask = torch.ones((), dtype=torch.int64, device=model.device).expand(1, position + 1)
        arguments: dict[str, Any] = {}
        if self._keyword:
            arguments |= {
                self._keyword: FilledCache(position - 1, self._packed.places),
                "use_cache": True,
            }
            arguments["attention_mask"] = mask
            if (
                self._fed is None
                and "position_ids" not in inspect.signature(model.forward).parameters
            ):
                arguments["position_ids"] = None
        self._call(recorder, tokens, [position - 1, position], **arguments)
        return recorder

    def _call(self, recorder: _Recorder, ids: list[int], places: list[int], **given: Any) -> None:
        model, fed = self._model, self._fed
        tokens, positions = torch.tensor([ids, places], device=model.device)
        tokens = tokens % self._vocabulary
        states = None if fed is None else tokens.new_ones((PROBE_TOKENS, *fed), dtype=model.dtype)
        keep = tokens.new_tensor([0, 1, 1])  # its length shows whether the model heeds it
        try:
            out = call_packed(
                model, recorder, self._keyword, tokens, positions, keep, states, **given
            )
        except SpecfxError:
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


def _compare(packed: list[Tensor], alone: list[Tensor], model: PreTrainedModel) -> None:
    """Calls of one size round alike, but for experts, whose rows depend on the other tokens."""
    eps = max(torch.finfo(dtype).eps for dtype in (model.dtype, packed[0].dtype))
    for ours, theirs in zip(packed, alone, strict=False):
        ours, theirs = (tensor.float().nan_to_num(0, 0, 0) for tensor in (ours, theirs))
        gap = (ours - theirs).norm() if ours.shape == theirs.shape else torch.inf
        if gap > max(4 * eps, 1e-4) * theirs.norm():
            raise SpecfxError(
                "it passes state between tokens outside attention (a recurrence, a convolution, "
                f"or positions of its own), which {_ROLLBACK}"
            )
        if gap and eps > 1e-4:  # from here on, rounding in 16 bits could pick other experts
            return


def _windows_of_the_cache(config: Any, places: dict[int, tuple[int, int]]) -> list[tuple[int, str]]:
    """Past a window that only transformers' cache applies, a prompt and a step see other keys."""
    layers = DynamicCache(config=config).layers
    return [
        (kept, f"{kept} tokens (then transformers' cache drops keys that the model's mask allows)")
        for index, (_, window) in places.items()
        if index < len(layers) and (kept := getattr(layers[index], "sliding_window", None))
        if not 0 < window <= kept
    ]
