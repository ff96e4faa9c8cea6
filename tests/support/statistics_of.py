"""Whether counts could have come from a distribution."""

import torch

UNLIKELY = 1e-4


def p_value(counts, probabilities):
    """Pearson's test. Outcomes that are expected fewer than five times count as one."""
    counts, probabilities = counts.double().flatten(), probabilities.double().flatten()
    if counts[probabilities == 0].any():
        return 0.0
    expected = probabilities * counts.sum()
    is_rare = expected < 5
    counts, expected = (
        torch.cat([t[~is_rare], t[is_rare].sum()[None]]) for t in (counts, expected)
    )
    counts, expected = counts[expected > 0], expected[expected > 0]
    statistic = ((counts - expected) ** 2 / expected).sum()
    return float(torch.special.gammaincc(statistic.new_tensor(len(counts) - 1) / 2, statistic / 2))
