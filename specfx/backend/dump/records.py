"""The stored form of a dump. Every view of one is made from these alone."""

import msgspec
from msgspec import Struct

FORMAT, FORMAT_VERSION = "specfx.dump", 1
# The stages that have a graph. Stored dumps and `--pass` go by these names, without torch.
PASSES = (
    *("traced", "recognise", "in_place", "layouts"),
    *("sequence_parallel", "expert_parallel", "lower"),
)

# The speeds of a prediction's machine, and the unit in which flags and tables give each.
SPEED_UNITS = {"bandwidth": 1e9, "flops": 1e12, "link_bandwidth": 1e9, "latency": 1e-6}

INPUT = "input"  # the op of a graph's input
OPERAND = "%"  # in `arguments`, the place of the next of `inputs`


class Operation(Struct, frozen=True, omit_defaults=True):
    name: str
    op: str
    type: str = ""
    arguments: str = ""
    inputs: tuple[str, ...] = ()
    layer: int | None = None
    source: str | None = None
    layout: str | None = None
    collective: str | None = None
    is_view: bool = False
    is_inner: bool = False  # one of the ops that the call above it runs


class Pass(Struct, frozen=True, omit_defaults=True):
    name: str
    summary: str
    variant: str | None = None
    follows: str | None = None  # the title of the pass whose graph it was given
    operations: tuple[Operation, ...] = ()

    @property
    def title(self) -> str:
        return f"{self.name}.{self.variant}" if self.variant else self.name


class Context(Struct, frozen=True):
    """The forward context of calls with at least `min_tokens`, up to the next one's."""

    min_tokens: int
    sequence_parallel: bool
    padded_tokens: str
    moe_comm: str | None


class Sent(Struct, frozen=True):
    """`count` collectives in each of `layers`, or outside the layers if there are none."""

    layers: tuple[int, ...]
    kind: str
    count: int
    bytes: str  # that a rank sends in each, as a formula


class Traffic(Struct, frozen=True):
    after: str | None  # the title of a pass, or None for the model as it was written
    collectives: tuple[Sent, ...]
    total_bytes: str


class Left(Struct, frozen=True):
    what: str
    reason: str
    source: str | None
    count: int


class GraphDump(Struct, frozen=True):
    role: str
    lowering: str
    is_moe: bool
    rank: int
    num_ranks: int
    contexts: tuple[Context, ...]
    passes: tuple[Pass, ...]
    traffic: tuple[Traffic, ...]
    kernels: dict[str, int]
    aten_ops: dict[str, int]
    declined: tuple[Left, ...]

    @property
    def stages(self) -> list[Pass]:
        return [each for each in self.passes if each.operations]

    def before(self, stage: Pass) -> Pass | None:
        return next((each for each in self.stages if each.title == stage.follows), None)

    def without_operations(self) -> "GraphDump":
        passes = tuple(msgspec.structs.replace(each, operations=()) for each in self.passes)
        return msgspec.structs.replace(self, passes=passes)


class Held(Struct, frozen=True):
    """The bytes of one whole model on rank 0."""

    role: str
    weights: int
    cache: int
    activations: int  # in its longest step


class PredictedStep(Struct, frozen=True):
    """One step of the whole target on rank 0, without sequence parallelism and with it."""

    tokens: int  # of each sequence
    bytes: float
    flops: float
    rounds: int
    sent: float
    seconds: float
    sharded_seconds: float | None


class Prediction(Struct, frozen=True):
    machine: dict[str, float]
    sequences: int
    context: int
    memory: tuple[Held, ...]
    steps: tuple[PredictedStep, ...]
    # By the length of a draft, the acceptance from which it pays. None if not even 100% does.
    break_even: dict[int, float | None]


class Dump(Struct, frozen=True, kw_only=True):
    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    subject: str
    notes: tuple[str, ...] = ()
    graphs: tuple[GraphDump, ...]
    prediction: Prediction | None = None
