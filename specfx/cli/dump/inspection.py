"""Compile a target and its drafter with no weights, no device and no other process."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from specfx.backend.compiled import CompiledCall, dynamic_tokens
from specfx.backend.dump.describe import graph_of
from specfx.backend.dump.records import GraphDump
from specfx.backend.reporter import Reporter
from specfx.cli.dump.factories import ExampleCall, made_by, names_a_factory
from specfx.cli.dump.layers import keep_layers
from specfx.decode.drafters.block import BlockRunner
from specfx.decode.drafters.chain import Link
from specfx.decode.drafters.head_files import Blueprint, outline_head
from specfx.decode.loading.checkpoints import Checkpoint, Loading, parse_dtype
from specfx.decode.placement import Placement, place
from specfx.decode.steps.compiled_model import CompiledModel
from specfx.decode.steps.runner import ModelRunner
from specfx.decode.steps.taps import Tap
from specfx.errors import ArgumentError, CompileError, SpecfxError, summarise
from specfx.ir.comm.groups import Group
from specfx.options import Options, split_options, warn_of_unused_drafter
from specfx.parallel.meshes import group_name
from specfx.parallel.replication import sharding_group
from specfx.parallel.sharding import shard_over


@dataclass(frozen=True)
class DumpRequest:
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


@dataclass
class Inspection:
    """After a failed compile, `graphs` has the stages that came before `failure`."""

    request: DumpRequest
    progress: Callable[[str], object]
    graphs: list[GraphDump] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failure: CompileError | None = None

    def run(self) -> "Inspection":
        with _imagined_ranks(self.request.tp) as group, torch.no_grad():
            try:
                self._trace_both(group)
            except CompileError as error:
                self.failure = error
        return self

    def _trace_both(self, group: Group | None) -> None:
        request = self.request
        target_options, draft_options = split_options(request.options, {}, False)
        if target_options.eager:
            raise ArgumentError("an eager model has no graph to dump")
        target = self._open(request.target, "target")
        draft = self._open_drafter(target)
        placement = Placement(group, group)
        if draft is None:
            warn_of_unused_drafter(draft_options, None, request.draft_tp)
        for source in (target, draft):
            if isinstance(source, Checkpoint):
                _require_support(source)
        if isinstance(target, Checkpoint):
            placement = place(target, draft, group, request.draft_tp)

        taps = draft.taps if isinstance(draft, Blueprint) else ()
        dtype = self._trace_model(target, target_options, placement, taps)
        if isinstance(draft, Blueprint):
            self._trace_head(draft, dtype, draft_options, placement)
        elif draft:
            self._trace_model(draft, draft_options, placement)

    def _open(self, source: str, role: str) -> Checkpoint | ExampleCall:
        made = made_by(source) if names_a_factory(source) else source
        if isinstance(made, ExampleCall):
            asked = {"--layers": self.request.layers != "auto", "--dtype": self.request.dtype}
            self.notes += (
                f"{flag} has no effect on {source}, which is traced as its factory made it."
                for flag, is_given in asked.items()
                if is_given
            )
            return made
        dtype, trust = parse_dtype(self.request.dtype), self.request.trust_remote_code
        checkpoint = Checkpoint(made, role, Loading(torch.device("meta"), dtype, trust))
        if getattr(checkpoint.config, "quantization_config", None):
            self.notes.append(f"The {role} is quantised, and is traced as if it were not.")
        return checkpoint

    def _open_drafter(self, target: Any) -> Checkpoint | ExampleCall | Blueprint | None:
        source, taps, flags = self.request.draft, self.request.draft_taps, self.request.draft_flags
        is_named = source not in (None, "ngram") and not names_a_factory(str(source))
        may_be_head = is_named and isinstance(target, Checkpoint)
        if may_be_head and (plan := outline_head(str(source), target, taps, flags)):
            self.notes += (f"The drafter: {guess}." for guess in plan.guesses.values())
            return plan
        if taps or flags:
            raise ArgumentError("--draft-taps and --draft-flag are for EAGLE, MTP and DFlash heads")
        if source == "ngram":
            self.notes.append("The n-gram drafter has no graph.")
        return None if source in (None, "ngram") else self._open(str(source), "draft")

    def _trace_model(
        self,
        source: Checkpoint | ExampleCall,
        options: Options,
        placement: Placement,
        taps: tuple[Tap, ...] = (),
    ) -> Any:
        """Returns its dtype."""
        who = "target" if options.role == "target" else "drafter"
        self.progress(f"Tracing the {who}")
        if isinstance(source, ExampleCall):
            self._trace_call(source, options)
            return None
        model = source.load()
        if note := keep_layers(model, self.request.layers):
            self.notes.append(f"The {who}: {note}.")
        last = model.config.get_text_config().num_hidden_layers
        if (within := tuple(t if t == "final" else min(int(t), last) for t in taps)) != taps:
            self.notes.append(f"So the taps {list(taps)} are traced as {list(within)}.")
        _shard(model, placement, options.role)
        self._warm_up(ModelRunner(model, options, within))
        return model.dtype

    def _trace_call(self, example: ExampleCall, options: Options) -> None:
        call = CompiledCall(example.function, options, owner=example.function)
        with self._collecting(call.reporter), dynamic_tokens((example.args, example.kwargs)):
            try:
                call(*example.args, **example.kwargs)
            except (SpecfxError, Warning):
                raise
            except Exception as error:  # the user's own code
                hint = '; to read values, make the tensors with device="cpu"' * (
                    "meta" in str(error)
                )
                raise CompileError(f"the call failed ({summarise(error)}){hint}") from error

    def _trace_head(
        self, plan: Blueprint, dtype: torch.dtype, options: Options, placement: Placement
    ) -> None:
        self.progress("Tracing the drafter")
        with torch.device("meta"):
            head: Any = plan.build(dtype).eval()
            if plan.draft_vocabulary != plan.config.vocab_size:
                head.target_ids = torch.arange(plan.draft_vocabulary)
        _shard(head, placement, "draft")
        if placement.target and not sharding_group(head):
            self.notes.append(
                "The head is whole, and is traced as if it borrowed no sharded weight."
            )
        if plan.kind == "dflash":
            return self._warm_up(BlockRunner(head, options))
        link = Link.of(head, options)
        for runner in dict.fromkeys((link.reader, link.follower)):
            self._warm_up(runner)
        return None

    def _warm_up(self, runner: CompiledModel) -> None:
        with self._collecting(runner.reporter):
            runner.warm_up()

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


def _shard(model: Any, placement: Placement, role: str) -> None:
    def shard(group: Group | None) -> None:
        if group:
            shard_over(model, group, warns=role == "target")

    if role == "target":
        shard(placement.target)
    else:
        placement.load_drafter(shard)


@contextmanager
def _imagined_ranks(size: int) -> Iterator[Group | None]:
    """This process is rank 0. A factory may use the default group, even of one rank."""
    dist.init_process_group("fake", rank=0, world_size=size)
    try:
        yield Group(group_name(None)) if size > 1 else None
    finally:
        dist.destroy_process_group()
