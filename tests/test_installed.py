"""The product as a user gets it: installed outside the checkout, and on a real checkpoint."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import transformers

import specfx
from tests.support import ROOT
from tests.support.models import plain_decoding

pytestmark = pytest.mark.slow
SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B"))


def run(*command, **settings):
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def repository(tmp_path):
    """The working tree, as a git repository of its own."""
    copy = tmp_path / "repository"
    for name in run(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT
    ).splitlines():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        run("git", *command, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """Empty at first. The second install finds the kernels only if it has the same sources."""
    return tmp_path_factory.mktemp("cache")


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_it_installs_and_generates(route, repository, checkpoints, cache, tmp_path):
    source = f"git+{repository.as_uri()}"
    if route == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", repository)
        (source,) = (tmp_path / "dist").glob("*.whl")
        tops = {name.split("/")[0] for name in zipfile.ZipFile(source).namelist()}
        assert tops == {"specfx", f"specfx-{specfx.__version__}.dist-info"}
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, source)
    shutil.rmtree(repository)

    # The dependencies come from this environment; specfx itself must not.
    outside = {
        "cwd": tmp_path,
        "env": os.environ | {"PYTHONPATH": str(site), "SPECFX_CACHE_DIR": str(cache)},
    }
    where = run(
        sys.executable,
        "-c",
        "from specfx.lowering.cpu.build import SOURCES; print(SOURCES)",
        **outside,
    )
    assert where.startswith(str(site))
    arguments = [
        checkpoints / "target",
        "--draft",
        "ngram",
        "--prompt",
        "hi",
        "--max-new-tokens",
        "5",
        "--json",
    ]
    document = json.loads(run(site / "bin/specfx", "generate", *arguments, **outside))
    assert len(document["outputs"][0]["tokens"]) == 5
    assert document["reports"][0]["lowering"] == "cpu"


def test_a_real_checkpoint_gives_transformers_tokens(new_reports):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)
    speculator = specfx.Speculator(model, "ngram", 4)
    questions = [
        "Repeat this three times: the cat sat on the mat.",
        "What is the capital of France?",
    ]
    result = speculator.generate(questions, 40, chat=True)
    for question, tokens in zip(questions, result.tokens, strict=True):
        chat = [{"role": "user", "content": question}]
        prompt = speculator.tokenizer.apply_chat_template(chat, add_generation_prompt=True)[
            "input_ids"
        ]
        assert tokens == plain_decoding(model, prompt, 40, model.generation_config.eos_token_id)
    assert "Paris" in result.texts[1]
    assert result.stats.num_accepted_tokens > 0
    assert [report.declined for report in new_reports()] == [()]


def test_a_real_checkpoint_gives_the_same_text_on_three_ranks():
    command = [sys.executable, "-m", "specfx", "generate", SMALL, "--dtype", "float32", "--json"]
    command += ["--prompt", "Why is the sky blue?", "--max-new-tokens", "30", "--draft", "ngram"]
    alone = json.loads(run(*command, "--option", "eager=true"))
    sharded = json.loads(run(*command, "--tp", "3", "--option", "sequence_parallel=true"))
    assert sharded["outputs"] == alone["outputs"]
    (report,) = sharded["reports"]
    assert report["collectives"] == {"reduce_scatter": 61, "all_gather": 62}
    assert (report["calls"]["plain"], report["declined"]) == (0, [])


def readme_snippets(language):
    blocks = re.findall(f"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    return "".join(blocks)


def with_tiny_models(text, checkpoints):
    return text.replace(LARGE, str(checkpoints / "target")).replace(
        SMALL, str(checkpoints / "draft")
    )


@pytest.mark.parametrize("line", readme_snippets("sh").replace("\\\n", "").splitlines())
def test_the_readmes_commands_run(line, checkpoints, tmp_path):
    """With tiny models in place of the demo pair."""
    if line.startswith("make test"):
        assert "\nmake test\n" in (ROOT / ".ci/run").read_text()
        return
    if line.startswith("make"):
        dry_run = "make", "-n", "--no-print-directory", "-o", ".venv/.installed", "BIN=."
        line = run(*dry_run, line.split()[1], cwd=ROOT).replace("\\\n", "")
    if LARGE in line:
        line = with_tiny_models(line, checkpoints)
    program, *arguments = shlex.split(line, comments=True)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    typed = {"input": "Hello\n"} if arguments[0] == "chat" else {}
    assert run(Path(sys.executable).parent / program, *arguments, cwd=tmp_path, **typed).strip()


def test_the_readmes_python_runs(checkpoints, tmp_path):
    script = with_tiny_models(readme_snippets("python"), checkpoints)
    assert "lowering cpu" in run(sys.executable, "-c", script, cwd=tmp_path)
