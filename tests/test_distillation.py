"""The example that distils a head, on a tiny checkpoint."""

import re

import distil_eagle3
import pytest


@pytest.mark.slow
def test_its_head_is_accepted_and_leaves_the_text_as_it_was(checkpoints, tmp_path, capsys):
    sizes = ["--answers", "64", "--length", "110", "--epochs", "10", "--vocabulary", "200"]
    distil_eagle3.main([str(checkpoints / "target"), "--out", str(tmp_path), *sizes])
    out = capsys.readouterr().out
    assert "embed_tokens: borrowed, since the drafter's was identical" in out
    assert out.count("same text: True") == 3
    assert float(re.search(r"2 draft tokens: .*by position \[([\d.]+)", out)[1]) > 0.15
