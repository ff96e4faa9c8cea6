"""EAGLE, EAGLE-3, MTP and DFlash heads, by their draft logits: the text would hide any fault."""

import gc
import weakref

import pytest
import torch

import specfx
from specfx.decode.draft_length import FixedLength
from tests.support.aten_work import declined_unexpectedly
from tests.support.head_pairs import HEADS, MTP, pair_of
from tests.support.heads import (
    Eagle3,
    assert_same_logits,
    checking_every_round,
)
from tests.support.models import plain_decoding, random_prompt, sweep_of, tiny
from tests.support.stored import without_dynamo

pytestmark = pytest.mark.usefixtures("no_grad")

PROMPTS = [random_prompt(9), random_prompt(1), random_prompt(4)]


class Changing(FixedLength):
    def choose(self, batch):
        self.length += 1
        return [3, 3, 0, 0, 0, 1, 0, 4][self.length % 8]


def decode_with_pauses(speculator, target, head, count=12):
    rounds = checking_every_round(speculator, head, target)
    speculator._pair._auto = Changing(0)
    result = speculator.generate(PROMPTS, count)
    assert result.tokens == [plain_decoding(target, prompt, count) for prompt in PROMPTS]
    assert len(rounds) >= 3


@pytest.mark.parametrize("name", [*HEADS, *MTP])
def test_three_steps_and_then_every_round_equal_the_reference(name, tmp_path):
    target, head, arguments = pair_of(name, tmp_path)
    speculator = specfx.Speculator(*arguments, eager=True)
    assert speculator.wiring.kind == (name.split()[0] if name in HEADS else "mtp")
    assert speculator.wiring.taps == head.taps
    assert_same_logits(
        speculator.draft_logits(PROMPTS[0]), head.draft_logits(target, PROMPTS[0], 3)
    )
    decode_with_pauses(speculator, target, head)


def test_a_chain_ends_where_its_judge_says(tmp_path):
    class Impatient:
        def wants_more(self, places, confidences):
            asked.append(confidences)
            return len(asked) % 2

    target, head, arguments = pair_of("eagle3", tmp_path)
    speculator, asked = specfx.Speculator(*arguments, eager=True), []
    rounds = checking_every_round(speculator, head, target)
    speculator._pair._auto = FixedLength(5, early_stop=Impatient())
    assert speculator.generate(PROMPTS[:1], 12).tokens == [plain_decoding(target, PROMPTS[0], 12)]
    assert rounds[:3] == [[2]] * 3


@pytest.mark.parametrize("name", ["eagle3", "dflash", "deepseek, three modules"])
def test_accepted_entries_are_made_anew_from_the_targets_states(name, tmp_path):
    """Random heads are never accepted, so here the right tokens take the drafts' place."""
    target, head, arguments = pair_of(name, tmp_path)
    speculator = specfx.Speculator(*arguments, 3, eager=True)
    rounds, texts = (
        checking_every_round(speculator, head, target),
        [p + plain_decoding(target, p, 16) for p in PROMPTS],
    )
    checked = speculator._pair.drafter.propose

    def lucky(sequences, limits, early_stop):
        proposal = checked(sequences, limits, early_stop)
        for row, sequence, limit in zip(proposal.tokens, sequences, limits, strict=True):
            right = texts[sequence.row][len(sequence.tokens) :][
                : min(limit, (len(rounds) + sequence.row) % 4)
            ]
            row[: len(right)] = torch.tensor(right)
        return proposal

    speculator._pair.drafter.propose = lucky
    result = speculator.generate(PROMPTS, 16)
    assert [p + new for p, new in zip(PROMPTS, result.tokens, strict=True)] == texts
    assert [count > 0 for count in result.stats.num_accepted_by_position] == [True] * 3


COMPILED = {  # the graphs of the drafter, and whether they are MoE
    "eagle3 with a reduced vocabulary": [False, False],
    "dflash with a window": [False],
    "dflash with a mask embedding, scaled values and interleaved RoPE": [False],
    "eagle": [False],
    "deepseek": [True, True],  # a copy in its attention makes torch trace one token apart
}


@pytest.mark.parametrize("name", sweep_of(COMPILED, "eagle3 with a reduced vocabulary"))
def test_compiled_each_model_has_whole_graphs_on_the_kernels(name, tmp_path, new_reports):
    target, head, arguments = pair_of(name, tmp_path)
    speculator = specfx.Speculator(*arguments, draft_options={"on_error": "raise"})
    decode_with_pauses(speculator, target, head)
    speculator.draft_logits(PROMPTS[0])
    ours, *drafts = new_reports()
    assert [(r.role, r.is_moe) for r in drafts] == [("draft", each) for each in COMPILED[name]]
    for report in (ours, *drafts):
        assert (report.lowering, declined_unexpectedly(report, name)) == ("cpu", ())
        rope = "interleaved_rope" if "interleaved" in name and report is not ours else "rope"
        assert {rope, "linear"} < report.kernels.keys() or name == "deepseek"
    assert not any(module._forward_hooks for module in speculator._pair.target.model.modules())

    for model in (target, speculator._pair.target.model):  # the graphs read the target's own table
        model.model.embed_tokens.weight.mul_(2)
    assert_same_logits(
        speculator.draft_logits(PROMPTS[0]), head.draft_logits(target, PROMPTS[0], 3)
    )
    assert len(new_reports()) == 1 + len(drafts)

    with without_dynamo():  # a second start finds all of these graphs stored
        again = specfx.Speculator(
            speculator._pair.target.model, arguments[1], draft_options={"on_error": "raise"}
        )
        decode_with_pauses(again, target, head)


