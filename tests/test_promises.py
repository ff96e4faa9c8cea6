"""What earlier versions wrote still opens, and the programs that they documented still run."""

import json
import re

import msgspec
import pytest
import safetensors.torch

import specfx
from specfx.backend.dump import folders
from tests.support import STORED
from tests.support.heads import assert_same_logits

TARGET, HEAD = STORED / "head-1" / "target", STORED / "head-1" / "head"
# Their keys are findings, such as the names of ops, and no part of a format.
TALLIES = {"recognised", "kernels", "aten_ops", "collectives", "traffic", "speed_ups"}
COMMANDS = {
    "generate": ["--temperature", 0.5, "--seed", 1],
    "check": [],
    "bench": ["--no-inductor"],
}


def breaks(old, new, path=""):
    """Each key of `old` that `new` lacks, or has with another type. A null has no type to keep."""
    if old is not None and type(new) is not type(old):
        return [f"{path} was {type(old).__name__}, and is {type(new).__name__}"]
    if isinstance(old, dict) and path.rpartition(".")[2] in TALLIES:
        return breaks(list(old.values()), list(new.values()), path)
    if isinstance(old, dict):
        gone = [f"{path}.{key} is gone" for key in old if key not in new]
        kept = (breaks(old[key], new[key], f"{path}.{key}") for key in old if key in new)
        return gone + [each for found in kept for each in found]
    if isinstance(old, list) and old and not new:
        return [f"{path} is empty"]
    if isinstance(old, list):
        nearest = (
            min((breaks(entry, each, f"{path}[]") for each in new), key=len) for entry in old
        )
        return sorted({each for found in nearest for each in found})
    return []


def cut_to(old, new):
    """`new` without the keys that were added since."""
    if isinstance(old, dict):
        return {key: cut_to(old[key], new[key]) for key in old}
    if isinstance(old, list):
        return [cut_to(*pair) for pair in zip(old, new, strict=True)]
    return new


def sample(name):
    return json.loads((STORED / name).read_text())


def test_a_removed_key_and_a_changed_type_are_found_and_an_added_key_is_not():
    old, new = sample("generate-1.json"), sample("generate-1.json")
    new["stats"]["added"], new["reports"][0]["aten_ops"] = 1, {"another": 2}
    assert breaks(old, new) == []
    del new["outputs"][0]["seed"]
    new["stats"]["num_rounds"], new["wiring"]["bindings"] = "10", []
    assert breaks(old, new) == [
        ".outputs[].seed is gone",
        ".stats.num_rounds was int, and is str",
        ".wiring.bindings is empty",
    ]


def test_a_distilled_head_gives_the_drafts_that_it_gave():
    stored = safetensors.torch.load_file(STORED / "head-1" / "drafts.safetensors")
    speculator = specfx.Speculator(TARGET, HEAD, eager=True)
    assert_same_logits(
        speculator.draft_logits(stored["prompt"].tolist()), stored["logits"].double()
    )


def test_a_dump_opens_whole(run):
    old = sample("dump-1/dump.json")
    assert cut_to(old, msgspec.to_builtins(folders.read(STORED / "dump-1"))) == old
    code, out, _ = run("dump", STORED / "dump-1", "--json")
    for stage in old["graphs"][0]["passes"]:
        stage.pop("operations", None)
    assert (code, cut_to(old, json.loads(out))) == (0, old)


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_still_writes_every_key_with_its_type(command, run):
    request = "--prompt", "hi", "--max-new-tokens", 12, "--num-draft-tokens", 2
    code, out, err = run(command, TARGET, "--draft", HEAD, *request, *COMMANDS[command], "--json")
    assert code in (0, 1), err  # whether `check` finds that so small a head pays is no matter
    old, new = sample(f"{command}-1.json"), json.loads(out)
    assert (new["format"], new["format_version"]) == (old["format"], old["format_version"])
    assert breaks(old, new) == []
    if command == "generate":  # a seed keeps its text
        assert cut_to(old["outputs"], new["outputs"]) == old["outputs"]


@pytest.mark.slow
def test_the_python_of_an_earlier_readme_runs(checkpoints, tmp_path, monkeypatch, capsys):
    """Word for word: folders of tiny models have the names of its checkpoints."""
    (tmp_path / "HuggingFaceTB").mkdir()
    for size, model in (("1.7B", "target"), ("135M", "draft")):
        (tmp_path / f"HuggingFaceTB/SmolLM2-{size}-Instruct").symlink_to(checkpoints / model)
    monkeypatch.chdir(tmp_path)
    blocks = re.findall("```python\n(.*?)```", (STORED / "readme-5a994f9.md").read_text(), re.S)
    exec("".join(blocks), names := {})
    assert names["out"].texts[0]
    assert "lowering cpu" in capsys.readouterr().out
