"""A terminal's habits, in real processes."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial

import pytest

from tests.support import STORED

SPECFX = [sys.executable, "-m", "specfx"]
DUMP = [*SPECFX, "dump", STORED / "dump-1"]


@pytest.mark.parametrize("arguments", [["--help"], ["check", "--help"], DUMP[3:]])
def test_help_and_reading_a_dump_do_not_wait_for_torch(arguments):
    command = [sys.executable, "-X", "importtime", *SPECFX[1:], *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    assert "typer" in done.stderr
    assert "torch" not in done.stderr


@pytest.mark.parametrize("command", ["generate", "dump", "check", "bench"])
def test_help_has_examples(run, command):
    assert f"specfx {command} " in run(command, "--help")[1].partition("Examples:")[2]


def on_a_terminal(command, **variables):
    ours, theirs = pty.openpty()
    kept = {name: value for name, value in os.environ.items() if "COLOR" not in name}
    with subprocess.Popen(command, stdout=theirs, env=kept | {"TERM": "xterm"} | variables):
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # which is how a terminal ends
            while piece := os.read(ours, 4096):
                shown += piece
    os.close(ours)
    return shown


def test_colour_is_only_for_a_terminal_that_wants_it():
    piped = subprocess.run(DUMP, capture_output=True, check=True, timeout=60)
    assert (b"\x1b" in piped.stdout, piped.stderr) == (False, b"")
    assert b"\x1b[" in on_a_terminal(DUMP)
    assert on_a_terminal(DUMP, NO_COLOR="1").replace(b"\r", b"") == piped.stdout


def test_a_closed_pipe_is_no_error_message():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(DUMP, stdout=writing, stderr=subprocess.PIPE, timeout=60)
    os.close(writing)
    assert done.stderr == b""


@pytest.mark.parametrize(
    ("command", "cue"),
    [("dump", "Importing torch"), pytest.param("check", "Compiling", marks=pytest.mark.slow)],
)
def test_ctrl_c_ends_it_cleanly(checkpoints, command, cue):
    rest = ["--prompt", "hello"] * (command == "check")
    # A shell's background jobs ignore the signal, and hand that on.
    listening = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    pipes = {
        "preexec_fn": listening,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
    }
    with subprocess.Popen([*SPECFX, command, checkpoints / "target", *rest], **pipes) as process:
        before = "".join(
            iter(lambda: "" if cue in (line := process.stderr.readline()) else line, "")
        )
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=60)
    assert (process.returncode, out, err.strip(), "%|" in before) == (130, "", "", False)
