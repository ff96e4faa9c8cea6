"""Write dumps to folders, and read them back."""

import itertools
import re
from collections import Counter
from pathlib import Path

import msgspec

from specfx.backend.dump.listings import whole_text
from specfx.backend.dump.page import page_of
from specfx.backend.dump.records import FORMAT, FORMAT_VERSION, Dump, GraphDump
from specfx.errors import ArgumentError

_DOCUMENT, PAGE = "dump.json", "index.html"


class _Header(msgspec.Struct):
    format: str
    format_version: int


def _as_file_name(text: str) -> str:
    """A dump that was read may hold any text."""
    return re.sub(r"[^\w.]", "_", text, flags=re.ASCII)[:60]


def write(folder: Path, dump: Dump) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    counts = Counter[str]()
    for graph in dump.graphs:
        stem = _as_file_name(graph.role)
        counts[stem] += 1
        stem += f"-{counts[stem]}" * (counts[stem] > 1)
        for number, stage in enumerate(graph.stages, 1):
            path = folder / f"{stem}.{number}-{_as_file_name(stage.title)}.txt"
            path.write_text(whole_text(stage), "utf-8", "backslashreplace")
    (folder / PAGE).write_text(page_of(dump), "utf-8", "backslashreplace")
    # Last and at once, since a reader may come while the program runs.
    unfinished = folder / f"{_DOCUMENT}.part"
    unfinished.write_bytes(msgspec.json.encode(dump))
    unfinished.replace(folder / _DOCUMENT)


def add_graph(root: str, graph: GraphDump) -> None:
    """In a folder of its own. Making it is what claims a name, among any number of processes."""
    (parent := Path(root).expanduser()).mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = parent / f"{graph.role}-rank{graph.rank}-{number}"
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        write(folder, Dump(subject=folder.name, graphs=(graph,)))
        break


def documents_in(folder: Path) -> list[Path]:
    own = folder / _DOCUMENT
    return [own] if own.is_file() else sorted(folder.glob(f"*-rank*/{_DOCUMENT}"), key=_in_order)


def _in_order(path: Path) -> tuple[bool, list[int]]:
    name = path.parent.name
    return not name.startswith("target"), [int(n) for n in re.findall(r"[0-9]+", name)]


def read(folder: Path) -> Dump:
    first, *others = dumps = [_read_one(path) for path in documents_in(folder)]
    graphs = tuple(graph for dump in dumps for graph in dump.graphs)
    return Dump(subject=printable(folder), graphs=graphs) if others else first


def printable(path: Path | str) -> str:
    """A name need not be valid UTF-8, and JSON must."""
    return str(path).encode(errors="backslashreplace").decode()


def _read_one(path: Path) -> Dump:
    try:
        data = path.read_bytes()
        header = msgspec.json.decode(data, type=_Header)
        if header.format != FORMAT:
            cause = f"its format is {header.format!r:.40}, not {FORMAT!r}"
        elif header.format_version > FORMAT_VERSION:
            cause = f"its format_version is {header.format_version}; upgrade specfx"
        else:
            return msgspec.json.decode(data, type=Dump)
    except (OSError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
        cause = str(error)
    raise ArgumentError(f"cannot read the dump {str(path)!r}: {cause}")
