"""Who gets to see each compiled graph's stages: a folder, and torch's structured trace."""

import os
import warnings
from functools import partial

from specfx.backend import dynamo
from specfx.errors import SpecfxWarning, summarise
from specfx.ir.stages import Compilation, Observer
from specfx.options import Options


def observers_for(options: Options) -> list[Observer]:
    folder = options.dump_dir or os.environ.get("SPECFX_DUMP_DIR")
    observers: list[Observer] = [partial(_to_folder, folder)] if folder else []
    return observers + [_to_trace] * dynamo.writes_a_trace()


def show(compilation: Compilation, options: Options) -> None:
    for observer in observers_for(options):
        try:
            observer(compilation)
        except Exception as error:  # an error on one rank would leave the others waiting
            message = f"specfx cannot write its dump ({summarise(error)})"
            warnings.warn(message, SpecfxWarning, stacklevel=2)


def _to_folder(folder: str, compilation: Compilation) -> None:
    from specfx.backend.dump import describe, folders

    folders.add_graph(folder, describe.graph_of(compilation))


def _to_trace(compilation: Compilation) -> None:
    from specfx.backend.dump import describe, listings

    graph = describe.graph_of(compilation)
    dynamo.add_to_trace(f"specfx_{graph.role}_report", str(compilation.report))
    for stage in graph.stages:
        dynamo.add_to_trace(f"specfx_{graph.role}_{stage.title}", listings.whole_text(stage))
