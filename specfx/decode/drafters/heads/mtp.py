"""A multi-token prediction module: one more layer of the target's own kind, dense or MoE."""

from typing import Any

import torch
from torch import Tensor

from specfx.decode.drafters.heads.base import ChainHead, Sizes


class MtpHead(ChainHead):
    def __init__(
        self,
        config: Any,
        sizes: Sizes,
        dtype: torch.dtype,
        *,
        always_rotates: bool,
        norm_output: bool,
        mtp_hidden_states_first: bool,
    ) -> None:
        super().__init__(config, sizes, dtype, norm_output)
        width, self._states_first = config.hidden_size, mtp_hidden_states_first
        self.embedding_norm, self.hidden_norm = self.new_norm(width), self.new_norm(width)
        self.fc = self.new_linear(2 * width, width)
        if always_rotates and not (attention := self.model.layers[0].self_attn).is_sliding:
            # EXAONE's attention leaves RoPE out of a full layer only if the model has a window.
            attention.sliding_window = None

    def join(self, embedded: Tensor, states: Tensor) -> Tensor:
        both = [self.embedding_norm(embedded), self.hidden_norm(states[:, 0])]
        joined: Tensor = self.fc(torch.cat(both[::-1] if self._states_first else both, -1))
        return joined
