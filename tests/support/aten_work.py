"""The test models that have costly work for which specfx has no op."""

_CASES = {
    "deepseek": "its own spelling of RoPE",
    "deepseek_v3": "its own spelling of RoPE",
    "gemma2": "eager attention, outside a Speculator",
    "unheard-of": "a norm",
}


def declined_unexpectedly(report, case):
    """All that the report declines, but for the ATen work of those models."""
    return tuple(
        each
        for each in report.declined
        if not (case in _CASES and each.reason.startswith("stays ATen"))
    )
