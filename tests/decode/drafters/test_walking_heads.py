"""DSpark and DFlash2 in the loop. `test_speculators_package.py` compares their logits."""

import pytest
import torch

import specfx
from specfx.decode.confidence import Calibration, EarlyStop
from specfx.decode.sequence import SeqState
from tests.support.checks import check
from tests.support.heads import WIDTH, DFlash, assert_same_logits, matrix
from tests.support.models import VOCAB, plain_decoding, random_prompt, tiny

pytestmark = pytest.mark.usefixtures("no_grad")
PROMPTS, RANK = [random_prompt(9), random_prompt(2)], 8


def dspark(confidence=0.0):
    """In SpecForge's format."""
    head = DFlash()
    head.config["architectures"] = ["DSparkDraftModel"]
    head.config["dflash_config"] |= {"markov_rank": RANK, "sample_from_anchor": False}
    head.tensors |= {f"markov_head.markov_w{n}.weight": matrix(VOCAB, RANK) for n in (1, 2)}
    head.tensors["confidence_head.proj.weight"] = torch.zeros(1, WIDTH)
    head.tensors["confidence_head.proj.bias"] = torch.tensor([confidence])
    return head


def dflash2():
    """In z-lab's format."""
    head = DFlash()
    head.config["architectures"] = ["DFlash2DraftModel"]
    head.config["dflash_config"] |= {"selector_rank": RANK}
    for layer in range(head.config["num_hidden_layers"]):
        for part in (f"layers.{layer}.{name}_conv" for name in ("attention", "mlp")):
            head.tensors[f"{part}.base_kernel"] = torch.rand(2, 2, WIDTH)
            head.tensors[f"{part}.kernel_projection.weight"] = matrix(4 * WIDTH // 16, WIDTH)
    for name in ("predecessor", "successor"):
        head.tensors[f"candidate_selector.{name}_codebook"] = matrix(VOCAB, RANK)
    head.tensors["candidate_selector.hidden_projection.weight"] = matrix(RANK, WIDTH)
    return head


@pytest.mark.parametrize("eager", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("make", [dspark, dflash2])
def test_a_batch_gets_the_targets_tokens(make, eager, tmp_path):
    target, folder = tiny(), make().save(tmp_path)
    speculator = specfx.Speculator(target, folder, 3, eager=eager)
    assert speculator.wiring.kind == make.__name__
    out = speculator.generate(PROMPTS, [9, 4])
    assert out.tokens == [
        plain_decoding(target, p, n) for p, n in zip(PROMPTS, (9, 4), strict=True)
    ]
    assert out.stats.num_draft_tokens > out.stats.num_drafts
    in_eager_mode = specfx.Speculator(target, folder, eager=True).draft_logits(PROMPTS[0])
    assert_same_logits(speculator.draft_logits(PROMPTS[0]), in_eager_mode.double())


def test_dsparks_bias_follows_the_token_before_each_draft(tmp_path):
    target, head = tiny(), dspark()
    logits = specfx.Speculator(target, head.save(tmp_path), eager=True).draft_logits(PROMPTS[0])
    previous = [PROMPTS[0][-1], *logits.argmax(-1)[:-1].tolist()]
    first, second = (head.tensors[f"markov_head.markov_w{n}.weight"].double() for n in (1, 2))
    assert_same_logits(
        logits, head.draft_logits(target, PROMPTS[0], 3) + first[previous] @ second.T
    )


@pytest.mark.parametrize(("confidence", "drafted"), [(6.0, 3), (-6.0, 1)])
def test_dsparks_confidence_ends_its_draft(confidence, drafted, tmp_path):
    pair = specfx.Speculator(tiny(), dspark(confidence).save(tmp_path), eager=True)._pair
    sequence = SeqState(PROMPTS[0], 99)
    with torch.inference_mode():
        pair.drafter.start(pair.target.new_cache([]), 3)
        pair.drafter.admit(sequence)
        pair.drafter.observe([sequence], [pair.target.states_of(PROMPTS[0][:-1])])
        early_stop = EarlyStop(Calibration(), 0.6, [1.0, 1.4, 1.8, 2.2], 1)
        assert pair.drafter.propose([sequence], [3], early_stop).counts == [drafted]


@pytest.mark.slow
@pytest.mark.parametrize("make", [dspark, dflash2])
def test_check_compares_the_walk_too(make, tmp_path):
    results = check(tiny(), make().save(tmp_path))
    assert not [each for each in results.correctness if each.verdict == "fault"]
    assert "drafter graph 2: lower" in [each.topic for each in results.correctness]
