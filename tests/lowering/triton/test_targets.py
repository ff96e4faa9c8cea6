"""Every Triton kernel compiles for the GPUs that people use, with or without one at hand."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

OLDEST = ROOT / ".triton-oldest"


def compile_all(chip, **environment):
    command = [sys.executable, Path(__file__).with_name("cross_compile.py"), chip]
    environment = os.environ | {"TRITON_INTERPRET": "0"} | environment
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    version, defined, compiled = json.loads(done.stdout).values()
    assert {each["name"] for each in compiled} == set(defined)
    assert [each for each in compiled if not each["fits"]] == []
    return version, compiled


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["sm_80", "sm_90", "gfx942"])
def test_every_kernel_compiles_and_fits(chip):
    _, compiled = compile_all(chip)
    if chip == "sm_90":
        assert [each for each in compiled if each["spilled"]] == []


@pytest.mark.slow
def test_the_oldest_triton_compiles_them_too():
    version, _ = compile_all("sm_90", PYTHONPATH=str(OLDEST))
    assert version == "3.6.0", "run `make .triton-oldest/.installed`"
