"""Load one rank's part of a checkpoint, without ever holding the rest."""

import logging
import os
import re
import zlib
from collections import defaultdict
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    PreTrainedModel,
)
from transformers.initialization import no_init_weights
from transformers.utils.loading_report import LoadStateDictInfo, log_state_dict_report

from specfx.decode.loading.packing import Formats, Packer, formats_for
from specfx.decode.loading.quantised.blocks import BlockWeights
from specfx.decode.loading.quantised.settings import settings_of
from specfx.decode.loading.quantised.weights import QuantisedWeights
from specfx.decode.loading.stored_weights import (
    NeedsWholeLoad,
    Source,
    StoredWeights,
    file_of,
    kept_experts,
)
from specfx.decode.pipeline.plan import PipelineStage
from specfx.errors import ArgumentError
from specfx.ir.comm.groups import Group
from specfx.parallel.digests import digest_of, digest_of_parts
from specfx.parallel.sameness import WeightSource, require_same_model
from specfx.parallel.sharding.edits import Cut, cut_from, is_transposed
from specfx.parallel.sharding.shard import shard_over


def load_slices(
    name: str,
    config: Any,
    group: Group | None,
    dtype: torch.dtype | None,
    trust_remote_code: bool,
    weights: str = "stored",
    stage: PipelineStage | None = None,
) -> PreTrainedModel:
    stored = stored_weights(name, config)
    dtype = dtype or config.dtype or stored.first_float_dtype()
    model = unfilled_model(config, dtype, trust_remote_code)
    sources = match_weights(model, stored)
    _report_unused(name, model, stored, sources)
    fill(model, stored, sources, group, formats=formats_for(model, weights), stage=stage)
    if file_of(name, "generation_config.json"):
        model.generation_config = GenerationConfig.from_pretrained(name)
    return model


def quantisation_of(name: str, config: Any) -> Any:
    """ModelOpt may state its method in a file of its own."""
    stated = getattr(config, "quantization_config", None)
    if not stated and not os.path.isfile(name) and file_of(name, "hf_quant_config.json"):
        return {"quant_method": "modelopt"}
    return stated


def stored_weights(name: str, config: Any) -> StoredWeights:
    if getattr(config, "transformers_weights", None) or file_of(name, "adapter_config.json"):
        raise NeedsWholeLoad("it names further files of weights")
    stated = quantisation_of(name, config)
    if not stated:
        return StoredWeights(name)
    settings = settings_of(stated)
    return (BlockWeights if settings.method == "mxfp4" else QuantisedWeights)(name, settings)


def auto_class_for(config: Any) -> Any:
    """transformers loads some multimodal models only with their wrappers, which decode text too."""
    kind = type(config)
    is_text = (
        kind in MODEL_FOR_CAUSAL_LM_MAPPING or kind not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )
    return AutoModelForCausalLM if is_text else AutoModelForImageTextToText


def unfilled_model(config: Any, dtype: torch.dtype, trust_remote_code: bool) -> PreTrainedModel:
    """Memory that is never written to is never resident, so the whole model costs nothing."""
    with no_init_weights():
        model: PreTrainedModel = auto_class_for(config).from_config(
            config,
            dtype=dtype,
            attn_implementation="eager",  # a config could name one that is fetched as code
            trust_remote_code=trust_remote_code,
        )
    model.tie_weights()
    keep_in_float32(model)
    model.eval()
    return model


def fill(
    model: nn.Module,
    stored: StoredWeights,
    unread: dict[Tensor, Source],
    group: Group | None,
    warns: bool = True,
    formats: Formats | None = None,
    stage: PipelineStage | None = None,
) -> None:
    """Shard the model, and read this rank's part of each weight. Meta weights stay so.

    The weights in `formats` are rounded to those. Those that a `stage` does not use become empty.
    """
    packer = Packer(model, stored, formats or {})
    unused = stage.unused_weights(model) if stage else set()

    def fetch(parameter: Tensor, cut: Cut | None) -> Tensor:
        if parameter in unused:
            del unread[parameter]
            return parameter.new_empty(0)
        if cut and parameter.is_meta:
            return cut_from(parameter, cut)
        read = partial(_read, stored, source := unread.pop(parameter), parameter, cut)
        if not packer.take(parameter, source, cut, read):
            return read(parameter.dtype)
        # Never written to, and replaced below.
        return parameter.new_empty(cut.shape_of(parameter.shape) if cut else parameter.shape)

    def digest(tensor: Tensor) -> str:
        if (source := unread.get(tensor)) is None:
            return digest_of(tensor)
        return digest_of_parts(map(stored.mapped, source.keys), tensor.shape, tensor.dtype)

    if group or stage:
        reading = [(source, tensor.dtype) for tensor, source in unread.items()]
        files = stored.identity and f"{stored.identity} {zlib.crc32(repr(reading).encode())}"
        if stage:
            require_same_model(model, stage.group, WeightSource(digest, files))
        if group:
            shard_over(model, group, fetch, warns, WeightSource(digest, files))
    for tensor in list(unread):
        tensor.data = fetch(tensor, None)
    packer.finish(model)