def test_a_prompt_that_goes_through_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr("specfx.decode.steps.runner.MAX_STEP_TOKENS", 3)
    target, head, arguments = pair_of("eagle3", tmp_path)
    decode_with_pauses(specfx.Speculator(*arguments, eager=True), target, head)


@pytest.mark.parametrize("acceptance", ["match", "rejection", "block"])
@pytest.mark.parametrize("name", ["eagle3", "dflash"])
def test_a_token_that_the_head_lacks_still_comes_at_its_own_rate(name, acceptance, tmp_path):
    target, _, arguments = pair_of(f"{name} with a reduced vocabulary", tmp_path)
    speculator = specfx.Speculator(
        *arguments, 2, acceptance=acceptance, eager=True, max_batch_size=300
    )
    prompt, settings = PROMPTS[2], {"temperature": 3.0, "logit_bias": {1: 9.0, 2: 9.0}}
    result = speculator.generate([prompt] * 300, 4, seed=list(range(300)), **settings)
    plain = specfx.Speculator(target, eager=True, max_batch_size=300)
    expected = plain.generate([prompt] * 300, 4, seed=list(range(300)), **settings).tokens
    assert result.stats.num_accepted_tokens > 20
    assert (result.tokens == expected) == (acceptance == "match")
    counts = [sum(row[1:].count(2) for row in rows) for rows in (result.tokens, expected)]
    assert abs(counts[0] - counts[1]) < 4 * sum(counts) ** 0.5 < counts[1]


def test_limits_of_the_head_are_kept_and_noted(tmp_path):
    target, _, arguments = pair_of("dflash", tmp_path)
    result = specfx.Speculator(*arguments, 9, draft_max_len=16, eager=True).generate(PROMPTS, 20)
    assert result.tokens == [plain_decoding(target, prompt, 20) for prompt in PROMPTS]
    assert len(result.stats.num_accepted_by_position) == 4
    assert result.stats.notes[:2] == [
        "no drafts beyond the drafter's limit of 16 tokens",
        "the drafter's block holds 4 draft tokens",
    ]


def test_a_head_follows_its_target_to_another_dtype_and_frees_the_old_one(tmp_path):
    target, head, arguments = pair_of("eagle3", tmp_path)
    speculator = specfx.Speculator(*arguments, eager=True)
    old = weakref.ref(speculator.draft_model)
    arguments[0].double()
    logits = speculator.draft_logits(PROMPTS[0])
    assert_same_logits(logits, head.draft_logits(target, PROMPTS[0], 3))
    gc.collect()
    assert (logits.dtype, old()) == (torch.float64, None)


def test_a_head_follows_weights_that_replace_the_targets(tmp_path):
    _, head, arguments = pair_of("eagle3", tmp_path)
    speculator, other = specfx.Speculator(*arguments, eager=True), tiny(seed=5)
    arguments[0].load_state_dict(other.state_dict(), assign=True)
    assert_same_logits(speculator.draft_logits(PROMPTS[0]), head.draft_logits(other, PROMPTS[0], 3))


def test_draft_max_len_takes_a_head_beyond_its_own_limit(tmp_path):
    folder = Eagle3().changed(max_position_embeddings=5).save(tmp_path)
    for limit in (None, 50):
        speculator = specfx.Speculator(tiny(), folder, 2, draft_max_len=limit, eager=True)
        assert bool(speculator.generate(PROMPTS[:1], 4).stats.num_drafts) == bool(limit)


def test_a_head_drafts_as_far_as_its_scaled_rope_reaches(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 5}
    folder = Eagle3().changed(max_position_embeddings=5, rope_scaling=yarn).save(tmp_path)
    stats = specfx.Speculator(tiny(), folder, 2, eager=True).generate(PROMPTS[:1], 16).stats
    assert stats.num_drafts
    assert stats.notes[0] == "no drafts beyond the drafter's limit of 20 tokens"


def test_draft_logits_of_a_model_and_what_is_refused():
    target = tiny()
    speculator = specfx.Speculator(target, target, eager=True)
    text = PROMPTS[0] + plain_decoding(target, PROMPTS[0], 2)
    assert_same_logits(
        speculator.draft_logits(PROMPTS[0]), target(torch.tensor([text])).logits[0, -3:].double()
    )
    with pytest.raises(specfx.ArgumentError, match="must have 2 to 253 tokens, not 1"):
        speculator.draft_logits([1])
    with pytest.raises(specfx.ArgumentError, match="only a drafter that is a model or a head"):
        specfx.Speculator(target, "ngram", eager=True).draft_logits([1, 2])
