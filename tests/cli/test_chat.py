"""`specfx chat`."""

import io
import os
import pty
import re
import select
import signal
import subprocess
import sys

import pytest
import transformers

from specfx.cli import terminal
from tests.support.models import byte_tokenizer

CHAT = ["chat", "target", "--draft", "draft", "--option", "eager=true", "--max-new-tokens"]


@pytest.fixture(scope="module")
def answer_to(checkpoints):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoints / "target")
    tokenizer = byte_tokenizer()

    def answer_to(**turns):
        messages = [{"role": role.rstrip("_"), "content": text} for role, text in turns.items()]
        inputs = tokenizer.apply_chat_template(messages, return_tensors="pt")
        new = model.generate(**inputs, max_new_tokens=5)[0, inputs["input_ids"].shape[1] :]
        return tokenizer.decode(new)

    return answer_to


def reused_in(messages):
    return [*map(int, re.findall(r"(\d+) reused", messages))]


def test_turns_build_on_each_other_until_they_are_cleared(run, monkeypatch, answer_to):
    lines = ["Hi", "", "x" * 300, "two\\", "lines", "/clear", "Hi", "/exit", "unread"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
    status, out, messages = run(*CHAT, 5, "--system", "Be brief.")
    first = answer_to(system="Be brief.", user="Hi")
    second = answer_to(system="Be brief.", user="Hi", assistant=first, user_="two\nlines")
    assert (status, out) == (0, f"{first}\n{second}\n{first}\n")
    assert [count >= 35 for count in reused_in(messages)] == [False, True, True]
    assert "That turn is left out" in messages


def test_ctrl_c_ends_only_the_answer(run, monkeypatch):
    write, interrupts = terminal.write, iter([True])

    def interrupted(text):
        write(text)
        if next(interrupts, False):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\nAgain\n"))
    monkeypatch.setattr(terminal, "write", interrupted)
    status, _, messages = run(*CHAT, 20)
    assert (status, re.findall(r"\((\d+) tokens", messages)) == (0, ["1", "20"])
    assert ("stopped" in messages, reused_in(messages)[1] >= 19) == (True, True)


@pytest.mark.slow
def test_a_line_can_be_edited_at_a_terminal(checkpoints):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "specfx", *CHAT, "2"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(command, cwd=checkpoints, **streams) as chat:
        try:
            shown = b""
            while not shown.endswith(b"> "):
                assert select.select([ours], [], [], 120)[0], shown
                shown += os.read(ours, 4096)
            os.write(ours, b"exit\x01/\n")  # Ctrl-A goes to the start of the line
            assert chat.wait(60) == 0
        finally:
            chat.kill()
