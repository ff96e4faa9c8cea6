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
from specfx.backend.dynamo.facts import CannotStore, modes, torchs_aliases
from specfx.backend.reporter import GraphCall
from specfx.cache import DIGEST_LENGTH, IMPORTED_AT, cache_folder, read_entry, write_entry
from specfx.errors import SpecfxError, summarise
from specfx.ir.comm.groups import Group
from specfx.ir.comm.transport import why_unshared
from specfx.ir.report import Declined
from specfx.lowering import lowering_for
from specfx.options import Options
from specfx.parallel.agreement import PeerFailed
from specfx.parallel.replication import Slices

NEEDS_WRAPPER = "its inputs or results are tensor subclasses or views of others"
_MAX_GRAPHS = 8  # in an entry, for other sizes or for other programs that use the model


@dataclass(frozen=True, eq=False)
class StoredGraph:
    artifact: Artifact
    guards: Guards
    modes: Any  # these two are what the guards found in the call that was traced
    facts: list[Any]
    sources: Mapping[str, str]  # the digest of each file whose code was traced
    results: Sequence[int | None]  # the place of each of the call's results among the graph's


class StoredCall(CompiledCall):
    """A call that is one graph, and gives a tuple of tensors. Its graphs outlive the process."""

    def __init__(self, function: dynamo.Function, options: Options, owner: Any) -> None:
        super().__init__(function, options, owner, whole=True)
        self._function, self._options = function, options
        self._path: Path | None = None
        self._obstacle: Exception | None = None  # to having a path
        self._on_any_rank: Callable[[bool], bool] | None = None
        self._loaded: list[StoredGraph] = []
        self._traced: list[StoredGraph] = []  # Dynamo itself runs these
        self._bound: dict[StoredGraph, Dispatcher] = {}
        self._facts_hold: dict[StoredGraph, bool] = {}

    def use_cache(self, label: str, key: object, on_any_rank: Callable[[bool], bool]) -> None:
        """Load the stored graphs, and store those that are traced from now on.

        `key` is the caller's part of the key, and `label` is for people. No rank uses its graphs
        unless all have one for the next call, since it would wait while the others trace.
        """
        self._on_any_rank = on_any_rank
        # A stored graph has no stages to show, and without replays each step is to go to Dynamo.
        is_wanted = self._options.replay and not self.reporter.new_stages().is_wanted
        if is_wanted and not torch.compiler.config.force_disable_caches:
            try:
                self._path = self._path_for(label, key)
                self._loaded = _load(self._path)
            except (CannotStore, OSError, SpecfxError) as error:
                self._obstacle = error

    def check_again(self) -> None:
        """The model may have changed. Between calls of this, only sizes and modes are checked."""
        self._facts_hold.clear()

    def _path_for(self, label: str, key: object) -> Path:
        options, group = self._options, self._agreement.group
        modules = [
            (type(module).__name__, (slices := Slices.of(module)) and slices.dims)
            for module in self._owner.modules()
        ]
        parts = key, modules, torchs_aliases(), circumstances(options, self._owner.device, group)
        name = f"{options.role}-{label}" + (f"-rank{group.rank}of{group.size}" if group else "")
        digest = hashlib.sha256(repr(parts).encode()).hexdigest()[:DIGEST_LENGTH]
        name = re.sub(r"[^a-zA-Z0-9_-]", "_", name)[:100]
        return cache_folder() / f"graph-{name}-{digest}.pickle"

    def _call(self, args: Any, kwargs: Any) -> Any:
        variables = {"function": self._function, "args": args, "kwargs": kwargs}  # of `Frames`
        found = self._find(variables) if self.is_traced else None
        on_any_rank, self._on_any_rank = self._on_any_rank, None
        if on_any_rank and on_any_rank(found is None) and found:
            found, self._loaded = None, []
        if found:
            try:
                return self._run(*found)
            except PeerFailed as failure:
                self._compiler.fail(failure)
                self._compiled = None
        if not (self._path or self._obstacle):
            return super()._call(args, kwargs)

        with exporting() as export, self.reporter.watching() as calls:
            results = super()._call(args, kwargs)
        if export.guards and len(calls) == 1:
            try:
                self._store(calls[0], export, variables, results)
            except Exception as error:  # the call has succeeded, and nothing here may undo that
                calls[0].report.decline(not_stored(error))
        return results

    def _find(self, variables: Mapping[str, Any]) -> tuple[StoredGraph, list[Any]] | None:
        """A graph whose guards hold, and its inputs."""
        for stored in self._loaded:
            with suppress(Exception):  # another model may lack any of the paths
                if stored not in self._facts_hold:
                    self._facts_hold[stored] = False
                    self._facts_hold[stored] = stored.guards.facts(variables) == stored.facts
                is_valid = self._facts_hold[stored] and modes() == stored.modes
                if is_valid and (inputs := stored.guards.inputs_for(variables)):
                    return stored, inputs
        return None

    def _run(self, stored: StoredGraph, inputs: list[Any]) -> tuple[Any, ...]:
        if stored not in self._bound:
            self._bound[stored] = self._compiler.bind(stored.artifact)
        made = self._bound[stored](*inputs)
        return tuple(None if place is None else made[place] for place in stored.results)

    def _store(
        self, call: GraphCall, export: Export, variables: Mapping[str, Any], results: Any
    ) -> None:
        if self._path is None:
            raise CannotStore(self._obstacle)
        require_kernels(call.artifact, self._options)
        if any(each.what == "recompiling" for each in call.report.declined):
            raise CannotStore("its report speaks of this process's other graphs")
        guards, places = export.portable(), call.inner.places_of(results)
        state, facts, inputs = modes(), guards.facts(variables), guards.inputs_for(variables) or []
        is_direct = len(inputs) == len(call.inputs) and all(
            ours is theirs or (type(ours) is int and ours == theirs)
            for ours, theirs in zip(inputs, call.inputs, strict=True)
        )
        if places is None or not is_direct:
            raise CannotStore(NEEDS_WRAPPER)
        stored = StoredGraph(call.artifact, guards, state, facts, _digests(export.files), places)
        write_entry(
            self._path, pickling.dumps([stored, *self._traced, *self._loaded][:_MAX_GRAPHS])
        )
        self._traced.insert(0, stored)


