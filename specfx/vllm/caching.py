"""Keep a model's artifact in vLLM's compile cache.

vLLM's key covers its config and the traced code. The rest is checked on loading: an error there
makes vLLM log it, and compile again.
"""

import hashlib
import pickle
from functools import cached_property
from typing import Any

from torch.fx import GraphModule

from specfx.backend import dynamo, pickling
from specfx.backend.artifact import Artifact
from specfx.backend.observers import observers_for
from specfx.backend.stored import circumstances, require_kernels
from specfx.errors import SpecfxError
from specfx.parallel.agreement import PeerFailed
from specfx.vllm import attention, models, private  # noqa: F401  (a stored graph names its op)
from specfx.vllm.pieces import InPieces

_KEY_BYTES = hashlib.sha256().digest_size


def serialise(artifact: Artifact, captured: GraphModule, model: models.ServedModel) -> bytes:
    """With Dynamo's graph, if this rank may have to follow another one to eager mode."""
    require_kernels(artifact, model.options)
    may_follow = model.group is not None and model.options.on_error == "eager"
    return _key(model) + pickling.dumps((artifact, captured if may_follow else None))


def _key(model: models.ServedModel) -> bytes:
    tensors = [*model.module.named_parameters(), *model.module.named_buffers()]
    weights = [(name, x.shape, x.stride(), x.dtype) for name, x in tensors]
    layers = [type(module).__name__ for module in model.module.modules()]
    parts = weights, layers, circumstances(model.options, private.own_device(), model.group)
    return hashlib.sha256(repr(parts).encode()).digest()


class Compiled(dynamo.Serializable):
    """A graph that this process compiled, and what a later one needs to run it."""

    def __init__(self, function: dynamo.Function, serialised: bytes) -> None:
        self._function, self._serialised = function, serialised

    def __call__(self, *inputs: Any) -> Any:
        return self._function(*inputs)

    @classmethod
    def serialize_compile_artifacts(cls, fn: Any) -> bytes:
        return bytes(fn._serialised)

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "Loaded":
        model = models.being_compiled()
        if observers_for(model.options):
            raise SpecfxError("specfx is to dump the stages of this graph")
        if data[:_KEY_BYTES] != _key(model):
            raise SpecfxError("specfx, the machine, the group or the model's layers have changed")
        return Loaded(model, *pickle.loads(data[_KEY_BYTES:]))


class Loaded:
    """It is bound when first called, since vLLM may still find that the traced code has changed."""

    def __init__(self, model: models.ServedModel, artifact: Artifact, captured: Any) -> None:
        self._compiler = model.compiler(InPieces(model.config))
        self._artifact, self._captured = artifact, captured

    def finalize_loading(self, _config: Any) -> None:
        """vLLM calls this on whatever it has loaded."""

    @cached_property
    def _function(self) -> dynamo.Function:
        dispatcher = self._compiler.bind(self._artifact)
        private.log(f"specfx: {dispatcher.report}")
        return dispatcher

    def __call__(self, *inputs: Any) -> Any:
        try:
            return self._function(*inputs)
        except PeerFailed as failure:
            self._compiler.fail(failure)
            self._function = self._compiler.as_captured(self._captured)
            return self._function(*inputs)
