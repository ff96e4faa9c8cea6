"""Check that the ranks hold the same model, since slices of different ones would blend."""

import json
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from specfx.errors import MismatchError
from specfx.ir.comm.channel import channel_of
from specfx.ir.comm.groups import Group
from specfx.parallel.digests import digest_of, sampled_digest_of
from specfx.parallel.replication import Slices

# Settings that say where a model came from, or how to generate, and not what it computes.
_INCIDENTAL = ("architectures", "dtype", "transformers_version", "use_cache")


@dataclass(frozen=True)
class WeightSource:
    """Where a model's whole weights are. Ranks that have the same `files` need not read them."""

    digest: Callable[[Tensor], str] = digest_of
    files: str | None = None


def require_same_model(model: Any, group: Group, source: WeightSource) -> str:
    """Every rank calls this before it cuts its slices. The result names the model on all."""
    channel, weights = channel_of(group), dict[Tensor, str]()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            weights.setdefault(tensor, name)
    own = dict(_settings(model.config.to_dict(), "config")), source.files
    settings, files = zip(*channel.all_gather_object(own, "the sharding of a model"), strict=True)
    require_same(settings)
    if source.files and len(set(files)) == 1:
        return _name_for(settings[0], source.files)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        digests = pool.map(source.digest, weights) if _is_on_host(model) else None
        found = dict(zip(weights.values(), digests or map(source.digest, weights), strict=True))
    require_same(channel.all_gather_object(found, "a comparison of weights"))
    return _name_for(settings[0], found)


def _is_on_host(model: nn.Module) -> bool:
    """Another thread would read a device's weights on another stream."""
    return all(weight.is_cpu or weight.is_meta for weight in model.parameters())


def require_same(by_rank: Sequence[Mapping[str, Any]]) -> None:
    first, *others = by_rank
    for rank, theirs in enumerate(others, start=1):
        if differing := [
            name for name in {**first, **theirs} if first.get(name) != theirs.get(name)
        ]:
            more = f", as they do in {len(differing) - 1} more" if differing[1:] else ""
            raise MismatchError(
                f"every rank needs the same {differing[0]}, but ranks 0 and {rank} differ{more}"
            )


def weights_in_common(model: nn.Module, on_devices: bool = True) -> dict[str, str]:
    """What shows a change since sharding that only some ranks made."""
    found = {}
    for path, module in model.named_modules():
        if slices := Slices.of(module):
            buffers = module.named_buffers(path, recurse=False)
            for name, weight in (*module.named_parameters(path, recurse=False), *buffers):
                if (own := name.rpartition(".")[2]) in module._non_persistent_buffers_set:
                    continue
                if own in slices.dims:
                    found[name] = slices.loaded.get(own, "the weight that was sharded")
                elif on_devices or weight.is_cpu:
                    found[name] = sampled_digest_of(weight)
    return found


def _settings(values: Mapping[Any, Any], path: str) -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if not (key in _INCIDENTAL or str(key).startswith("_") or str(key).endswith("token_id")):
            if isinstance(value, Mapping):
                yield from _settings(value, f"{path}.{key}")
            elif value is not None:
                yield f"{path}.{key}", json.dumps(value, default=lambda each: type(each).__name__)


def _name_for(*parts: Any) -> str:
    return f"model {zlib.crc32(json.dumps(parts, sort_keys=True).encode()):08x}"
