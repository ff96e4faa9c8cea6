"""A dense drafter under an MoE target, fed its hidden states, with sequence parallelism on."""

import re

import founding_bug
import pytest
import torch
import torch.distributed as dist
from torch import nn

import specfx
from specfx.decode.steps.runner import ModelRunner
from specfx.options import parse_options
from tests.support.blocks import HIDDEN, Mlp, WrittenNorm, assert_close, whole_and_sliced
from tests.support.cluster import each_size, on_ranks
from tests.support.models import VOCAB, random_prompt, tiny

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


@pytest.mark.slow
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


@pytest.fixture(scope="module")
def trained_pair(tmp_path_factory):
    founding_bug.train_pair(folder := tmp_path_factory.mktemp("pair"))
    return folder


@pytest.mark.slow
@each_size(2, 4)
def test_a_trained_head_is_accepted_alike_until_the_fault_is_planted(trained_pair, size, capsys):
    results, refusal = founding_bug.compare(trained_pair, size)
    founding_bug.show(results, refusal)
    planted, alone = results.pop(founding_bug.PLANTED), results["one process"]

    def counts(stats):
        return stats.num_drafts, stats.num_draft_tokens, stats.num_accepted_by_position

    assert 2 < alone["stats"].mean_acceptance_length < 3.9
    for name, result in results.items():
        assert_close(result["logits"], alone["logits"])
        assert (result["tokens"], counts(result["stats"])) == (
            alone["tokens"],
            counts(alone["stats"]),
        )
        graphs = [("target", True)] * ("drafter" in name) + [("draft", False)] * 2 * (
            "compiled" in name
        )
        assert [call[:2] for call in result["calls"]] == graphs
        for *_, calls in result["calls"] if "SP on" in name else ():
            assert calls["plain"] == 0 < calls["sequence_parallel"]
        assert "SP on" in name or not any(c.get("sequence_parallel") for *_, c in result["calls"])

    assert planted["tokens"] == alone["tokens"]
    accepted = [each["stats"].mean_acceptance_length - 1 for each in (planted, alone)]
    assert accepted[0] < 0.7 * accepted[1]
    assert re.search(r"founding_bug.py:\d+: .* sums a replicated value", capsys.readouterr().out)
