"""Rows are handed on as answers end, and no answer depends on its company."""

import pytest
import torch

import specfx
from tests.support.families import model_of
from tests.support.models import noisy_copy, plain_decoding, random_prompt, tiny

pytestmark = pytest.mark.usefixtures("no_grad")
PROMPTS = [random_prompt(length) for length in (3, 40, 1, 17, 9, 25, 2)]
LIMITS = [30, 2, 9, 1, 14, 5, 0]


def steps_of(speculator):
    """For each of the target's steps, each row's count of tokens."""
    steps, target = [], speculator._pair.target
    run = target.run
    target.run = lambda cache, rows, counts, *rest, **more: (
        steps.append(dict(zip(rows, counts, strict=True)))
        or run(cache, rows, counts, *rest, **more)
    )
    return steps


def test_a_finished_row_goes_to_a_waiting_prompt_which_is_read_in_pieces(short_steps):
    speculator = specfx.Speculator(tiny(), eager=True, max_batch_size=2, reuse=False)
    steps = steps_of(speculator)
    speculator.generate([random_prompt(3), random_prompt(2), random_prompt(15)], [7, 2, 2])
    assert steps == [
        {0: 3, 1: 2},
        {0: 1, 1: 1},
        *({0: 1, 1: piece} for piece in (6, 6, 3)),
        {0: 1, 1: 1},
        {0: 1},
    ]


@pytest.mark.parametrize("case", ["llama", "qwen3_5_text", "gpt_oss"])
def test_each_answer_is_transformers_own(case, short_steps):
    model = model_of(case)
    speculator = specfx.Speculator(model, noisy_copy(model), 3, eager=True, max_batch_size=3)
    result = speculator.generate(PROMPTS, LIMITS, eos_token_id=None)
    pairs = zip(PROMPTS, LIMITS, strict=True)
    assert result.tokens == [plain_decoding(model, p, n) if n else [] for p, n in pairs]
    assert 0 < result.stats.num_accepted_tokens < result.stats.num_draft_tokens


@pytest.mark.parametrize("acceptance", ["match", "block"])
def test_not_a_bit_depends_on_the_company(acceptance):
    target = tiny(dtype=torch.bfloat16, num_hidden_layers=1)
    speculator = specfx.Speculator(
        target, noisy_copy(target), 3, acceptance=acceptance, max_batch_size=3
    )
    settings = {"temperature": 0.9, "seed": 4, "logprobs": 3}
    together = speculator.generate(PROMPTS, LIMITS, **settings)
    speculator.reuse = False
    alone = [speculator.generate([p], n, **settings) for p, n in zip(PROMPTS, LIMITS, strict=True)]
    assert together.tokens == [each.tokens[0] for each in alone]
    assert together.logprobs == [each.logprobs[0] for each in alone]


def test_a_limit_that_is_not_reached_takes_no_memory():
    model, sizes = tiny(max_position_embeddings=1 << 24), []
    speculator = specfx.Speculator(model, noisy_copy(model), 2, eager=True)
    for limit in (4, 1 << 23):
        stops = [plain_decoding(model, prompt, 3)[-1] for prompt in PROMPTS]
        speculator.generate(
            PROMPTS,
            limit,
            eos_token_id=stops,
            on_chunk=lambda _: sizes.append(speculator.kept_bytes),
        )
    assert 0 < max(sizes) < 2e6
