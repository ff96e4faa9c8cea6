"""A multi-token prediction module: one more layer of the target's own kind, dense or MoE."""

from typing import Any

import torch
from torch import Tensor

from specfx.drafters.heads.base import ChainHead, Sizes


class MtpHead(ChainHead):
    def __init__(self, config: Any, sizes: Sizes, dtype: torch.dtype, *, norm_output: bool) -> None:
        super().__init__(config, sizes, dtype, norm_output)
        width = config.hidden_size
        self.embedding_norm, self.hidden_norm = self.new_norm(width), self.new_norm(width)
        self.fc = self.new_linear(2 * width, width)

    def join(self, embedded: Tensor, states: Tensor) -> Tensor:
        both = [self.embedding_norm(embedded), self.hidden_norm(states[:, 0])]
        joined: Tensor = self.fc(torch.cat(both, -1))
        return joined
