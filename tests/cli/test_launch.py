"""`specfx generate --tp`: its own ranks, torchrun's, and ranks that die or stall."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from ipaddress import ip_address

import psutil
import pytest
import torch.distributed as dist

from tests.support.models import byte_tokenizer, tiny

PYTHON = [sys.executable, "-m", "specfx"]
EAGER = ["--option", "eager=true"]


def generate(checkpoints, *more):
    pair = [checkpoints / "target", "--draft", checkpoints / "draft"]
    return ["generate", *pair, "--prompt", "hello", "--num-draft-tokens", "2", *more]


def finished(*command, **settings):
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **settings)


def document(*command, **settings):
    done = finished(*command, "--max-new-tokens", "20", "--json", **settings)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def alone(checkpoints):
    return document(*PYTHON, *generate(checkpoints, *EAGER))


@pytest.mark.slow
def test_it_launches_its_own_ranks(checkpoints, alone):
    more = "--tp", "2", "--option", "sequence_parallel=true", "--draft-eager"
    sharded = document(*PYTHON, *generate(checkpoints, *more))
    assert sharded["outputs"] == alone["outputs"]
    assert sharded["stats"]["num_accepted_tokens"] == alone["stats"]["num_accepted_tokens"] > 0
    (report,) = sharded["reports"]
    assert report["collectives"] == {"reduce_scatter": 3, "all_gather": 4}
    assert report["calls"]["plain"] == 0


@pytest.mark.slow
def test_it_launches_pipeline_stages(checkpoints, tmp_path, run):
    tokenizer = byte_tokenizer()
    tiny(vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    command = ["generate", tmp_path, "--draft", checkpoints / "draft", "--prompt", "hello", *EAGER]
    _, alone, _ = run(*command, "--max-new-tokens", "20", "--json")
    assert document(*PYTHON, *command, "--pp", "2")["outputs"] == json.loads(alone)["outputs"]
    refusal = "error: --tp 64 and --pp 4 make 256 ranks, and 128 is the most\n"
    assert run(*command, "--tp", "64", "--pp", "4") == (2, "", refusal)


@pytest.mark.slow
def test_it_joins_torchruns_ranks(checkpoints, alone):
    """Started as torchrun starts them, but against a store that is bound to loopback."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    first, second = (os.environ | shared | {"RANK": rank} for rank in "01")
    command = [*PYTHON, *generate(checkpoints, "--tp", "2", *EAGER)]
    with running([*command, "--max-new-tokens", "20"], env=second) as follower:
        assert document(*command, env=first)["outputs"] == alone["outputs"]
        assert (follower.wait(60), follower.stdout.read()) == (0, "")

    wrong = finished(*PYTHON, *generate(checkpoints, "--tp", "3"), env=first)
    assert (wrong.returncode, wrong.stderr) == (
        2,
        "error: --tp is 3, but torchrun started 2 ranks\n",
    )


@pytest.mark.slow
def test_bad_input_is_said_once(checkpoints):
    done = finished(*PYTHON, *generate(checkpoints, "--tp", "2", "--draft-tp", "3"))
    assert done.returncode == 2
    assert done.stderr == "error: draft_tp must be 1 or the mesh's size, 2, not 3\n"


@contextmanager
def running(command, **settings):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes, **settings) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def in_mid_answer(checkpoints, timeout):
    prompts = [word for _ in range(400) for word in ("--prompt", "again")]
    more = "--tp", "2", "--timeout", str(timeout), *EAGER, *prompts
    with running([*PYTHON, *generate(checkpoints, *more)]) as launcher:
        assert launcher.stdout.read(20), launcher.stderr.read()
        children = psutil.Process(launcher.pid).children()
        ranks = sorted(children, key=lambda child: child.environ()["RANK"])
        yield launcher, ranks
        _, alive = psutil.wait_procs(ranks, timeout=5)
        assert [rank for rank in alive if rank.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.parametrize(
    ("fate", "message"),
    [
        (signal.SIGKILL, "error: rank 1 was ended by SIGKILL"),
        (signal.SIGSTOP, "error: rank 0 waited 10 s for rank 1"),
    ],
)
@pytest.mark.slow
def test_a_rank_that_dies_or_stalls_ends_them_all(checkpoints, fate, message):
    with in_mid_answer(checkpoints, timeout=10) as (launcher, ranks):
        ranks[1].send_signal(fate)
        _, errors = launcher.communicate(timeout=60)
    assert launcher.returncode == 1
    assert errors.splitlines()[-1].startswith(message)
    assert "Traceback" not in errors


@pytest.mark.slow
def test_ranks_stay_on_loopback_and_end_with_their_launcher(checkpoints):
    with in_mid_answer(checkpoints, timeout=120) as (launcher, ranks):
        sockets = [each for rank in ranks for each in rank.net_connections()]
        assert sockets
        assert all(ip_address(each.laddr.ip).is_loopback for each in sockets)
        ranks[1].suspend()
        launcher.kill()
