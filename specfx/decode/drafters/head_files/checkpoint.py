"""A head's checkpoint: matched tensor by tensor with its network, then loaded."""

from typing import Any

import torch
from transformers.initialization import no_init_weights

from specfx.decode.drafters.head_files import weights
from specfx.decode.drafters.head_files.spec import HeadSpec
from specfx.decode.drafters.networks import Head
from specfx.decode.loading.checkpoints import explained
from specfx.decode.loading.slices import fill, keep_in_float32
from specfx.decode.loading.stored_weights import StoredWeights
from specfx.ir.comm.groups import Group
from specfx.parallel.sharding.shard import shard_over


class HeadOutline:
    """A head whose weights are not read, which is enough to trace it."""

    def __init__(self, name: str, spec: HeadSpec) -> None:
        self.name, self.spec, self.config = name, spec, spec.config

    def load(self, dtype: torch.dtype, group: Group | None = None) -> list[Head]:
        """Its first module, on the meta device."""
        with torch.device("meta"):
            head = self.spec.build(dtype).eval()
            if self.spec.draft_vocabulary != self.config.vocab_size:
                head.target_ids = torch.arange(self.spec.draft_vocabulary)
        if group:
            shard_over(head, group, warns=False)
        return [head]


class HeadCheckpoint(HeadOutline):
    """A head with its weights. Making one checks that they fit."""

    def __init__(self, name: str, spec: HeadSpec, stored: StoredWeights) -> None:
        super().__init__(name, spec)
        self._stored = stored
        with torch.device("meta"):  # so that a config cannot ask for more memory than the file has
            heads = [spec.build(torch.float32, index) for index in range(len(spec.modules))]
        self._sources = [
            weights.sources_of(head, module.name_map, stored)
            for head, module in zip(heads, spec.modules, strict=True)
        ]
        weights.check_all_used(spec, stored, [s for each in self._sources for s in each.values()])
        self._target_ids = weights.target_ids(spec, stored)
        self._extras = heads[0].read_extras(name)

    @property
    def lacks_embedding(self) -> bool:
        return any(weights.EMBEDDING not in sources for sources in self._sources)

    def with_settings(self, taps: Any, flags: Any) -> "HeadCheckpoint":
        return HeadCheckpoint(self.name, self.spec.overridden(taps, flags), self._stored)

    def load(self, dtype: torch.dtype, group: Group | None = None) -> list[Head]:
        """On the CPU. What the checkpoint leaves to the target is on the meta device."""
        with explained(f"the drafter {self.name!r}"):
            return [self._load_one(index, dtype, group) for index in range(len(self._sources))]

    def _load_one(self, index: int, dtype: torch.dtype, group: Group | None) -> Head:
        with no_init_weights(), torch.device("cpu"):
            head, sources = self.spec.build(dtype, index), self._sources[index]
        keep_in_float32(head.model)
        for name in weights.BORROWABLE:
            if name not in sources:
                weights.leave_unloaded(head, name)
        tensors = head.state_dict(keep_vars=True)
        unread = {tensors[name]: source for name, source in sources.items()}
        # A head's first projection is meant to stay whole, since its input is.
        fill(head, self._stored, unread, group, warns=False)
        head.check_loaded()
        head.target_ids = self._target_ids
        for name, tensor in self._extras.items():
            setattr(head, name, tensor.to(dtype, copy=True))
        return head.eval()
