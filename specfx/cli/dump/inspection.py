"""Compile a target and its drafter with no weights, no device and no other process."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from specfx.backend.compiled import CompiledCall, dynamic_tokens
from specfx.backend.dump.describe import graph_of
from specfx.backend.dump.records import GraphDump, Prediction
from specfx.backend.reporter import Reporter
from specfx.cli.dump.factories import ExampleCall, made_by, names_a_factory
from specfx.cli.dump.layers import keep_layers
from specfx.cli.dump.prediction import Question, Traced, predict
from specfx.decode.drafters.head_files.checkpoint import HeadOutline
from specfx.decode.drafters.opening import open_drafter
from specfx.decode.loading.arguments import parse_loading
from specfx.decode.loading.checkpoints import Checkpoint
from specfx.decode.loading.opening import open_checkpoint
from specfx.decode.loading.packing import pack_weightless
from specfx.decode.placement import Placement, place
from specfx.decode.steps.compiled_model import CompiledModel
from specfx.decode.steps.runner import ModelRunner
from specfx.decode.steps.taps import Tap
from specfx.errors import ArgumentError, CompileError, SpecfxError, summarise
from specfx.ir.comm.groups import Group
from specfx.options import Options, split_options, warn_of_unused_drafter
from specfx.parallel.meshes import Grid, group_name
from specfx.parallel.replication import sharding_group
from specfx.parallel.sharding.shard import shard_over


@dataclass
class Inspection:
    """Collects the graphs of a target and its drafter, as the flags of `specfx dump` ask."""

    progress: Callable[[str], object]
    target: str
    draft: str | None
    tp: int
    draft_tp: int | None
    layers: int | str
    dtype: str | None
    trust_remote_code: bool
    options: Mapping[str, Any]
    draft_taps: Any
    draft_flags: Any
    weights: str = "stored"
    graphs: list[GraphDump] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    asked: Mapping[str, Any] = field(default_factory=dict)  # the fields of a `Question`
    prediction: Prediction | None = None
    _traced: dict[str, Traced | None] = field(default_factory=dict)  # by role; None if in part

    def run(self) -> CompileError | None:
        """After the failure that it returns, the graphs have the stages before it."""
        with _imagined_ranks(self.tp) as group, torch.no_grad():
            try:
                self._trace_both(group)
            except CompileError as error:
                return error
        return None

    def _trace_both(self, group: Group | None) -> None:
        target_options, draft_options = split_options(self.options, {}, False)
        if target_options.eager:
            raise ArgumentError("an eager model has no graph to dump")
        target = self._open(self.target, "target")
        draft = self._open_drafter(target)
        placement = Placement(group, group)
        if draft is None:
            warn_of_unused_drafter(draft_options, None, self.draft_tp)
        for source in (target, draft):
            if isinstance(source, Checkpoint):
                _require_support(source)
        if isinstance(target, Checkpoint):
            is_on_cpu = target_options.lowering == "cpu"
            placement = place(target, draft, Grid(group), self.draft_tp, is_on_cpu)

        taps = draft.spec.taps if isinstance(draft, HeadOutline) else ()
        runner = self._trace_model(target, target_options, placement, taps)
        if isinstance(draft, HeadOutline):
            self._trace_head(draft, runner, draft_options, placement)
        elif draft:
            self._trace_model(draft, draft_options, placement)
        whole = [each for each in self._traced.values() if each]
        if "target" in self._traced and len(whole) == len(self._traced):
            self.prediction = predict(whole[0], self._traced.get("draft"), Question(**self.asked))
        elif "target" in self._traced:
            self.notes.append("There is no prediction, since not every kind of layer is traced.")

    def _open(self, source: str, role: str) -> Checkpoint | ExampleCall:
        made = made_by(source) if names_a_factory(source) else source
        if isinstance(made, ExampleCall):
            asked = {"--layers": self.layers != "auto", "--dtype": self.dtype}
            asked["--weights"] = self.weights != "stored"
            self.notes += (
                f"{flag} has no effect on {source}, which is traced as its factory made it."
                for flag, is_given in asked.items()
                if is_given
            )
            return made
        loading = parse_loading(None, self.dtype, self.trust_remote_code, self.weights)
        return open_checkpoint(made, role, replace(loading, device=torch.device("meta")))

    def _open_drafter(self, target: Checkpoint | ExampleCall) -> Any:
        is_factory = names_a_factory(self.draft or "")
        draft = open_drafter(
            self.draft,
            target if isinstance(target, Checkpoint) and not is_factory else None,
            self.draft_taps,
            self.draft_flags,
            partial(self._open, role="draft"),
        )
        if isinstance(draft, HeadOutline):
            self.notes += (f"The drafter: {guess}." for guess in draft.spec.guesses.values())
        elif draft == "ngram":
            self.notes.append("The n-gram drafter has no graph.")
            return None
        return draft

    def _trace_model(
        self,
        source: Checkpoint | ExampleCall,
        options: Options,
        placement: Placement,
        taps: tuple[Tap, ...] = (),
    ) -> Any:
        """Returns its runner."""
        who = "target" if options.role == "target" else "drafter"
        self.progress(f"Tracing the {who}")
        if isinstance(source, ExampleCall):
            self._trace_call(source, options)
            return None
        model = source.load()
        if (formats := source.weight_formats(model)) is None:
            self.notes.append(
                f"The {who} is quantised, and is traced as if it were not. Only a folder with "
                "weights that specfx reads shows their formats."
            )
        note, repeats = keep_layers(model, self.layers)
        if note:
            self.notes.append(f"The {who}: {note}.")
        last = model.config.get_text_config().num_hidden_layers
        if (within := tuple(t if t == "final" else min(int(t), last) for t in taps)) != taps:
            self.notes.append(f"So the taps {list(taps)} are traced as {list(within)}.")
        if options.role == "draft":
            placement.load_drafter(lambda g: shard_over(model, g, warns=False) if g else None)
        elif placement.target:
            shard_over(model, placement.target)
        pack_weightless(model, formats or {})
        self._warm_up(runner := ModelRunner(model, options, within), repeats)
        return runner

    def _trace_call(self, example: ExampleCall, options: Options) -> None:
        call = CompiledCall(example.function, options, owner=example.function)
        with self._collecting(call.reporter), dynamic_tokens((example.args, example.kwargs)):
            try:
                call(*example.args, **example.kwargs)
            except (SpecfxError, Warning):
                raise
            except Exception as error:  # the user's own code
                advice = '; to read values, make the tensors with device="cpu"'
                hint = advice if "meta" in str(error) else ""
                raise CompileError(f"the call failed ({summarise(error)}){hint}") from error

    def _trace_head(
        self, outline: HeadOutline, target: ModelRunner, options: Options, placement: Placement
    ) -> None:
        self.progress("Tracing the drafter")
        (head,) = placement.load_drafter(partial(outline.load, target.model.dtype))
        if placement.target and not sharding_group(head):
            self.notes.append(
                "The head is whole, and is traced as if it borrowed no sharded weight."
            )
        for runner in dict.fromkeys(outline.spec.family.drafter.runners_for(head, target, options)):
            self._warm_up(runner)

    def _warm_up(self, runner: CompiledModel, repeats: tuple[int, ...] | None = ()) -> None:
        with self._collecting(runner.reporter):
            runner.warm_up()
        for first in (runner.reporter.compilations or [])[:1]:
            if first.report.lowering not in ("eager", "none"):  # of a drafter that failed
                traced = None if repeats is None else Traced(runner, first, repeats)
                self._traced.setdefault(first.report.role, traced)

    @contextmanager
    def _collecting(self, reporter: Reporter) -> Iterator[None]:
        reporter.compilations = []
        try:
            yield
        finally:
            self.graphs += map(graph_of, reporter.compilations)


def _require_support(checkpoint: Checkpoint) -> None:
    """Of the whole model: cutting it down or sharding it could hide the cause, or give another."""
    model = checkpoint.load()
    try:
        ModelRunner(model, Options(eager=True))
    except ArgumentError as error:
        if "meta tensor" not in str(error):  # torch has no one type for these errors
            raise
        raise ArgumentError(
            f"{type(model).__name__} cannot be traced without weights, since its code reads the "
            "values of tensors. `specfx generate` loads them and says whether it is supported, "
            "and with SPECFX_DUMP_DIR it writes the dump"
        ) from error


@contextmanager
def _imagined_ranks(size: int) -> Iterator[Group | None]:
    """This process is rank 0. A factory may use the default group, even of one rank."""
    dist.init_process_group("fake", rank=0, world_size=size)
    try:
        yield Group(group_name(None)) if size > 1 else None
    finally:
        dist.destroy_process_group()
