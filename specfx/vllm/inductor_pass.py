"""Sequence parallelism alone, as a pass in vLLM's own pipeline.

No dispatcher runs there, so a graph is rewritten only if all its token counts reach the threshold.
"""

import hashlib
import json
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node

from specfx.backend.counts import count_collectives, describe_rows
from specfx.backend.dynamo.facts import CannotStore
from specfx.backend.pipeline import Unit, run_passes
from specfx.backend.stored import own_source
from specfx.cache import IMPORTED_AT
from specfx.ir.comm import collectives
from specfx.ir.graph import (
    copy_of,
    inputs_of,
    module_paths,
    name_of,
    source_line,
    static_int,
    value_of,
)
from specfx.ir.layouts import REPLICATED, Layout, undeclared
from specfx.ir.report import Declined, PassRecord
from specfx.ir.stages import Stages
from specfx.parallel.replication import is_declared
from specfx.passes.locality import declare_by_rows
from specfx.passes.recognise import apply_rules
from specfx.passes.sequence_parallel.declines import WHAT
from specfx.vllm import models, private, rules

_PIECEWISE = "a shard cannot cross the pieces into which vLLM cuts the graph; set {}"
_UNCUT = '"use_inductor_graph_partition": true, or "splitting_ops": []'
_NO_SUMS = (
    "the graph has no all-reduce of the group; if vLLM's fusion took them, set "
    '"pass_config": {"fuse_allreduce_rms": false}'
)


class SequenceParallelPass(private.pass_base()):  # type: ignore[misc]
    def __init__(self, config: Any, given: Any) -> None:
        super().__init__(config)
        self.specfx_options = given

    def uuid(self) -> str:
        """Part of the keys of vLLM's cache and of Inductor's, which a worker works out.

        A rewritten graph names its process group by a number that another start may not give it.
        """
        options = json.dumps(self.specfx_options, sort_keys=True, default=sorted)
        model = private.model_being_compiled()
        place = private.tensor_parallel_name(), model is not None and private.is_drafter(model)
        return hashlib.sha256(f"{options} {place} {_sources()}".encode()).hexdigest()

    def __call__(self, graph: Graph | GraphModule) -> None:
        """vllm-ascend passes the module."""
        rewrite(graph.graph if isinstance(graph, GraphModule) else graph, models.being_compiled())


def _sources() -> object:
    try:
        return own_source()
    except CannotStore:  # so that no other process finds this one's graphs
        return IMPORTED_AT


def rewrite(graph: Graph, model: models.ServedModel) -> None:
    record = PassRecord(WHAT)
    model.note_declines(record)
    reporter = model.compiler().reporter
    stages = reporter.new_stages()
    stages.keep("traced", graph, "as vLLM's own passes left it")
    compilation, report = model.module.compilation_config, reporter.blank("vllm")
    has_ranges = compilation.mode == private.modes().VLLM_COMPILE
    fewest = (tokens := private.tokens_compiled(model.config)).start
    threshold = model.options.sp_threshold if model.options.sequence_parallel else None
    if model.group is None or threshold is None:
        record.declined.append(Declined(WHAT, "it is off" if model.group else "there is one rank"))
    elif has_ranges and compilation.splitting_ops and not compilation.use_inductor_graph_partition:
        remedy = private.UNCUT_ON_ASCEND if private.is_ascend() else _UNCUT
        record.decline_loudly(Declined(WHAT, _PIECEWISE.format(remedy)))
    elif fewest < threshold and has_ranges:
        record.declined.append(Declined(WHAT, f"this graph is for fewer than {threshold} tokens"))
    elif fewest < threshold:
        reason = "in mode 2 one graph serves every token count; set sequence_parallel=True"
        record.decline_loudly(Declined(WHAT, reason))
    elif (unit := _parallelised(graph, model, record, stages)) and unit.sharded:
        _take_over(graph, unit.sharded.graph)
        report = replace(report, sp_min_tokens=fewest, sp_rows=describe_rows(unit))
    report = replace(report, collectives=count_collectives(graph))
    model.ranges.add(tokens, report, record, stages)


def _parallelised(
    original: Graph, model: models.ServedModel, record: PassRecord, stages: Stages
) -> Unit | None:
    graph = copy_of(original)
    inputs = [_layout_of(node, model) for node in inputs_of(graph)]
    options = replace(model.options, moe_comm="auto")  # vLLM moves tokens to experts itself
    unit = Unit(graph, options, stages, is_moe=bool(options.moe), group=model.group, inputs=inputs)
    apply_rules(graph, rules.SUMS)
    declare_by_rows(graph, rules.BY_ROWS)
    for node in graph.nodes:
        if name_of(node) in rules.CONDITIONAL_COLLECTIVES:
            reason = f"{name_of(node)} stays, since it decides at each call what to send"
            record.declined.append(Declined(WHAT, reason, source_line(node)))
    if not any(map(collectives.is_sum, graph.nodes)):
        record.decline_loudly(Declined(WHAT, _NO_SUMS))
        return None
    run_passes(unit, "layouts", "verify")
    for each in unit.records.values():
        record.declined += each.declined
        record.warnings += each.warnings
    return unit


def _layout_of(node: Node, model: models.ServedModel) -> Layout:
    """Inputs have lost their names here, so a weight goes by the layers that read it."""
    value = value_of(node)
    if isinstance(value, torch.Tensor) and None in map(static_int, value.shape):
        return REPLICATED  # one of the model's arguments
    paths = sorted({(module_paths(user) or [""])[-1] for user in node.users}) or [""]
    if all(is_declared([path], model.options.replicated) for path in paths):
        return REPLICATED
    layouts = {models.layout_in(_submodule(model.module, path)) for path in paths}
    return (len(layouts) == 1 and layouts.pop()) or undeclared(paths[0] or node.name)


def _submodule(model: nn.Module, path: str) -> nn.Module:
    try:
        return model.get_submodule(path)
    except AttributeError:
        return model


def _take_over(graph: Graph, variant: Graph) -> None:
    """A pass must edit the graph that it is given."""
    old, output = (
        [n for n in graph.nodes if n.op not in ("placeholder", "output")],
        graph.output_node(),
    )
    inputs = (inputs_of(each) for each in (variant, graph))
    with graph.inserting_before(output):
        output.args = (graph.graph_copy(variant, dict(zip(*inputs, strict=True))),)
    for node in reversed(old):
        graph.erase_node(node)
