"""What the tests share: tiny models, real ranks, inputs for kernels, and stand-ins."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "stored"