def circumstances(options: Options, device: torch.device, group: Group | None) -> object:
    """What an artifact depends on besides its model. A key has the `repr` of this."""
    machine = lowering_for(options.lowering, device, options.npu_chip).environment(device)
    ranks = group and (group.name, group.rank, group.size, group.backend, why_unshared(group))
    return options, ranks, device, machine, sys.version, torch.__version__, own_source()


def require_kernels(artifact: Artifact, options: Options) -> None:
    """A later process may be able to build those that this one could not."""
    lowering = lowering_for(options.lowering, artifact.device)
    if artifact.report.lowering != lowering.name:
        raise CannotStore(f"it lacks the {lowering.title}")


def not_stored(error: Exception) -> Declined:
    cause = str(error) if isinstance(error, CannotStore | OSError) else summarise(error)
    return Declined("storing the graph", f"{cause}, so each process traces it")


def _load(path: Path) -> list[StoredGraph]:
    with suppress(Exception):  # such as kernels that cannot be built here, which tracing reports
        graphs: list[StoredGraph] = pickle.loads(read_entry(path) or b"")
        return [each for each in graphs if each.sources == _digests(each.sources)]
    return []


def _digests(files: Iterable[str]) -> dict[str, str]:
    paths = (Path(file) for file in files if not file.startswith("<"))  # generated code has none
    return {str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


@cache
def own_source() -> str:
    """It stands for specfx's version, since a checkout changes without a new one."""
    root = Path(__file__).parents[1]
    packages = (child.resolve() for child in root.iterdir() if child.is_dir())  # two are links
    files = [*root.glob("*.py"), *(file for each in packages for file in each.rglob("*.py"))]
    files = sorted(file for file in files if file.stem.isidentifier())  # not an editor's own
    digests = _digests(map(str, files))
    if any(file.stat().st_ctime > IMPORTED_AT for file in files):
        raise CannotStore("specfx's source has changed since this process imported it")
    return hashlib.sha256(repr(digests).encode()).hexdigest()
