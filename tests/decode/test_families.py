"""Each causal language model of transformers gives its own tokens in one process, or is refused."""

import pytest

from tests.support.families import CASES, assert_right_or_refused, rotating_sample


@pytest.mark.sweep
@pytest.mark.parametrize("case", CASES)
def test_every_family(case):
    assert_right_or_refused(case)


@pytest.mark.slow
@pytest.mark.parametrize("case", rotating_sample(CASES, 6))
def test_a_sample_of_families(case):
    assert_right_or_refused(case)
