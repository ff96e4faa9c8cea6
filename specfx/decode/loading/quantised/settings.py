"""What specfx needs of a `quantization_config`, and which ones it leaves to transformers."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from specfx.decode.loading.stored_weights import NeedsWholeLoad
from specfx.errors import ArgumentError

_COMPRESSIONS = [
    f"{name}-quantized"
    for name in ("pack", "int", "float", "naive", "mxfp8", "nvfp4-pack", "mxfp4-pack")
]


class Settings(NamedTuple):
    method: str
    tiles: list[tuple[int, int]]  # the features and inputs that one scale may serve
    zero_offset: int  # what a stored zero point lacks


class _Weights(msgspec.Struct):
    num_bits: int = 8
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None


class _Scheme(msgspec.Struct):
    weights: _Weights | None = None
    format: str | None = None


class _Stated(msgspec.Struct):
    """The keys of all methods."""

    quant_method: str = "fp8"
    bits: int = 4
    group_size: int | None = None
    weight_block_size: tuple[int, int] | None = None
    format: str | None = None
    checkpoint_format: str | None = None
    version: Any = "gemm"
    config_groups: dict[str, _Scheme] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None


def _compressed_tensors(stated: _Stated) -> Iterator[str]:
    for scheme in (stated.config_groups or {}).values():
        if scheme.weights and scheme.weights.num_bits not in (4, 8):
            yield f"has weights of {scheme.weights.num_bits} bits"
        if scheme.weights and (format := scheme.format or stated.format) not in _COMPRESSIONS:
            yield f"has the format {format!r}"
    if (stated.sparsity_config or {}).get("format", "dense") != "dense":
        yield "is stored sparse"
    if stated.transform_config:
        yield "rotates its activations"


def _gptq(stated: _Stated) -> Iterator[str]:
    if stated.bits not in (4, 8):
        yield f"has weights of {stated.bits} bits"
    if (format := stated.checkpoint_format or stated.format) not in (None, "gptq", "gptq_v2"):
        yield f"has the format {format!r}"


def _awq(stated: _Stated) -> Iterator[str]:
    if stated.bits != 4:
        yield f"has weights of {stated.bits} bits"
    if (format := str(stated.format or stated.version).lower()) != "gemm":
        yield f"has the format {format!r}"


# For each method, whatever keeps specfx from reading a checkpoint.
_OBSTACLES: dict[str, Callable[[_Stated], Iterator[str]]] = {
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    **dict.fromkeys(("fp8", "fbgemm_fp8", "modelopt", "mxfp4"), lambda _: iter(())),
}


def settings_of(config: Mapping[str, Any]) -> Settings:
    if (method := config.get("quant_method", "fp8")) not in list(_OBSTACLES):
        raise NeedsWholeLoad(f"it is quantised by the method {method!r}")
    try:
        stated = msgspec.convert(config, _Stated)
    except msgspec.ValidationError as error:
        raise ArgumentError(f"its quantization_config is faulty ({error})") from None
    if obstacle := next(_OBSTACLES[method](stated), None):
        raise NeedsWholeLoad(f"it is quantised by {method} and {obstacle}")
    weights = [each.weights for each in (stated.config_groups or {}).values() if each.weights]
    blocks = [stated.weight_block_size, *(each.block_structure for each in weights)]
    groups = [stated.group_size, *(each.group_size for each in weights)]
    tiles = [*(filter(None, blocks)), *((1, size) for size in groups if size)] or [(128, 128)]
    is_first = "gptq_v2" not in (stated.checkpoint_format, stated.format)
    return Settings(method, [each for each in tiles if min(each) > 0], int(is_first))
