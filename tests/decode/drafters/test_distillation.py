"""The example that distils a head, on a tiny checkpoint."""

import re

import distil_eagle3
import pytest

from tests.support import STORED
from tests.support.models import byte_tokenizer, tiny


@pytest.mark.slow
def test_its_head_is_accepted_and_leaves_the_text_as_it_was(tmp_path, capsys):
    # A target that can be learnt in seconds: its last token counts most, and its choices are clear.
    target = tiny(vocab_size=256, initializer_range=0.05)
    target.model.embed_tokens.weight.data *= 5
    target.lm_head.weight.data *= 10
    for part in (target, byte_tokenizer()):
        part.save_pretrained(tmp_path / "target")
    sizes = ["--answers", "64", "--length", "110", "--epochs", "25", "--vocabulary", "200"]
    distil_eagle3.main([str(tmp_path / "target"), "--out", str(tmp_path / "head"), *sizes])
    out = capsys.readouterr().out
    assert "embed_tokens: borrowed, since the drafter's was identical" in out
    assert out.count("same text: True") == 3
    assert float(re.search(r"2 draft tokens: .*by position \[([\d.]+)", out)[1]) > 0.15


def test_it_does_not_save_its_head_over_a_model(checkpoints, capsys):
    target = checkpoints / "target"
    with pytest.raises(SystemExit):
        distil_eagle3.main([str(target), "--out", str(target)])
    assert "holds something other than a head" in capsys.readouterr().err
    assert distil_eagle3.may_overwrite(STORED / "head-1" / "head")
