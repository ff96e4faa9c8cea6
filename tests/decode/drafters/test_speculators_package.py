"""Draft logits against the `speculators` package, on checkpoints that it wrote."""

import os
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
from eagle3 import Head

import specfx
from specfx.decode.drafters import walk
from tests.support import ROOT
from tests.support.heads import assert_same_logits
from tests.support.models import tiny

PYTHON = ROOT / ".venv-speculators/bin/python"


@pytest.mark.slow
@pytest.mark.skipif(not PYTHON.exists(), reason="`make test-slow` builds its environment")
def test_three_steps_equal_its_own_and_it_reads_the_examples_head(tmp_path):
    tiny().save_pretrained(tmp_path / "target")
    target = specfx.Speculator(tmp_path / "target", eager=True)._pair.target.model
    Head(target, (0, 1, 2), torch.arange(0, 97, 2), inner=40).save(tmp_path / "distilled")
    done = subprocess.run(
        [PYTHON, Path(__file__).with_name("by_speculators.py"), tmp_path],
        env=os.environ | {"TORCHDYNAMO_DISABLE": "1", "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr

    prompt, theirs, confidences = torch.load(tmp_path / "logits.pt")
    assert len(theirs) == 21
    for name, logits in theirs.items():
        speculator = specfx.Speculator(target, tmp_path / name, eager=True)
        assert speculator.wiring.layout == "speculators"
        assert logits[logits.isfinite()].std() > 0.5, name
        walks = []
        with mock.patch.object(walk, "Walk", lambda *each, to=walks: to.append(each) or each):
            assert_same_logits(speculator.draft_logits(prompt, len(logits)), logits.double())
        if (expected := confidences.get(name)) is not None:
            torch.testing.assert_close(torch.cat([each[2] for each in walks]), expected)
