"""What a serving engine tells the backend about its graphs. The passes know no engine."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, GraphModule

from specfx.backend import dynamo
from specfx.backend.artifact import Artifact
from specfx.backend.capture import Capture
from specfx.backend.pipeline import Lowered
from specfx.ir.report import Declined, PassRecord


class Host:
    """Adapts the backend to an engine that calls it. This base class is plain `torch.compile`."""

    def capture(
        self, captured: GraphModule, inputs: Sequence[Any], record: PassRecord, needs_names: bool
    ) -> Capture:
        """May edit Dynamo's graph, and add to `record` what cannot work under this host."""
        return Capture.of(captured, inputs, needs_names)

    def recognise(self, graph: Graph) -> Sequence[Declined]:
        """Raise its own spellings to specfx's ops, ahead of the common rules."""
        return ()

    def keep(self, artifact: Artifact, graph: Graph) -> None:
        """For a host with a cache of its own. `graph` is the ATen graph, still being compiled."""

    def function_of(self, lowered: Lowered, record: PassRecord) -> dynamo.Function:
        """What runs a variant, whether it was compiled or loaded."""
        return lowered.function
