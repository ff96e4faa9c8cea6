"""What a target provides: a table of kernels, and the traits that the pipeline asks about."""

from collections.abc import Callable, Container, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.fx import Graph, Node

from specfx.errors import Unavailable
from specfx.ir import ops
from specfx.ir.comm.groups import Group
from specfx.ir.comm.sharing import ON_SEVERAL_HOSTS
from specfx.ir.devices import GRAPH_NAMES
from specfx.ir.graph import count_ops, name_of, source_line, value_of
from specfx.ir.machines import H100, ONE_HOST, OVER_GLOO, SEVERAL_HOSTS, Machine
from specfx.ir.report import Declined, PassRecord
from specfx.ir.sampling import TopK
from specfx.lowering.packed import obstacle


@dataclass(frozen=True)
class Kernel:
    """`limit` takes the op's operands by name, and says why it cannot take them, or None."""

    emit: Callable[..., Any]
    limit: Callable[..., str | None] = lambda **_: None


@dataclass(frozen=True)
class Lowering:
    """This one is the reference lowering: calling an op runs its reference, so nothing changes."""

    npu_chip: str = "auto"
    group: Group | None = None  # of the graph's collectives
    why_unshared: str | None = None  # why its kernels cannot exchange through shared memory

    name: ClassVar[str] = "reference"
    title: ClassVar[str] = "kernels"  # in messages
    top_k: ClassVar[TopK] = "per row"
    reads_int8: ClassVar[bool] = False
    rounds_activations: ClassVar[bool] = False  # whether it multiplies packed weights in integers
    reads_masks: ClassVar[bool] = True  # whether stock attention is to become `masked_attention`
    rules_experts: ClassVar[bool] = False  # whether `expert_methods` has a rule
    # For each widening that has no kernel of its own, the ops whose kernels read its operands.
    readers: ClassVar[Mapping[Any, Container[Any]]] = {}
    # What its kernels want of a model's packed weights.
    holding: ClassVar[Literal["as loaded", "with float32 logits", "by rows"]] = "as loaded"

    def kernels(self, device: torch.device) -> Mapping[Any, Kernel]:
        """An op that is missing here is declined, and runs its reference."""
        return {}

    def start_loading(self, dtype: torch.dtype, packed: bool) -> None:
        """Get the kernels ready on another core, while a model is traced, which may be `packed`."""

    def environment(self, device: torch.device) -> object:
        """What of the machine a lowered graph depends on. A stored graph's key has its `repr`."""
        return None

    @property
    def machine(self) -> Machine:
        """From which the cost of a graph is predicted. All ranks of a group get the same."""
        if self.group and not (self.group.is_fake or self.group.has_gloo):
            return H100
        return {None: ONE_HOST, ON_SEVERAL_HOSTS: SEVERAL_HOSTS}.get(self.why_unshared, OVER_GLOO)

    def expert_methods(
        self, asked: str, layers: Sequence[Node], group: Group, record: PassRecord
    ) -> dict[str, int] | None:
        """From which token count each way to the experts runs, if the target has its own rule."""
        return None

    def takes_in(self, graph: Graph) -> Set[Node]:
        """The ATen ops that it will run along with its kernels, and so without a launch."""
        return frozenset()

    def lower(
        self, graph: Graph, moe_comm: str | None = None, int8_weights: Set[Node] | None = None
    ) -> PassRecord:
        """Edit the graph in place. `int8_weights` are the inputs that may be read as int8."""
        return PassRecord(self.name, count_ops(graph))

    def run(self, op: Any, *arguments: Any) -> Tensor:
        """Run an op on its kernel outside a graph, or raise `Unavailable`."""
        raise Unavailable(f"specfx has none for {arguments[0].device.type}")

    def refusal(self, op: Any, arguments: Sequence[Any], device: torch.device) -> str | None:
        """Why this target's kernel does not take these arguments, or None if it does."""
        if (kernel := self.kernels(device).get(op)) is None:
            return f"the {self.name} lowering has no kernel for it"
        operands = ops.DEFINITIONS[op].named(arguments)
        return ops.DEFINITIONS[op].refusal(operands, device.type) or kernel.limit(**operands)

    def _refusal_of(self, node: Node, device: torch.device) -> str | None:
        def alone(node: Node) -> str | None:
            return self.refusal(node.target, value_of(node.args), device)

        readers = self.readers.get(node.target)
        return alone(node) or (obstacle(node, readers, alone) if readers else None)

    def _accepted(self, graph: Graph, device: torch.device, record: PassRecord) -> list[Node]:
        """The nodes that get a kernel. `record` counts them, and has a reason for each other op."""
        accepted = []
        # On an accelerator a reference is many launches, and one that waits ends graph capture.
        decline = record.decline_loudly if device.type in GRAPH_NAMES else record.declined.append
        for node in (node for node in graph.nodes if node.target in ops.DEFINITIONS):
            if reason := self._refusal_of(node, device):
                reason = f"runs its reference: {reason}"
                decline(Declined(name_of(node), reason, source_line(node)))
            else:
                accepted.append(node)
        record.changed.update(map(name_of, accepted))
        return accepted
