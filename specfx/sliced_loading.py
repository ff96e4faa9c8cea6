"""Load one rank's part of a checkpoint, without ever holding the rest."""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from specfx.ir.errors import ArgumentError
from specfx.ir.groups import Group
from specfx.parallel.edits import Cut
from specfx.parallel.sharding import cut_from, shard_over
from specfx.stored_weights import NeedsWholeLoad, Stacked, StoredWeights, file_of


def load_slices(
    name: str, config: Any, group: Group, dtype: torch.dtype | None, trust_remote_code: bool
) -> PreTrainedModel:
    if getattr(config, "quantization_config", None):
        raise NeedsWholeLoad("it is quantised")
    stored = StoredWeights(name)
    dtype = dtype or config.dtype or stored.first_float_dtype()
    model = unfilled_model(config, dtype, trust_remote_code)
    fill(model, stored, _match_weights(model, stored), group)
    if file_of(name, "generation_config.json"):
        model.generation_config = GenerationConfig.from_pretrained(name)
    return model


def unfilled_model(config: Any, dtype: torch.dtype, trust_remote_code: bool) -> PreTrainedModel:
    """Memory that is never written to is never resident, so the whole model costs nothing."""
    with no_init_weights():
        model: PreTrainedModel = AutoModelForCausalLM.from_config(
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
    unread: dict[Tensor, str | Stacked],
    group: Group | None,
    warns: bool = True,
) -> None:
    """Shard the model, and read this rank's part of each weight. Meta weights stay so."""

    def fetch(parameter: Tensor, cut: Cut | None) -> Tensor:
        if cut and parameter.is_meta:
            return cut_from(parameter, cut)
        if isinstance(source := unread.pop(parameter), Stacked):
            return _stack(stored, source, parameter, cut)
        whole = stored.mapped(source)
        return (
            cut_from(whole, cut, parameter.dtype) if cut else whole.to(parameter.dtype, copy=True)
        )

    if group:
        shard_over(model, group, fetch, warns)
    for tensor in list(unread):
        tensor.data = fetch(tensor, None)


def keep_in_float32(model: PreTrainedModel) -> None:
    """As transformers does, for the weights that a model says are too fine for 16 bits."""
    strict, lenient = model._keep_in_fp32_modules_strict or (), model._keep_in_fp32_modules or ()
    globs = {torch.float16: (*strict, *lenient), torch.bfloat16: strict}.get(model.dtype, ())
    for name, tensor in model.state_dict(keep_vars=True).items():
        if any(re.search(glob.replace("*", ".*"), name) for glob in globs):
            tensor.data = torch.empty_like(tensor, dtype=torch.float32)


def _stack(stored: StoredWeights, source: Stacked, like: Tensor, cut: Cut | None) -> Tensor:
    """Only the experts that this rank keeps are read."""
    kept = [source.keys[e] for span in cut.ranges for e in span] if cut else source.keys
    stacked = like.new_empty((len(kept), *like.shape[1:]))
    for expert, keys in zip(stacked, kept, strict=True):
        for part, key in zip(expert.chunk(len(keys)), keys, strict=True):
            part.copy_(stored.mapped(key))
    return stacked


def _match_weights(model: PreTrainedModel, stored: StoredWeights) -> dict[Tensor, str | Stacked]:
    """For each weight and saved buffer, where the checkpoint has it."""
    names: defaultdict[Tensor, list[str]] = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        names[tensor] += name, name.removeprefix(f"{model.base_model_prefix}.")
    matched: dict[Tensor, str | Stacked] = {}
    for tensor, aliases in names.items():
        keys = stored.keys_for(aliases)
        experts = len(tensor) if tensor.ndim == 3 else 0
        if (source := keys[0] if keys else stored.stacked_for(aliases, experts)) is None:
            raise NeedsWholeLoad(f"it does not store {aliases[0]} under that name")
        if stored.misfit(source, tensor.shape):
            raise ArgumentError(f"missing or misshapen weights: {aliases[0]}")
        if not all(torch.equal(stored.mapped(keys[0]), stored.mapped(key)) for key in keys[1:]):
            raise NeedsWholeLoad(f"its config ties {' to '.join(keys)}, which differ")
        matched[tensor] = source
    return matched
