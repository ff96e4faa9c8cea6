"""Raise ATen subgraphs to specfx ops, by what they compute."""

from collections import Counter
from collections.abc import Callable, Iterable

from torch.fx import Graph, Node

from specfx.ir import ops
from specfx.ir.editing import replace
from specfx.ir.graph import source_line
from specfx.ir.patterns import Pattern
from specfx.ir.report import Declined, StageRecord
from specfx.passes.recognise import copies, experts, filters, linear, mlp, norm, rope, routing

# A rule returns a node that equals the given one, or None and leaves the graph as it was.
Rule = Callable[[Node], Node | None]

# The later rules build on the earlier ones' ops.
RULES: dict[str, Rule] = {
    "linear": linear.linear,
    "needless copy": copies.needless_copy,
    "copy after a collective": copies.copy_after_collective,
    "rms_norm": norm.rms_norm,
    "rope": rope.rope,
    "add_rms_norm": norm.add_rms_norm,
    "gated_mlp": mlp.gated_mlp,
    "moe_experts": experts.moe_experts,
    "moe_route": routing.moe_route,
    "filter_logits": filters.filter_logits,
    "a sampler's twin": filters.plain_sampler,
}

# The telltale part of an op. One that outlives the rules is a near miss, and is reported.
NEAR_MISSES: dict[str, tuple[Pattern, str]] = {
    "rms_norm": (norm.TELLTALE, norm.REQUIREMENTS),
    "rope": (rope.TELLTALE, rope.REQUIREMENTS),
    "gated_mlp": (mlp.TELLTALE, mlp.REQUIREMENTS),
    "moe_experts": (experts.TELLTALE, experts.REQUIREMENTS),
    "moe_route": (routing.TELLTALE, routing.REQUIREMENTS),
    "filter_logits": (filters.TELLTALE, filters.REQUIREMENTS),
}


def apply_rules(graph: Graph, rules: Iterable[Rule]) -> None:
    for rule in rules:
        # From the outputs backwards, so that the longest spelling of an op is met first.
        for node in reversed(graph.nodes):
            if node.op == "call_function" and (replacement := rule(node)) is not None:
                replace(node, replacement)


def recognise(graph: Graph, host_rules: Iterable[Rule] = ()) -> StageRecord:
    """Rewrite a functional ATen graph. Values and the strides of every result stay as they were."""
    apply_rules(graph, [*host_rules, *RULES.values()])
    found = Counter(ops.NAMES[node.target] for node in graph.nodes if node.target in ops.NAMES)
    declined = [
        Declined(name, f"a near miss: {requirements}", source_line(node))
        for node in graph.nodes
        for name, (telltale, requirements) in NEAR_MISSES.items()
        if next(telltale.matches(node), None) is not None
    ]
    return StageRecord("recognise", found, declined)
