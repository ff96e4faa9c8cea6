"""A new op cannot go without a test that runs it in every lowering."""

import importlib
from pathlib import Path

from specfx.ir import ops
from tests.support.targets import COVERED


def test_the_shared_suite_covers_every_op():
    """A test that names an op to `with_draws` fails for each target whose kernel it did not run."""
    files = Path(__file__).parent.glob("test_*.py")
    shared = [importlib.import_module(f"{__package__}.{file.stem}") for file in files]
    covered = {op for module in shared for op in COVERED[module.__name__]}
    assert [each.name for op, each in ops.DEFINITIONS.items() if op not in covered] == []