def _read(
    stored: StoredWeights, source: Source, like: Tensor, cut: Cut | None, dtype: torch.dtype
) -> Tensor:
    if source.parts:
        return _stack(stored, source, like, cut, dtype)
    whole = stored.mapped(*source.keys)
    return cut_from(whole, cut, dtype) if cut else whole.to(dtype, copy=True)


def keep_in_float32(model: PreTrainedModel) -> None:
    """As transformers does, for the weights that a model says are too fine for 16 bits."""
    strict, lenient = model._keep_in_fp32_modules_strict or (), model._keep_in_fp32_modules or ()
    globs = {torch.float16: (*strict, *lenient), torch.bfloat16: strict}.get(model.dtype, ())
    for name, tensor in model.state_dict(keep_vars=True).items():
        if any(re.search(glob.replace("*", ".*"), name) for glob in globs):
            tensor.data = torch.empty_like(tensor, dtype=torch.float32)


def _stack(
    stored: StoredWeights, source: Source, like: Tensor, cut: Cut | None, dtype: torch.dtype
) -> Tensor:
    """Only the experts that this rank keeps are read."""
    kept = kept_experts(len(like), cut)
    stacked = like.new_empty((len(kept), *like.shape[1:]), dtype=dtype)
    for own, expert in zip(stacked, kept, strict=True):
        for index, part in enumerate(own.chunk(source.parts), expert * source.parts):
            part.copy_(stored.mapped(source.keys[index]))
    return stacked


def _aliases(model: PreTrainedModel) -> dict[Tensor, list[str]]:
    """The names under which a checkpoint may have each weight and saved buffer."""
    names: defaultdict[Tensor, list[str]] = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        names[tensor] += name, name.removeprefix(f"{model.base_model_prefix}.")
    return names


def _report_unused(
    name: str, model: PreTrainedModel, stored: StoredWeights, sources: dict[Tensor, Source]
) -> None:
    """By transformers' own rules and in its own words, as if it had loaded the model."""
    used = {key for source in sources.values() for key in source.keys}
    used.update(*map(stored.keys_for, _aliases(model).values()))
    nothing: dict[str, Any] = {field.name: set() for field in fields(LoadStateDictInfo)}
    outcome = LoadStateDictInfo(**nothing)
    outcome.unexpected_keys, outcome.conversion_errors = stored.shapes.keys() - used, {}
    model._adjust_missing_and_unexpected_keys(outcome)
    log_state_dict_report(
        model, name, True, outcome, logging.getLogger("transformers.modeling_utils")
    )


def match_weights(model: PreTrainedModel, stored: StoredWeights) -> dict[Tensor, Source]:
    """For each weight and saved buffer, where the checkpoint has it."""
    # Quantisers disagree on which way round they store such a layer.
    if isinstance(stored, QuantisedWeights) and any(map(_is_transposed, model.modules())):
        raise NeedsWholeLoad("it is quantised, and has transposed layers")
    matched: dict[Tensor, Source] = {}
    for tensor, aliases in _aliases(model).items():
        keys = stored.keys_for(aliases)
        if (source := Source(keys[:1]) if keys else stored.stacked_for(aliases, tensor)) is None:
            raise NeedsWholeLoad(f"it does not store {aliases[0]} under that name")
        if tensor.is_floating_point() and (
            odd := [k for k in source.keys if not stored.is_float(k)]
        ):
            raise NeedsWholeLoad(f"specfx cannot read the type of its tensor {odd[0]}")
        if stored.misfit(Source(keys) if keys else source, tensor.shape):
            raise ArgumentError(f"missing or misshapen weights: {aliases[0]}")
        if not all(torch.equal(stored.mapped(keys[0]), stored.mapped(key)) for key in keys[1:]):
            raise NeedsWholeLoad(f"its config ties {' to '.join(keys)}, which differ")
        matched[tensor] = source
    return matched


def _is_transposed(module: nn.Module) -> bool:
    return is_transposed(module) or getattr(module, "is_transposed", False)
