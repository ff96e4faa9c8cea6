"""The example that distils a head, on a tiny checkpoint."""

import re

import distil_eagle3
import pytest
from models import byte_tokenizer, tiny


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
