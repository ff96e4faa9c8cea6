# The public interface. Type checkers read this file, and so does __init__.py.
from . import vllm as vllm
from .backend.compiled import compile as compile
from .backend.reporter import reports as reports
from .backend.scopes import forward_context as forward_context
from .backend.verification import verify as verify
from .decode.drafters.binding import Binding as Binding
from .decode.drafters.binding import Wiring as Wiring
from .decode.drafters.binding import bind_weights as bind_weights
from .decode.drafters.family import Contract as Contract
from .decode.drop_in.patching import restore as restore
from .decode.drop_in.patching import speculate as speculate
from .decode.results import Chunk as Chunk
from .decode.results import Generation as Generation
from .decode.results import Stats as Stats
from .decode.sampler import filter_logits as filter_logits
from .decode.sampler import sample as sample
from .decode.speculator import Speculator as Speculator
from .decode.stream import Stream as Stream
from .errors import ArgumentError as ArgumentError
from .errors import CompileError as CompileError
from .errors import RankError as RankError
from .errors import SpecfxError as SpecfxError
from .errors import SpecfxWarning as SpecfxWarning
from .errors import VerificationError as VerificationError
from .ir.context import ForwardContext as ForwardContext
from .ir.report import Declined as Declined
from .ir.report import Report as Report
from .parallel.sharding.shard import shard as shard
from .parallel.tokens import gather_tokens as gather_tokens
from .parallel.tokens import split_tokens as split_tokens

__version__: str

def vllm_passes(graph: object) -> None: ...
