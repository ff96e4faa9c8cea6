"""The choice of a greedy token."""

import pytest
import torch

from specfx.decode.choices import Choices, Slot, Stream, best_tokens
from specfx.decode.sequence import SeqState
from specfx.ir.sampling import BAD_ROW


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_the_host_chooses_as_a_device_does_at_ties_and_in_bad_rows(dtype):
    logits = torch.zeros(1000, 5, dtype=dtype).T
    logits[0, [300, 700]] = 1
    logits[1, [5, 900]] = torch.tensor([9, torch.nan], dtype=dtype)
    logits[2] = -torch.inf
    logits[3, [20, 10]] = torch.inf
    logits[4, [1, 2]] = torch.tensor([1, 1 + torch.finfo(dtype).eps], dtype=dtype)
    slots = [Slot(SeqState([1], 9), torch.empty(0))] * len(logits)
    tokens = Choices(logits, slots).tokens(Stream.SHARED)
    assert tokens.tolist() == best_tokens(logits).tolist() == [300, BAD_ROW, BAD_ROW, 10, 2]
