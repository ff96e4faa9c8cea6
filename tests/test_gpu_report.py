"""A rehearsal of `make gpu-report`, so that no time on a GPU is lost to a slip in it."""

import re

import pytest

from benchmarks.gpu.__main__ import run
from benchmarks.gpu.rigs import Rehearsal
from benchmarks.gpu.stages import STAGES
from benchmarks.gpu.table import print_table
from tests.support import ROOT
from tests.support.devices import TRITON_DEVICE, quiet_interpreter
from tests.support.interpreter import quick_interpreter

pytestmark = pytest.mark.skipif(TRITON_DEVICE != "cpu", reason="Triton is not interpreted")


@pytest.mark.slow
@quiet_interpreter
@pytest.mark.usefixtures("no_grad")
@pytest.mark.parametrize("stage", [name for name in STAGES if name != "tests"])
def test_each_stage_fills_its_table(stage, capsys):
    with quick_interpreter():
        passed = STAGES[stage](Rehearsal())
    printed = capsys.readouterr().out
    assert passed, printed
    titles, _, *rows = (line for line in printed.splitlines() if line.startswith("|"))
    assert rows
    assert all(row.count("|") == titles.count("|") for row in rows)
    assert all(re.search(r"x \([\d.]+-[\d.]+\) \|$", row) for row in rows)


@pytest.mark.slow
def test_a_stage_leaves_its_file_whether_it_ends_or_is_stopped(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert run("tests", tmp_path, rehearse=True)
    found = (tmp_path / "tests.md").read_text()
    assert all(name in found for name in ("test_replay.py", "test_attention.py", "stage passed"))
    assert not run("kernels", tmp_path, rehearse=True, seconds=0.1)
    assert "stopped after 0.1 s" in (tmp_path / "kernels.md").read_text()


def test_a_failure_costs_only_its_own_row_or_cell(capsys):
    rows = {"first": lambda: 1 / 0, "second": lambda: ["7", lambda: {}["peer"], lambda: "2x"]}
    assert not print_table(["Case", "µs", "One peer", "Another"], rows)
    printed = capsys.readouterr().out
    assert "| first | failed |\n| second | 7 | failed | 2x |" in printed
    assert "ZeroDivisionError" in printed
    assert "KeyError" in printed
