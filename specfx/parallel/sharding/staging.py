"""Write a checkpoint so that nobody sees half a file, though several write it at once."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

_WEIGHTS = re.compile(r"(?P<name>.+?)(?P<shard>-\d{5}-of-\d{5})?\.safetensors")


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """An empty folder of the same name, whose files replace those of `folder` if all goes well."""
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".saving-", dir=folder) as parent:
        stage = Path(parent, folder.resolve().name)
        stage.mkdir()
        yield stage
        files = [file.relative_to(stage) for file in stage.rglob("*") if file.is_file()]
        for file in sorted(files, key=lambda file: file.suffix == ".json"):  # an index comes last
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (stage / file).replace(folder / file)
    _remove_old_shards(folder, {str(file) for file in files})


def _remove_old_shards(folder: Path, new: set[str]) -> None:
    """As transformers does where it writes."""
    names = {match["name"] for match in map(_WEIGHTS.fullmatch, new) if match}
    for file in folder.iterdir():
        match = _WEIGHTS.fullmatch(file.name)
        if match and match["shard"] and match["name"] in names and file.name not in new:
            file.unlink(missing_ok=True)
