"""`specfx cache`."""

from datetime import datetime
from typing import Annotated

from typer import Option

from specfx.cache import MAX_BYTES, cache_folder, entries, require_private
from specfx.cli import terminal
from specfx.errors import SpecfxError

EXAMPLES = """
specfx cache
specfx cache --clear
"""


def cache(
    clear: Annotated[bool, Option("--clear", help="Remove all that it holds.")] = False,
) -> None:
    """Show the cache of built kernels and compiled graphs."""
    folder = cache_folder()
    try:
        found = entries(folder)
        for entry in found if clear else ():
            entry.path.unlink(missing_ok=True)
    except OSError as error:
        raise SpecfxError(f"cannot {'clear' if clear else 'read'} the cache: {error}") from None
    count = "1 entry" if len(found) == 1 else f"{len(found)} entries"
    total = f"{count}, {sum(entry.size for entry in found) / 2**20:.1f} MiB"
    if clear:
        terminal.write(f"Removed {total}, from {folder}\n")
        return
    terminal.write(f"{folder}: {total} of at most {MAX_BYTES >> 20}\n")
    for last_used, size, path in found:
        when = datetime.fromtimestamp(last_used)
        terminal.write(f"  {when:%Y-%m-%d %H:%M}  {size / 2**20:5.1f} MiB  {path.name}\n")
    try:
        if folder.exists():
            require_private(folder, folder.stat())
    except PermissionError as error:
        terminal.say(f"{error}, so specfx does not use it")
