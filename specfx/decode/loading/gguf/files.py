"""Find a GGUF checkpoint's files, and read their metadata and their tables of tensors."""

import math
import re
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType
from gguf.gguf_reader import ReaderField
from huggingface_hub import snapshot_download

from specfx.errors import ArgumentError

_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$", re.IGNORECASE)


@dataclass(frozen=True)
class StoredTensor:
    name: str
    kind: GGMLQuantizationType
    shape: tuple[int, ...]  # in torch's order
    path: Path
    offset: int

    @property
    def blocks_shape(self) -> tuple[int, ...]:
        inputs, size = GGML_QUANT_SIZES[self.kind]
        return *self.shape[:-1], self.shape[-1] // inputs, size

    @property
    def stem(self) -> str:
        return self.name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]

    def part(self, stem: str, rows: slice) -> "StoredTensor":
        """Some of its rows, as a tensor with another stem."""
        kept, row_bytes = range(self.shape[0])[rows], math.prod(self.blocks_shape[1:])
        name, shape = self.name.replace(self.stem, stem), (len(kept), *self.shape[1:])
        return replace(self, name=name, shape=shape, offset=self.offset + kept.start * row_bytes)

    def mapped(self) -> Any:
        """Its bytes. The file is mapped anew each time, so that pages once read can go."""
        return np.memmap(self.path, np.uint8, "c", self.offset, self.blocks_shape)


class GgufFiles:
    """One file, or all parts of a split one. The first has the metadata."""

    def __init__(self, name: str) -> None:
        self.paths = _parts_of(Path(name) if name.lower().endswith(".gguf") else _download(name))
        readers = [_read(path) for path in self.paths]
        self.metadata = {key: _value_of(field) for key, field in readers[0].fields.items()}
        self.tensors = {each.name: each for reader in readers for each in reader.table}


def _download(name: str) -> Path:
    """`owner/repo:Q4_K_M` is the repository's file whose name ends with that type."""
    repository, _, kind = name.rpartition(":")
    any_case = "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in kind)
    patterns = [f"*[-._]{any_case}{ending}.gguf" for ending in ("", "-?????-of-?????")]
    folder = Path(
        snapshot_download(repository, allow_patterns=patterns, ignore_patterns="*mmproj*")
    )
    files = sorted(f for each in patterns for f in folder.rglob(each) if "mmproj" not in f.name)
    firsts = [*{_PART.sub("", str(file)): file for file in files}.values()]
    if len(firsts) != 1:
        listed = ", ".join(file.name for file in firsts) or "none"
        raise ArgumentError(f"{repository} must have one GGUF file of {kind}, and has {listed}")
    return firsts[0]


def _parts_of(path: Path) -> list[Path]:
    paths = [path]
    if found := _PART.search(path.name):
        stem, count = path.name[: found.start()], int(found[1])
        names = (f"{stem}-{at:05}-of-{count:05}{path.suffix}" for at in range(1, max(count, 1) + 1))
        paths = [*map(path.with_name, names)]
    if missing := next((each for each in paths if not each.is_file()), None):
        raise ArgumentError(f"there is no file {missing}")
    return paths


def _read(path: Path) -> "_Reader":
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise ArgumentError(f"{path.name} is a Git LFS pointer; run `git lfs pull`")
    if not start.startswith(b"GGUF"):
        raise ArgumentError(f"{path.name} is not a GGUF file")
    try:
        return _Reader(path)
    except ArgumentError:
        raise
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        raise ArgumentError(f"the header of {path.name} is truncated or damaged") from error


def _value_of(field: ReaderField) -> Any:
    is_array = field.types == [GGUFValueType.ARRAY]
    return field.parts[-1].tolist() if is_array else field.contents()


class _Reader(GGUFReader):
    """The package's own takes seconds over a vocabulary, and does not name a faulty tensor."""

    def __init__(self, path: Path) -> None:
        self._path, self.table = path, list[StoredTensor]()
        super().__init__(path)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if self.byte_order != "I":
            raise ArgumentError(f"{self._path.name} was written for the other byte order")
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data, at = memoryview(self.data), int(orig_offs) + 12  # type: ignore[arg-type]
        kind, count = struct.unpack_from("<IQ", data, at - 12)
        if kind == GGUFValueType.STRING:
            texts = []
            for _ in range(count):
                (length,) = struct.unpack_from("<Q", data, at)
                texts.append(str(data[at + 8 : (at := at + 8 + length)], "utf-8", "replace"))
            values = np.array(texts, object)
        else:
            values = np.frombuffer(data, self.gguf_scalar_to_np[GGUFValueType(kind)], count, at)
            at += values.nbytes
        return at - orig_offs, [values], [0], [GGUFValueType.ARRAY]

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        for field in fields:
            *_, sizes, (kind,), (offset,) = (part.tolist() for part in field.parts)
            if kind not in GGML_QUANT_SIZES:
                raise ArgumentError(f"the tensor {field.name} has the unknown type {kind}")
            shape, start = tuple(sizes[::-1]), int(start_offs) + offset
            tensor = StoredTensor(field.name, GGMLQuantizationType(kind), shape, self._path, start)
            if shape[-1] % GGML_QUANT_SIZES[kind][0]:
                raise ArgumentError(f"the tensor {field.name} is not made of whole blocks")
            if start + math.prod(tensor.blocks_shape) > len(self.data):
                raise ArgumentError(
                    f"{self._path.name} is truncated: it ends before the tensor {field.name} does"
                )
            self.table.append(tensor)
