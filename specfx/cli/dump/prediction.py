"""Will it fit, and will it pay? From the traced layers to the whole model, by the cost model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

from torch.fx import Graph, Node

from specfx.backend.dump.records import SPEED_UNITS, Held, PredictedStep, Prediction
from specfx.decode.drafters.networks import BlockHead
from specfx.decode.limits import MAX_DRAFT_TOKENS
from specfx.decode.steps.cache import bytes_for
from specfx.decode.steps.compiled_model import CompiledModel
from specfx.decode.steps.runner import MAX_STEP_TOKENS
from specfx.decode.steps.taps import stack_of
from specfx.ir import ops
from specfx.ir.graph import base_of, inputs_of, is_plain_view, layers_of, state_of, value_of
from specfx.ir.layouts import expression_of
from specfx.ir.machines import Machine
from specfx.ir.stages import Compilation
from specfx.lowering import lowering_for
from specfx.passes.cost import Call, Work, apart, work_of
from specfx.passes.sequence_parallel.sizes import symbol_sources, tokens_of_first_layer

_DRAFT_LENGTHS = 1, 2, 4, 8


@dataclass(frozen=True)
class Question:
    """What the flags ask. `speeds` replace the nominal ones of a `Machine`, by their names."""

    tokens: Sequence[int]
    sequences: int
    context: int
    speeds: Mapping[str, float]


@dataclass(frozen=True)
class Traced:
    """A model that was cut down and compiled. `repeats` are those of `keep_layers`."""

    runner: CompiledModel
    compilation: Compilation
    repeats: tuple[int, ...] = ()

    @cached_property
    def plain(self) -> Graph:
        (graph,) = (s.graph for s in self.compilation.stages.kept if s.name == "in_place")
        assert graph is not None
        return graph

    @cached_property
    def sharded(self) -> list[Graph]:
        """One for each way to the experts, whether or not its threshold is ever reached."""
        for name in ("expert_parallel", "sequence_parallel"):
            stages = (stage for stage in self.compilation.stages.kept if stage.name == name)
            if graphs := [apart(stage.graph) for stage in stages if stage.graph is not None]:
                return graphs
        return []

    def runs_sharded(self, tokens: int) -> bool:
        least = self.compilation.report.sp_min_tokens
        return least is not None and tokens >= least

    def nodes(self, graph: Graph) -> Iterator[tuple[Node, int]]:
        """Each, and how often the whole model has it."""
        for node, layer in layers_of(graph).items():
            yield node, self.repeats[layer] if self.repeats and layer is not None else 1

    @property
    def step_tokens(self) -> int:
        return getattr(self.runner, "step_tokens", MAX_STEP_TOKENS)


def predict(target: Traced, drafter: Traced | None, question: Question) -> Prediction:
    compilation = target.compilation
    lowering = lowering_for(compilation.report.lowering, target.runner.device)
    machine = replace(lowering.machine, **question.speeds)  # type: ignore[arg-type]
    model = _Model(machine, question.sequences, question.context)
    plain = model.seconds_as_run(target, 1)
    break_even = {}
    for length in _DRAFT_LENGTHS:
        drafting = model.drafting(drafter, length) if drafter else 0
        break_even[length] = _acceptance_for(
            (drafting + model.seconds_as_run(target, length + 1)) / plain, length
        )
    return Prediction(
        {name: getattr(machine, name) for name in SPEED_UNITS},
        question.sequences,
        question.context,
        tuple(map(model.held, filter(None, (target, drafter)))),
        tuple(model.step(target, tokens) for tokens in question.tokens),
        break_even,
    )


@dataclass(frozen=True)
class _Model:
    machine: Machine
    sequences: int
    context: int

    def step(self, traced: Traced, tokens: int) -> PredictedStep:
        works = self._works(traced, traced.plain, tokens)
        totals: Any = (sum(times * work[at] for work, times in works) for at in range(4))
        moved, flops, sent, rounds = totals
        plain, *sharded = self._seconds(traced, tokens)
        return PredictedStep(tokens, moved, flops, rounds, sent, plain, min(sharded, default=None))

    def seconds_as_run(self, traced: Traced, tokens: int) -> float:
        plain, *sharded = self._seconds(traced, tokens)
        return min(sharded) if traced.runs_sharded(tokens * self.sequences) else plain

    def drafting(self, drafter: Traced, length: int) -> float:
        if isinstance(head := drafter.runner.model, BlockHead):
            return self.seconds_as_run(drafter, head.block_size)
        return length * self.seconds_as_run(drafter, 1)

    def held(self, traced: Traced) -> Held:
        model, capacities = traced.runner.model, [self.context] * self.sequences
        weights = sum(weight.nbytes for weight in model.parameters())
        for layer, times in (
            zip(stack_of(model)[1], traced.repeats, strict=True) if traced.repeats else ()
        ):
            weights += (times - 1) * sum(weight.nbytes for weight in layer.parameters())
        repeats = {
            tuple(state_of(n)): times for n, times in traced.nodes(traced.plain) if state_of(n)
        }
        states = traced.runner.layers
        if traced.repeats:  # whose layers share no state, so that each op has the next
            states = [
                s for s, times in zip(states, repeats.values(), strict=True) for _ in range(times)
            ]
        longest = min(traced.step_tokens, self.sequences * self.context)
        call = self._call(traced.plain, longest, self.sequences, 0)
        graphs = traced.sharded if traced.runs_sharded(longest) else [traced.plain]
        activations = max(_peak(graph, call) for graph in graphs)
        cache = bytes_for(states, capacities, max(_DRAFT_LENGTHS))
        return Held(traced.compilation.report.role, weights, cache, activations)

    def _seconds(self, traced: Traced, tokens: int) -> list[float]:
        """Of the plain graph, and then of each sequence-parallel one."""
        return [
            sum(
                times * work.seconds(self.machine) for work, times in self._works(traced, g, tokens)
            )
            + (g is not traced.plain) * self.machine.offer
            for g in (traced.plain, *traced.sharded)
        ]

    def _works(self, traced: Traced, graph: Graph, tokens: int) -> list[tuple[Work, int]]:
        """A few tokens are drafts, which need logits and follow the context. More are a prompt."""
        count, is_prompt = tokens * self.sequences, tokens > MAX_DRAFT_TOKENS + 1
        kept, context = (self.sequences, 0) if is_prompt else (count, self.context)
        call = self._call(graph, count, kept, context)
        return [(work_of(node, call), times) for node, times in traced.nodes(graph)]

    def _call(self, graph: Graph, tokens: int, kept: int, context: int) -> Call:
        """A step's inputs begin with its tokens and their places. Any other size counts logits."""
        others = (each for each in symbol_sources(inputs_of(graph)) if each.is_Symbol)
        symbols = dict.fromkeys(others, kept)
        attending = (n for n in graph.nodes if state_of(n) and n.target in ops.DEFINITIONS)
        counts = [expression_of(value_of(node.args[0]).shape[0]) for node in attending]
        symbols |= dict.fromkeys({*counts, tokens_of_first_layer(graph)} & symbols.keys(), tokens)
        return Call(self.machine, symbols, self.sequences, context)


def _peak(graph: Graph, call: Call) -> int:
    """The most bytes of intermediate values that are needed at once."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    last_use = {base_of(source): places[node] for node in places for source in node.all_input_nodes}
    changes = [0] * (len(places) + 1)
    for node, end in last_use.items():
        is_made = node.op == "call_function" and node.target not in ops.WIDENINGS
        if is_made and not is_plain_view(node) and not isinstance(value_of(node), list | tuple):
            changes[places[node]] += call.result_bytes(node)
            changes[end + 1] -= call.result_bytes(node)
    return max(accumulate(changes))


def _acceptance_for(cost: float, length: int) -> float | None:
    """The rate at which a round of `length` drafts gains as many tokens as it costs plain steps."""
    rates = (step / 1000 for step in range(1001))
    return next((r for r in rates if sum(r**n for n in range(length + 1)) >= cost), None)
