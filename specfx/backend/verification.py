"""`specfx.verify`: the verifier, on code that a user wrote."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from specfx.backend import dynamo, repeats
from specfx.backend.compiled import dynamic_tokens, unwrapped
from specfx.backend.dynamo.frames import Frames
from specfx.backend.origins import in_aten_order, origins_of
from specfx.backend.pipeline import Unit, run_passes
from specfx.errors import ArgumentError, CompileError, SpecfxWarning, summarise
from specfx.ir.comm import collectives
from specfx.ir.comm.channel import channel_of
from specfx.ir.comm.groups import Group
from specfx.ir.graph import source_line, tensors_among
from specfx.ir.layouts import PARTIAL, REPLICATED, VARYING, Kind, Layout
from specfx.ir.origin import Origin
from specfx.options import Options, parse_options
from specfx.parallel.digests import digest_of
from specfx.parallel.meshes import group_name
from specfx.parallel.replication import input_layouts
from specfx.passes.layouts import Typing, infer_layouts, main_group
from specfx.passes.layouts.faults import Problem
from specfx.passes.outline import Label, Step, collective_sequence, rank_dependent, wiring_of
from specfx.passes.verify import first_difference, refuse


@dataclass(frozen=True)
class _Account:
    """What a rank tells the others about its graph."""

    steps: list[Step]
    wiring: dict[Label, list[Label]]
    digests: dict[str, str]


def verify(
    function: dynamo.Function, /, *inputs: Any, replicated: Sequence[str] = (), group: Any = None
) -> None:
    """Raise `VerificationError` if `function(*inputs)` would be wrong, or hang, on several ranks.

    Every rank of the group calls this, and all raise alike. The function is traced, never run.
    `replicated` has globs for the arguments, parameters and buffers that are equal on every rank.
    """
    declared, function = parse_options({"replicated": replicated}).replicated, unwrapped(function)
    if not callable(function):
        raise ArgumentError(f"verify takes a module or a function, not {type(function).__name__}")
    ranks = Group(group_name(group))
    try:
        graph, origins = _trace(function, inputs)
    except dynamo.TracingError as error:
        _all_gather_object(summarise(dynamo.root_cause(error)), ranks)
        raise
    ranks = ranks if group is not None else main_group(graph) or ranks

    plain = (o for o in origins if type(o.value) in (Tensor, torch.nn.Parameter))
    digests = {o.names[0]: digest_of(o.value) for o in plain if not o.value.is_meta}
    mine = _Account(
        collective_sequence(graph, ranks, same_call=True), dict(wiring_of(graph).values()), digests
    )
    accounts: list[_Account] = _all_gather_object(mine, ranks)
    refuse(filter(None, [first_difference([account.steps for account in accounts])]))

    differing = {
        name
        for name, digest in digests.items()
        if any(account.digests.get(name, digest) != digest for account in accounts)
    }
    layouts, findings = _input_layouts(origins, ranks, declared, differing)
    own = rank_dependent(graph, [account.wiring for account in accounts])
    typing = infer_layouts(graph, layouts, ranks, declared, rank_dependent=own)
    for result in tensors_among(graph.output_node().args):
        if typing.layouts[result] == PARTIAL:
            typing.fault(Problem.RETURNS_PARTIAL, result)
    findings += map(str, typing.faults)
    refuse(finding for each in _all_gather_object(findings, ranks) for finding in each)
    _warn_of_undeclared_sums(graph, typing)


class _Traced(Exception):
    """Carries the graph out of Dynamo, so that nothing runs."""


def _trace(function: dynamo.Function, inputs: Sequence[Any]) -> tuple[Graph, list[Origin]]:
    def backend(captured: GraphModule, examples: Sequence[Any]) -> dynamo.Function:
        origins = origins_of(captured, examples)

        def stop(module: GraphModule) -> dynamo.Function:
            run_passes(Unit(module.graph, Options()), last="in_place")
            raise _Traced(module, in_aten_order(module.graph, origins))

        return repeats.through_aten(captured, examples, stop)

    if dynamo.is_switched_off():
        raise CompileError("verify needs Dynamo, which is switched off")
    try:
        with torch.no_grad(), dynamic_tokens(inputs):
            Frames(function, backend, whole=True)(*inputs)
    except dynamo.TracingError as error:
        if not isinstance(traced := dynamo.root_cause(error), _Traced):
            raise
        return traced.args[0].graph, traced.args[1]
    nothing = Graph()  # it computes nothing, so Dynamo made no graph
    nothing.output(())
    return nothing, []


def _all_gather_object(value: Any, group: Group) -> list[Any]:
    """A string stands for a rank's failure to trace."""
    values = [value] * group.size
    if not group.is_fake:
        with (channel := channel_of(group)).call():
            values = channel.all_gather_object(value, "specfx.verify")
    for rank, each in enumerate(values):
        if isinstance(each, str):
            raise CompileError(f"verify needs one whole graph, and rank {rank} got none ({each})")
    return values


def _input_layouts(
    origins: list[Origin], group: Group, declared: Sequence[str], differing: set[str]
) -> tuple[list[Layout], list[str]]:
    layouts, refuted = input_layouts(origins, group, declared), []
    for index, origin in enumerate(origins):
        if origin.names[0] in differing:
            if layouts[index] == REPLICATED:
                refuted.append(f"{origin.names[0]} should be replicated, but differs between ranks")
            if layouts[index].kind in (Kind.REPLICATED, Kind.UNKNOWN):
                layouts[index] = VARYING
    return layouts, refuted


def _warn_of_undeclared_sums(graph: Graph, typing: Typing) -> None:
    for node in graph.nodes:
        if collectives.kind_of(node) in ("all_reduce", "reduce_scatter") and (
            names := typing.of(node.args[0]).unknowns
        ):
            warnings.warn(
                f"{source_line(node)}: this sums a value that is equal on every rank in this "
                f"call; if it always is, replicated={sorted(names)} shows the fault",
                SpecfxWarning,
                stacklevel=3,
            )
