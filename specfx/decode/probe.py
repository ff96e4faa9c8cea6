"""Find out, by running four tokens, what cache a model needs and whether it can be rolled back."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from specfx.decode.attention import MaskRule, call_packed
from specfx.decode.cache import LayerShape
from specfx.ir.errors import ArgumentError, RankError, SpecfxError, summarise

PROBE_TOKENS = 4

_HARMLESS_TENSORS = ("position_ids", "cache_position", "logits_to_keep")
_ROLLBACK = "cannot be rolled back when a draft is rejected"


@dataclass(frozen=True)
class Anatomy:
    layers: list[LayerShape]
    places: dict[int, tuple[int, int]]  # by the model's layer index: cache index and window
    vocabulary: int
    selects_logits: bool


def probe(model: PreTrainedModel, fed: tuple[int, ...] | None) -> Anatomy:
    """Raises, naming the model and the cause, if speculation could change its output.

    `fed` is the shape of the state that a head takes with each token.
    """
    try:
        _check_config(model.config)
        return _run(model, fed)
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


def _run(model: PreTrainedModel, fed: tuple[int, ...] | None) -> Anatomy:
    # Two sequences that differ in their first token only. The recorder lets no token see another,
    # so their second tokens must come out equal, unless something else carries state along.
    embedding: Any = model.get_input_embeddings()
    vocabulary: int = getattr(embedding, "num_embeddings", None) or embedding.weight.shape[0]
    tokens = torch.tensor([1, 3, 2, 3], device=model.device) % vocabulary
    positions, second_tokens = tokens.new_tensor([0, 1, 0, 1]), tokens.new_tensor([1, 3])
    states = None if fed is None else tokens.new_ones((PROBE_TOKENS, *fed), dtype=model.dtype)
    recorder = _Recorder()
    try:
        logits = call_packed(model, recorder, tokens, positions, second_tokens, states).logits
    except SpecfxError:
        raise
    except Exception as error:
        cause = summarise(error)
        raise SpecfxError(f"it does not run with a custom attention function ({cause})") from error
    if not recorder.layers:
        raise SpecfxError(
            f"no layer of it uses transformers' attention interface, so its state {_ROLLBACK}"
        )
    selects_logits = logits.shape[1] == len(second_tokens)
    recorder.pairs.append(logits[0] if selects_logits else logits[0, second_tokens])
    if not logits.is_meta and not all(map(_are_alike, recorder.pairs)):
        raise SpecfxError(
            "it passes state between tokens outside attention (a recurrence, a convolution, "
            f"or positions of its own), which {_ROLLBACK}"
        )
    return Anatomy(recorder.layers, recorder.places, vocabulary, selects_logits)


def _are_alike(pair: Tensor) -> bool:
    tolerance = max(torch.finfo(pair.dtype).eps ** 0.5, 1e-4)
    first, second = pair.float().nan_to_num(0, 0, 0)
    return bool((first - second).norm() <= tolerance * first.norm())


@dataclass
class _Recorder:
    layers: list[LayerShape] = field(default_factory=list)
    places: dict[int, tuple[int, int]] = field(default_factory=dict)
    pairs: list[Tensor] = field(default_factory=list)

    def attend(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, settings: Any
    ) -> Tensor:
        index = getattr(layer, "layer_idx", None)
        if index is None or index in self.places:
            raise SpecfxError("its attention calls do not each have a `layer_idx` of their own")
        for name, setting in settings.items():
            if isinstance(setting, Tensor) and name not in _HARMLESS_TENSORS:
                raise SpecfxError(f"its attention takes `{name}`, which cached attention does not")
        if not query.shape[2] == key.shape[2] == PROBE_TOKENS:
            raise SpecfxError("its attention does not have one query and one key for each token")
        self.places[index] = len(self.layers), _window(mask)
        self.layers.append(LayerShape(key.shape[1], key.shape[3], value.shape[3], key.dtype))
        self.pairs += [tensor[0, :, 1::2].transpose(0, 1) for tensor in (query, key, value)]
        return (
            value.repeat_interleave(query.shape[1] // value.shape[1], dim=1)
            .transpose(1, 2)
            .contiguous()
        )


def _window(mask: Any) -> int:
    """The window of a causal mask, or 0. Chunked masks have a size too, so try the rule."""
    if not isinstance(mask, MaskRule):
        raise SpecfxError("it builds its attention mask without transformers' mask interface")
    reach = mask.window or 1 << 20
    points = torch.tensor([0, 1, 2, reach - 1, reach, reach + 1, 2 * reach, 2 * reach + 1])
    queries, keys, zero = points[:, None], points[None, :], points.new_zeros(())
    expected = (keys <= queries) & (queries - keys < (mask.window or torch.inf))
    if not (mask.allows(zero, zero, queries, keys).cpu() == expected).all():
        raise SpecfxError("its attention is chunked or bidirectional, not causal or sliding-window")
    return mask.window or 0
