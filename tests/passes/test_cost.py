"""`"auto"` picks sequence parallelism and the experts' method by the cost model."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import specfx
from specfx.cli.dump.inspection import Inspection
from specfx.ir.machines import H100, ONE_HOST
from specfx.lowering.base import Lowering
from tests.support.blocks import assert_close
from tests.support.cluster import on_ranks, same_everywhere
from tests.support.models import VOCAB, tiny
from tests.support.ranks import as_if_on_several_hosts, group_of_its_own

SIZES = {"num_hidden_layers": 1, "hidden_size": 1024, "num_attention_heads": 16}


def report_on(machine, path, ranks):
    with mock.patch.object(Lowering, "machine", machine):
        asked = {"tokens": [1], "sequences": 1, "context": 1, "speeds": {}}
        settings = ranks, None, "auto", None, False, {"lowering": "reference"}, None, None
        Inspection(lambda _: None, str(path), None, *settings, asked=asked).run()
    return specfx.reports()[-1]


@pytest.mark.slow
def test_the_thresholds_follow_the_link(tmp_path):
    config = tiny("qwen3_moe", **SIZES, num_key_value_heads=16, num_experts=16).config
    config.to_json_file(path := tmp_path / "config.json")
    near, far = (report_on(replace(H100, latency=t), path, 16) for t in (1e-6, 1e-4))
    assert 1 < near.sp_min_tokens < far.sp_min_tokens
    # Sending each token to two ranks of sixteen pays early where bytes are dear.
    thin = report_on(replace(H100, link_bandwidth=1e9), path, 16)
    assert thin.moe_comm["all_to_all"] < near.moe_comm["all_to_all"]
    # Where all ranks read one message, sorting the tokens saves nothing.
    assert "all_to_all" not in report_on(ONE_HOST, path, 16).moe_comm


@pytest.mark.slow
@on_ranks(2, 3)
def test_ranks_with_uneven_slices_pick_alike():
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 6, "num_hidden_layers": 1}
    ids = torch.randint(VOCAB, (1, 5))
    torch._dynamo.mark_dynamic(ids, 1)
    for mesh in (dist.group.WORLD, as_if_on_several_hosts().handle):
        whole = tiny("qwen2_moe", num_experts=5, shared_expert_intermediate_size=41, **sizes)
        expected = whole(ids).logits
        assert_close(
            specfx.compile(specfx.shard(whole, mesh))(ids, use_cache=False).logits, expected
        )
        report = specfx.reports()[-1]
        assert report.sp_min_tokens > 5
        assert same_everywhere((report.sp_min_tokens, report.moe_comm))


@on_ranks(2)
def test_a_threshold_depends_neither_on_the_traced_size_nor_on_whether_the_ranks_have_met():
    """Or a rank that compiles again by itself would choose otherwise than the rest."""
    group, weight, found = group_of_its_own().handle, torch.ones(4096), set()

    def block(x, weight):
        dist.all_reduce(x := x.clone(), group=group)
        return F.rms_norm(x, weight.shape, weight)

    for count, is_dynamic in ((1, False), (5, True), (300, False), (7, True)):
        torch.compiler.reset()
        x = torch.randn(count, 4096)
        if is_dynamic:
            torch._dynamo.mark_dynamic(x, 0)
        options = {"replicated": ["weight"]}
        compiled = torch.compile(block, backend="specfx", dynamic=False, options=options)
        assert_close(compiled(x, weight), block(x, weight))
        found.add(specfx.reports()[-1].sp_min_tokens)
    assert found == {512}
