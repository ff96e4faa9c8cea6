"""Each causal language model of transformers gives its own tokens on two ranks, or is refused."""

import pytest
import torch.distributed as dist

from tests.support.cluster import on_ranks
from tests.support.families import CASES, ON_RANKS, assert_right_or_refused, rotating_sample


@pytest.mark.sweep
@pytest.mark.parametrize("case", CASES)
@on_ranks(2)
def test_every_family(case):
    assert_right_or_refused(case, dist.group.WORLD, sp_min_tokens=8)


@pytest.mark.slow
@pytest.mark.parametrize("case", rotating_sample(ON_RANKS.split(), 2))
@on_ranks(2)
def test_a_sample_of_families(case):
    assert_right_or_refused(case, dist.group.WORLD, sp_min_tokens=8)
