"""Raise ATen subgraphs to specfx ops, by what they compute."""

from collections.abc import Iterable, Set

from torch.fx import Graph

from specfx.ir.editing import replace
from specfx.ir.graph import count_ops, inputs_of, source_line
from specfx.ir.patterns import Pattern, Rule
from specfx.ir.report import Declined, PassRecord
from specfx.ir.sampling import TopK
from specfx.passes.recognise import (
    attention,
    copies,
    embedding,
    experts,
    filters,
    linear,
    mlp,
    norm,
    quantised,
    rope,
    routing,
    scalings,
)

__all__ = ["RULES", "Rule", "apply_rules", "recognise"]

# The later rules build on the earlier ones' ops.
RULES: dict[str, Rule] = {
    "linear": linear.linear,
    "needless copy": copies.needless_copy,
    "copy after a collective": copies.copy_after_collective,
    "transposed twice": copies.transposed_twice,
    "embedding": embedding.embedding,
    "layer_norm": norm.layer_norm,
    "rms_norm": norm.rms_norm,
    "a GPU's rms_norm": norm.fused_rms_norm,
    "rope": rope.rope,
    "interleaved_rope": rope.interleaved_rope,
    "a norm after an add": norm.add_norm,
    "gated_mlp": mlp.gated_mlp,
    "moe_experts": experts.moe_experts,
    "moe_route": routing.moe_route,
    "activation": mlp.activation,
    "softplus": mlp.softplus,
    "soft_cap": scalings.soft_cap,
    "scale": scalings.scale,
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


def recognise(
    graph: Graph,
    top_k: TopK = "per row",
    weights: Set[int] = frozenset(),
    reads_masks: bool = True,
) -> PassRecord:
    """Rewrite a functional ATen graph. Values and the strides of every result stay as they were.

    `top_k` is what the target's sampler takes. Its reference is slower than the user's own code.
    `weights` are the places of the inputs that outlast a call. A target that `reads_masks` gains
    by an op for stock attention, where the others have their vendor's kernel.
    """
    of_integers = quantised.rule_for(
        node for at, node in enumerate(inputs_of(graph)) if at in weights
    )
    for_the_target = [filters.filter_rule(top_k), *[attention.masked_attention] * reads_masks]
    apply_rules(graph, [of_integers, *RULES.values(), *for_the_target])
    declined = [
        Declined(name, f"a near miss: {requirements}", source_line(node))
        for node in graph.nodes
        for name, (telltale, requirements) in NEAR_MISSES.items()
        if telltale.fits(node)
    ]
    return PassRecord("recognise", count_ops(graph), declined)
