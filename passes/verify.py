"""Refuse a graph that is wrong. Layouts are worked out afresh, with no help from any pass."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import zip_longest

import torch
from torch.fx import Graph

from specfx.errors import VerificationError
from specfx.ir.graph import tensors_among, value_of
from specfx.ir.report import Declined, PassRecord
from specfx.ir.shapes import same_type
from specfx.passes.layouts import Typing, infer_unfused
from specfx.passes.layouts.faults import Fault, Problem
from specfx.passes.outline import Step

_MOST_SHOWN = 5


def refuse(faults: Iterable[Fault | str], preface: str = "") -> None:
    if lines := list(dict.fromkeys(map(str, faults))):
        more = [f"and {len(lines) - _MOST_SHOWN} more"] if len(lines) > _MOST_SHOWN else []
        raise VerificationError(preface + "\n".join(lines[:_MOST_SHOWN] + more))


def verify_model(typing: Typing) -> PassRecord:
    """Judge the graph as the model wrote it. Its own sums keep their meaning."""
    record = PassRecord("verify")
    sums = [fault for fault in typing.faults if fault.problem is Problem.SUMS_REPLICATED]
    refuse(fault for fault in typing.faults if fault.certain and fault not in sums)
    for fault in sums:
        reason = f"kept as written, but {fault}"
        record.decline_loudly(Declined("a doubtful sum", reason, fault.source))
    record.declined += (
        Declined("verifying", f"taken on trust: {fault.explanation}", fault.source)
        for fault in typing.faults
        if fault.problem in (Problem.NO_RULE, Problem.UNDECLARED)
    )
    return record


def verify_variant(variant: Graph, plain: Graph, model: Typing) -> None:
    """A pass gets no benefit of the doubt: any fault that the model did not have is refused."""
    variant, typing = infer_unfused(variant, model)
    results = (tensors_among(graph.output_node().args) for graph in (variant, plain))
    for new, old in zip(*results, strict=True):
        if typing.layouts[new].kind is not model.layouts[old].kind or not same_type(new, old):
            typing.fault(Problem.CHANGES_RESULT, new)

    inherited = Counter((fault.problem, fault.source) for fault in model.faults)
    added = Counter((fault.problem, fault.source) for fault in typing.faults) - inherited
    refuse(
        (fault for fault in typing.faults if (fault.problem, fault.source) in added),
        "specfx's rewrite is wrong, so it was not used; sequence_parallel=False avoids it\n",
    )


def guards_of(graph: Graph) -> list[str]:
    """All that tracing has assumed about sizes so far."""
    for value in value_of(list(graph.nodes)):
        mode = getattr(value, "fake_mode", None) if isinstance(value, torch.Tensor) else None
        if mode is not None and mode.shape_env is not None:
            return [str(guard.expr) for guard in mode.shape_env.guards]
    return []


def verify_no_new_guards(graph: Graph, before: list[str], is_parallel: bool) -> PassRecord:
    """In one process a guard only costs a recompile, so there it is reported and not refused."""
    record = PassRecord("guards")
    if added := guards_of(graph)[len(before) :]:
        reason = f"a specfx pass assumed {added[0]}, so the graph does not serve every token count"
        if is_parallel:
            raise VerificationError(reason)
        record.declined.append(Declined("other sizes", reason))
    return record


def first_difference(sequences: Sequence[Sequence[Step]]) -> str | None:
    """Where the ranks' collectives part ways, if they do."""
    for index, steps in enumerate(zip_longest(*sequences)):
        for rank, step in enumerate(steps):
            if step is not steps[0] and not (step and steps[0] and step.matches(steps[0])):
                return (
                    f"the ranks' collective sequences differ, so they would hang: number "
                    f"{index + 1} is {steps[0] or 'missing'} on rank 0 and {step or 'missing'} on "
                    f"rank {rank}; decide such branches once for the whole group"
                )
    return None
