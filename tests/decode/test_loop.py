"""The loop's parts: the cache, the drafters' own logits, taps and agreement between ranks."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import specfx
from specfx.decode.draft_length import FixedLength
from specfx.decode.drafters.cached import DrafterConfig
from specfx.decode.drafters.model import ModelDrafter
from specfx.decode.drafters.ngram import NgramDrafter
from specfx.decode.loop import Loop
from specfx.decode.sequence import SeqState
from specfx.decode.steps.runner import ModelRunner
from specfx.options import parse_options
from tests.support.models import VOCAB, noisy_copy, plain_decoding, random_prompt, tiny

pytestmark = pytest.mark.usefixtures("no_grad")
EAGER = parse_options({"eager": True})


def decode(loop, prompts, count):
    sequences = [SeqState(list(p), len(p) + count) for p in prompts]
    list(loop.run(sequences))
    return [s.tokens[len(p) :] for s, p in zip(sequences, prompts, strict=True)]


def model_drafter(model, kind=ModelDrafter):
    return kind(ModelRunner(model, EAGER), DrafterConfig(256, VOCAB, relative_cost=1))


@pytest.mark.parametrize("lowering", ["cpu", "reference"])
def test_a_steps_allocations_do_not_depend_on_the_capacity(lowering):
    runner = ModelRunner(tiny(num_hidden_layers=1), parse_options({"lowering": lowering}))
    runner.warm_up()
    allocated = []
    for capacity in (16, 500_000):
        cache = runner.new_cache([capacity, capacity])
        address = cache.memory[0][0].data_ptr()
        runner.run(cache, [0, 1], [2, 3], torch.arange(5), keep=[4])
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
            runner.run(cache, [0, 1], [2, 3], torch.arange(5), keep=[4])
        allocated.append(sum(max(0, event.self_cpu_memory_usage) for event in recording.events()))
        assert (cache.lengths, cache.memory[0][0].data_ptr()) == ({0: 4, 1: 6}, address)
    assert 0 < allocated[0] == allocated[1]


class Scripted(FixedLength):
    """Drafts, pauses, and drafts again."""

    def choose(self, batch):
        self.length += 1
        return [3, 3, 0, 0, 0, 2, 0, 4][self.length % 8]


def test_draft_logits_match_a_fresh_run_after_rejections_and_pauses():
    target = tiny(dtype=torch.float64)
    small, checked = noisy_copy(target, 0.02), []

    class Checked(ModelDrafter):
        def _catch_up(self, sequences):
            logits = super()._catch_up(sequences)
            fresh = [small(torch.tensor([s.tokens])).logits[0, -1] for s in sequences]
            torch.testing.assert_close(logits, torch.stack(fresh), rtol=1e-5, atol=1e-5)
            checked.append(len(sequences))
            return logits

        def propose(self, sequences, limits, early_stop):
            proposal = super().propose(sequences, limits, early_stop)
            for sequence, row, count in zip(
                sequences, proposal.tokens, proposal.counts, strict=True
            ):
                assert not count or row[:count].tolist() == plain_decoding(
                    small, sequence.tokens, count
                )
            return proposal

    prompts = [random_prompt(3), random_prompt(11)]
    loop = Loop(ModelRunner(target, EAGER), model_drafter(small, Checked), Scripted(0))
    assert decode(loop, prompts, 30) == [plain_decoding(target, prompt, 30) for prompt in prompts]
    assert len(checked) > 5
    assert 0 < loop.stats.num_accepted_tokens < loop.stats.num_draft_tokens


def test_a_length_of_zero_never_calls_or_compiles_the_drafter(new_reports):
    target, calls = tiny(), []
    drafter = copy.deepcopy(target)
    speculator = specfx.Speculator(target, drafter, 0, eager=True, draft_options={"eager": False})
    drafter.register_forward_pre_hook(lambda *_: calls.append("draft"))
    target.register_forward_pre_hook(
        lambda _, __, k: calls.append(k["input_ids"].shape[1]), with_kwargs=True
    )
    assert speculator.generate([random_prompt(7)], 5).stats.num_drafts == 0
    assert (calls, new_reports()) == ([7, 1, 1, 1, 1], [])


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4, 5, 9, 1, 2], [3, 4, 5]),
        ([7, 1, 2, 3, 0, 0, 8, 1, 2, 4, 7, 1, 2], [3, 0, 0]),  # the longest match wins
        ([1, 2, 3, 0, 1, 2, 4, 5, 1, 2], [4, 5, 1]),  # then the latest
        ([5, 6, 5, 6], [5, 6, 5]),
        ([1, 2, 3, 2], []),
        ([1], []),
    ],
)
def test_ngram_lookup(tokens, expected):
    drafter, sequence = NgramDrafter(), SeqState([], 99)
    drafter.admit(sequence)
    for token in tokens:
        sequence.tokens.append(token)
        proposal = drafter.propose([sequence], [3])
    assert (proposal.counts, proposal.tokens.tolist()) == ([len(expected)], [expected])


@pytest.mark.parametrize(("matched", "drafted"), [(2, 3), (3, 5), (11, 21), (40, 64)])
def test_an_ngram_draft_grows_with_its_match(matched, drafted):
    """A later match that is one token shorter loses, and another request's text is not searched."""
    text, end = [*range(100, 300)], [*range(150 - matched, 150)]
    own, other = SeqState([*text, *end[1:][-30:], 0, 1, *end], 999), SeqState([7, *end], 999, row=1)
    drafter = NgramDrafter()
    drafter.admit(own)
    drafter.admit(other)
    proposal = drafter.propose([own, other], [64, 64])
    assert (proposal.counts, proposal.tokens[0].tolist()) == ([drafted, 0], text[50:][:drafted])


