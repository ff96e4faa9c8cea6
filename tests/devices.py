"""Triton's kernels run on a GPU where there is one, and else in its interpreter."""

import pytest
import torch

TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

needs_gpu = pytest.mark.skipif(TRITON_DEVICE == "cpu", reason="there is no GPU")
# The interpreter computes masked lanes too, with NumPy.
quiet_interpreter = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
