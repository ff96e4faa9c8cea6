import pytest

from specfx.decode.steps import runner


@pytest.fixture
def short_steps(monkeypatch):
    """So that prompts go in pieces, and rings go round."""
    monkeypatch.setattr(runner, "MAX_STEP_TOKENS", 7)
    monkeypatch.setattr(runner, "MAX_DRAFT_TOKENS", 4)
