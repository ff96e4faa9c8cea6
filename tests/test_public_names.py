"""The public names, which `specfx/__init__.pyi` lists."""

import subprocess
import sys

import specfx


def test_every_public_name_loads():
    assert {"Speculator", "compile", "vllm"} < set(specfx.__all__) < set(dir(specfx))
    for name in specfx.__all__:
        assert getattr(specfx, name).__name__.rpartition(".")[2] == name


def test_the_command_does_not_wait_for_torch_and_a_speculator_can_be_the_first_import():
    code = "import sys, specfx.cli; assert 'torch' not in sys.modules; specfx.Speculator"
    assert subprocess.run([sys.executable, "-c", code], timeout=200).returncode == 0