def test_a_drafter_gets_the_tapped_states_of_the_kept_tokens(new_reports):
    target, seen = tiny(), {0: [], 1: []}

    class Tapping(ModelDrafter):
        taps = (0, 1)

        def observe(self, sequences, states):
            super().observe(sequences, states)
            for sequence, rows in zip(sequences, states, strict=True):
                seen[sequence.row].append(rows)

    runner = ModelRunner(target, parse_options({}), Tapping.taps)
    runner.warm_up()
    prompts = [random_prompt(3), random_prompt(8)]
    answers = decode(
        Loop(runner, model_drafter(noisy_copy(target), Tapping), FixedLength(3)), prompts, 15
    )
    for row, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        whole = target(
            torch.tensor([prompt + answer[:-1]]), output_hidden_states=True
        ).hidden_states
        torch.testing.assert_close(
            torch.cat(seen[row]), torch.stack(whole[:2], dim=2)[0], rtol=1e-4, atol=1e-4
        )
    assert len(new_reports()) == 1


class ThreadRanks:
    def __init__(self, rank, board, barrier):
        self.rank, self.board, self.barrier = rank, board, barrier

    def all_gather_object(self, values):
        self.board[self.rank] = values
        self.barrier.wait()
        gathered = list(self.board)
        self.barrier.wait()
        return gathered

    def all_reduce_min(self, values):
        return [min(column) for column in zip(*self.all_gather_object(values), strict=True)]

    def broadcast(self, values):
        return self.all_gather_object(values)[0]

    broadcast_tensor = broadcast


def test_ranks_that_would_choose_differently_stay_in_step():
    targets, prompts = [tiny(), noisy_copy(tiny(), 0.02)], [random_prompt(4), random_prompt(9)]
    board, barrier = [None, None], threading.Barrier(2, timeout=60)
    loops = [
        Loop(
            ModelRunner(target, EAGER),
            model_drafter(noisy_copy(targets[0])),
            [FixedLength(4), Scripted(0)][rank],
            ranks=ThreadRanks(rank, board, barrier),
        )
        for rank, target in enumerate(targets)
    ]
    with ThreadPoolExecutor(2) as pool:
        answers = list(pool.map(lambda loop: decode(loop, prompts, 20), loops))
    assert answers == [[plain_decoding(targets[0], prompt, 20) for prompt in prompts]] * 2
    assert loops[0].stats.num_draft_tokens == loops[1].stats.num_draft_tokens > 0
