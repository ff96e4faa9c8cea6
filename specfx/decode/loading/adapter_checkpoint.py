"""The folder of a PEFT adapter, which names the model that it is for."""

import os
from importlib.util import find_spec
from typing import Any

from transformers import PreTrainedModel

from specfx.decode.loading.adapters import check_adapter, without_peft_wrapper
from specfx.decode.loading.arguments import Loading
from specfx.decode.loading.checkpoints import Checkpoint, explained
from specfx.decode.loading.slices import quantisation_of
from specfx.decode.pipeline.plan import PipelineStage
from specfx.errors import ArgumentError
from specfx.ir.comm.groups import Group

CONFIG = "adapter_config.json"


class AdapterCheckpoint(Checkpoint):
    """In all but its weights, and a tokenizer that it may bring, it is its base model."""

    def __init__(self, source: Any, role: str, loading: Loading) -> None:
        self._adapter = os.path.expanduser(source)
        self._subject = f"the {role} adapter {self._adapter!r}"
        with explained(self._subject):
            if find_spec("peft") is None:
                raise ArgumentError("that needs the peft package")
            if loading.weights != "stored":
                raise ArgumentError("specfx cannot round the weights under an adapter")
            import peft

            self._settings = config = peft.PeftConfig.from_pretrained(self._adapter)
            check_adapter(config)
            if not config.base_model_name_or_path:
                raise ArgumentError(f"its {CONFIG} names no base model")
            if config.revision not in (None, "main"):
                raise ArgumentError(
                    f"it is for revision {config.revision!r} of its base model; load both with "
                    "PEFT, and pass the model"
                )
            super().__init__(config.base_model_name_or_path, role, loading)

    def tokenizer(self) -> Any:
        base, self.name = self.name, self._adapter
        try:
            own = super().tokenizer()
        finally:
            self.name = base
        return super().tokenizer() if own is None else own

    def _load_weights(self, group: Group | None, stage: PipelineStage | None) -> PreTrainedModel:
        import peft

        self._check_weights_can_be_there()
        with self._explained("model"):
            quantisation = quantisation_of(self.name, self.config)
        base = self._load_unpacked(quantisation, "PEFT cannot adapt weights that specfx has packed")
        with explained(self._subject):
            wrapped = peft.get_peft_model(base, self._settings)
            # PEFT would only warn, and leave those layers without their adapter.
            outcome = wrapped.load_adapter(self._adapter, "default")
            if faulty := [*outcome.missing_keys, *outcome.unexpected_keys]:
                raise ArgumentError(f"it does not fit its base model at {faulty[0]}")
        model: PreTrainedModel = without_peft_wrapper(wrapped)
        self._divide(model, group, stage)
        return model
