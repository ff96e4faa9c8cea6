"""What ranks can compare as a graph of a sharded model starts, in place of the model's own call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from specfx.ir import ops
from specfx.ir.comm import collectives
from specfx.ir.comm.groups import Group
from specfx.ir.comm.transport import uses_channel
from specfx.ir.graph import aten, inputs_of, main_device, reachable
from specfx.ir.origin import Origin
from specfx.parallel.digests import digest_on_host
from specfx.parallel.replication import MODEL_INPUTS, Slices


@dataclass(frozen=True)
class Opening:
    """How a graph's call starts. With `is_on_channel`, an eager rank is heard there too."""

    is_on_channel: bool = False
    is_on_device: bool = False
    models: str = ""
    arguments: Mapping[str, int] = field(default_factory=dict)  # by name, their index

    def notes(self, inputs: Sequence[Any]) -> dict[str, str]:
        notes = {name: digest_on_host(inputs[index]) for name, index in self.arguments.items()}
        return {"models": self.models} | notes if self.models else {}


def opening_of(graph: Graph, group: Group, origins: Sequence[Origin]) -> Opening:
    """`origins` are those of the graph's inputs."""
    first = next(node for node in graph.nodes if collectives.group_of(node) == group)
    is_ours = getattr(first.target, "namespace", None) == "specfx"
    inputs = dict(zip(inputs_of(graph), origins, strict=True))
    owners = {node: Slices.of(own.modules[-1]) for node, own in inputs.items() if own.modules}
    lookups = (
        node for node in graph.nodes if node.target in (ops.embedding, aten.embedding.default)
    )
    ids = _sources([node.args[1] for node in lookups if owners.get(node.args[0])])
    arguments = {
        f"argument {origin.names[0]}": index
        for index, (node, origin) in enumerate(inputs.items())
        if isinstance(origin.value, Tensor) and not owners.get(node)
        if node in ids or origin.names[0] in MODEL_INPUTS
    }
    return Opening(
        is_ours and uses_channel(group),
        main_device(graph).type != "cpu",
        ", ".join(sorted({slices.model for slices in owners.values() if slices})),
        arguments,
    )


def _sources(nodes: list[Any]) -> set[Node]:
    """All that this rank alone computes them from."""
    return {*reachable(nodes, lambda n: () if collectives.kind_of(n) else n.all_input_nodes)}
