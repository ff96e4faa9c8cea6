"""Keep a call's compiled graph on disk, and run it in a later process without tracing.

An entry's name is a hash of what compiling reads besides the traced code. Each graph in it has
Dynamo's guards, and serves a call only if all of them hold. Any other call is traced as usual.
"""

import hashlib
import pickle
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from specfx.backend import dynamo, pickling
from specfx.backend.artifact import Artifact
from specfx.backend.compiled import CompiledCall
from specfx.backend.dispatch import Dispatcher
from specfx.backend.dynamo.exporting import Export, Guards, exporting
from specfx.backend.dynamo.facts import CannotStore
from specfx.backend.reporter import GraphCall
from specfx.cache import cache_folder, read_entry, write_entry
from specfx.errors import SpecfxError, summarise
from specfx.ir.report import Declined
from specfx.lowering import lowering_for
from specfx.options import Options
from specfx.parallel.agreement import PeerFailed
from specfx.parallel.replication import Slices

_MAX_GRAPHS = 8  # in an entry, for other sizes or for other programs that use the model


@dataclass(frozen=True, eq=False)
class StoredGraph:
    artifact: Artifact
    guards: Guards
    facts: list[Any]  # that the guards observed in the call that was traced
    sources: Mapping[str, str]  # the digest of each file whose code was traced
    results: Sequence[int | None]  # the place of each of the call's results among the graph's

    def inputs_for(self, variables: Mapping[str, Any]) -> list[Any] | None:
        """None if a guard fails."""
        with suppress(Exception):  # another model may lack any of the paths
            facts, inputs = self.guards.observe(variables)
            if facts == self.facts:
                return inputs
        return None


class StoredCall(CompiledCall):
    """A call that is one graph, and gives a tuple of tensors. Its graphs outlive the process."""

    def __init__(self, function: dynamo.Function, options: Options, owner: Any) -> None:
        super().__init__(function, options, owner, whole=True)
        self._function, self._options = function, options
        self._path: Path | None = None
        self._loaded: list[StoredGraph] = []
        self._traced: list[StoredGraph] = []  # Dynamo itself runs these
        self._bound: dict[StoredGraph, Dispatcher] = {}

    def use_cache(self, label: str, key: object, on_any_rank: Callable[[bool], bool]) -> None:
        """Load the stored graphs, and store those that are traced from now on.

        `key` is the caller's part of the key, and `label` is for people. No rank loads its graphs
        unless all do, since it would wait in a collective while the others trace.
        """
        self._path = self._path_for(label, key)
        found = _load(self._path) if self._path else []
        self._loaded = [] if on_any_rank(not found) else found

    def _path_for(self, label: str, key: object) -> Path | None:
        # A stored graph has no stages to show.
        if self.reporter.new_stages().is_wanted or torch.compiler.config.force_disable_caches:
            return None
        options, device, group = self._options, self._owner.device, self._agreement.group
        try:
            machine = lowering_for(options.lowering, device, options.npu_chip).environment(device)
        except SpecfxError:  # as compiling will say
            return None
        ranks = group and (group.name, group.rank, group.size, group.backend)
        modules = [
            (type(module).__name__, (slices := Slices.of(module)) and slices.dims)
            for module in self._owner.modules()
        ]
        versions = sys.version, torch.__version__, _own_source()
        parts = key, options, modules, ranks, device, machine, versions
        name = f"{options.role}-{label}" + (f"-rank{group.rank}of{group.size}" if group else "")
        digest = hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
        name = re.sub(r"[^a-zA-Z0-9_-]", "_", name)[:100]
        return cache_folder() / f"graph-{name}-{digest}.pickle"

    def _call(self, args: Any, kwargs: Any) -> Any:
        variables = {"function": self._function, "args": args, "kwargs": kwargs}  # of `Frames`
        for stored in self._loaded if self.is_traced else ():
            if (inputs := stored.inputs_for(variables)) is not None:
                try:
                    return self._run(stored, inputs)
                except PeerFailed as failure:
                    self._compiler.fail(failure)
                    self._compiled = None
                    break
        if self._path is None:
            return super()._call(args, kwargs)

        with exporting() as export, self.reporter.watching() as calls:
            results = super()._call(args, kwargs)
        if export.guards and len(calls) == 1:
            try:
                stored = self._storable(calls[0], export, variables, results)
                graphs = [stored, *self._traced, *self._loaded][:_MAX_GRAPHS]
                write_entry(self._path, pickling.dumps(graphs))
                self._traced.insert(0, stored)
            except Exception as error:  # the call has succeeded, and nothing here may undo that
                cause = str(error) if isinstance(error, CannotStore | OSError) else summarise(error)
                reason = f"{cause}, so each process traces it"
                calls[0].report.decline(Declined("storing the graph", reason))
        return results

    def _run(self, stored: StoredGraph, inputs: list[Any]) -> tuple[Any, ...]:
        if stored not in self._bound:
            self._bound[stored] = self._compiler.bind(stored.artifact)
        made = self._bound[stored](*inputs)
        return tuple(None if place is None else made[place] for place in stored.results)

    def _storable(
        self, call: GraphCall, export: Export, variables: Mapping[str, Any], results: Any
    ) -> StoredGraph:
        lowering = lowering_for(self._options.lowering, call.artifact.device)
        if call.report.lowering != lowering.name:
            raise CannotStore(f"it lacks the {lowering.title}")
        guards = export.portable()
        facts, inputs = guards.observe(variables)
        places = call.inner.places_of(results)
        is_direct = len(inputs) == len(call.inputs) and all(
            ours is theirs or (type(ours) is int and ours == theirs)
            for ours, theirs in zip(inputs, call.inputs, strict=True)
        )
        if places is None or not is_direct:
            raise CannotStore("its inputs or results are tensor subclasses or views of others")
        return StoredGraph(call.artifact, guards, facts, _digests(export.files), places)


def _load(path: Path) -> list[StoredGraph]:
    with suppress(Exception):  # such as kernels that cannot be built here, which tracing reports
        graphs: list[StoredGraph] = pickle.loads(read_entry(path) or b"")
        return [each for each in graphs if each.sources == _digests(each.sources)]
    return []


def _digests(files: Iterable[str]) -> dict[str, str]:
    paths = (Path(file) for file in files if not file.startswith("<"))  # generated code has none
    return {str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


@cache
def _own_source() -> str:
    """It stands for specfx's version, since a checkout changes without a new one."""
    root = Path(__file__).parents[1]
    packages = (child.resolve() for child in root.iterdir() if child.is_dir())  # two are links
    files = [*root.glob("*.py"), *(file for each in packages for file in each.rglob("*.py"))]
    return hashlib.sha256(repr(_digests(sorted(map(str, files)))).encode()).hexdigest()
