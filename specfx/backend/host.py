"""What a serving engine tells the backend about its graphs. The passes know no engine."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, GraphModule

from specfx.backend.artifact import Artifact
from specfx.backend.capture import Capture
from specfx.ir.report import StageRecord
from specfx.passes.recognise import Rule


class Host:
    """Adapts the backend to an engine that calls it. This base class is plain `torch.compile`."""

    rules: Sequence[Rule] = ()  # raise its spellings to specfx's ops, before the common rules

    def capture(
        self, captured: GraphModule, inputs: Sequence[Any], record: StageRecord, needs_names: bool
    ) -> Capture:
        """May edit Dynamo's graph, and add to `record` what cannot work under this host."""
        return Capture.of(captured, inputs, needs_names)

    def keep(self, artifact: Artifact, graph: Graph) -> None:
        """For a host with a cache of its own. `graph` is the ATen graph, still being compiled."""
