"""A pytest plugin that shortens a whole run, and changes no result. The Makefile loads it."""

import gc
import logging
import os
import shutil
from pathlib import Path

import pytest

from tests.support import ROOT

PREBUILT = ROOT / ".kernels_cache"  # by `make kernels`

# These start first, or one worker would end with one of them while the other is idle.
LONGEST = [
    "test_installed.py",
    "lowering/triton/test_targets.py",
    "cli/test_check.py",
    "cli/test_launch.py",
    "passes/test_expert_parallel.py",
    "passes/test_random_programs.py",
    "passes/test_sequence_parallel.py",
    "decode/drafters/test_dense_head_under_moe.py",
    "lowering/triton/test_models.py",
    "backend/test_changes.py",
    "decode/test_decoding.py",
    "parallel/test_lone_rank.py",
    "passes/test_recognise.py",
    "passes/test_mixtures.py",
    "passes/test_verify.py",
    "test_promises.py",
    "decode/test_packed_weights.py",
]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    places = {ROOT / "tests" / name: place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


@pytest.fixture(scope="session", autouse=True)
def prebuilt_kernels(private_cache):
    """A library is named by a hash of its sources, so a stale one is never loaded."""
    cache = Path(os.environ["SPECFX_CACHE_DIR"])
    cache.mkdir(mode=0o700, exist_ok=True)
    for library in PREBUILT.glob("kernels-*.so"):
        # Moved into place whole, since the other worker may have loaded its own copy.
        os.replace(shutil.copy(library, cache / f"copy-{os.getpid()}"), cache / library.name)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    """pytest listens to every logger, and torch prints each graph if this one has a listener."""
    trace = logging.getLogger("torch.__trace")
    for handler in [each for each in trace.handlers if type(each).__module__.startswith("_pytest")]:
        trace.removeHandler(handler)


def pytest_sessionfinish():
    gc.freeze()  # pytest and Python would scan all that tracing has left, several times
