"""A dense drafter under an MoE target, fed its hidden states, with sequence parallelism on."""

import pytest
import torch
import torch.distributed as dist
from blocks import HIDDEN, Mlp, WrittenNorm, assert_close, whole_and_sliced
from cluster import on_ranks
from models import VOCAB, random_prompt, tiny
from torch import nn

import specfx
from specfx.decode.runner import ModelRunner
from specfx.options import parse_options

TAPS = (0, 1, "final")


def mixture():
    return tiny("qwen3_moe", num_experts=4, moe_intermediate_size=32)


class Head(nn.Module):
    """Shaped like EAGLE-3: three tapped states and the next token's embedding, into one layer."""

    def __init__(self):
        super().__init__()
        self.fc, self.embed = nn.Linear(3 * 48, HIDDEN), nn.Embedding(VOCAB, HIDDEN)
        self.first, self.second, self.norm = Mlp(), Mlp(), WrittenNorm()
        self.head = nn.Linear(HIDDEN, VOCAB)

    def forward(self, states, ids):
        hidden = self.fc(states.flatten(1))
        hidden = hidden + self.first(self.norm(hidden) + self.embed(ids)).cumsum(0)
        hidden = hidden + self.second(self.norm(hidden))
        return self.head(self.norm(hidden))


@on_ranks(2, 4)
def test_draft_logits_match_one_rank_and_the_states_are_unchanged():
    whole, forced = mixture(), parse_options({"sequence_parallel": True})
    target = ModelRunner(specfx.shard(mixture(), dist.group.WORLD), forced, TAPS)
    target.warm_up()
    assert specfx.reports()[-1].collectives["reduce_scatter"] == 5
    head, sliced = whole_and_sliced(Head())
    declared = ["states", "fc.*", "norm.*", "head.*", "ids", "embed.*"]
    drafter = specfx.compile(sliced, role="draft", sequence_parallel=True, replicated=declared)

    buffer = torch.empty(8, len(TAPS), 48)
    for count in (8, 5):
        ids = torch.tensor(random_prompt(count))
        buffer[:count] = target.run(target.new_cache([count]), [0], [count], ids, [0]).states
        kept = buffer.clone()
        states = whole(ids[None], output_hidden_states=True).hidden_states
        assert_close(drafter(buffer[:count], ids), head(torch.stack(states, 2)[0], ids))
        assert torch.equal(buffer, kept)
        assert specfx.reports()[-1].calls["plain"] == 0


@pytest.mark.slow
@on_ranks(2)
def test_acceptance_is_equal_with_sequence_parallel_on_and_off():
    def dense_copy():
        """The target without its experts."""
        dense = tiny("qwen3", head_dim=12)
        dense.load_state_dict(mixture().state_dict(), strict=False)
        for layer in dense.model.layers:
            layer.mlp.down_proj.weight.zero_()
        return dense

    results = [
        specfx.Speculator(mixture(), dense_copy(), 3, mesh=dist.group.WORLD, **options).generate(
            [random_prompt(8), random_prompt(5)], 30
        )
        for options in ({"sequence_parallel": True}, {"eager": True})
    ]
    on, off = (
        (r.tokens, r.stats.num_drafts, r.stats.num_draft_tokens, r.stats.num_accepted_by_position)
        for r in results
    )
    assert on == off
    assert results[0].stats.num_accepted_tokens > 0
    assert [report.calls["plain"] for report in specfx.reports()[-2:]] == [0, 0]
