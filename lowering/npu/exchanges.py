"""How tokens reach their experts on each generation of chip. The rule is vllm-ascend's."""

from collections.abc import Sequence

from torch.fx import Node

from specfx.ir.comm.expert_exchange import most_choices
from specfx.ir.comm.groups import Group
from specfx.ir.graph import arguments_of, operands_of, static_int, value_of
from specfx.ir.report import Declined, PassRecord
from specfx.lowering.npu import limits, vendor
from specfx.lowering.npu.chips import Chip

_SPARE_BYTES = 10 << 20


def methods_on(
    chip: Chip,
    asked: str,
    layers: Sequence[Node],
    group: Group,
    record: PassRecord,
    refusal: str | None,
) -> dict[str, int]:
    """Each method, and the token count from which it runs. `refusal` is the experts' kernel's."""
    if asked not in ("auto", "mc2"):
        return {asked: 0}
    sends_less = chip.name == "A3" or (
        chip.name == "A5" and group.size > most_choices(layers, group)
    )
    beyond = "all_to_all" if sends_less else "all_gather"
    if reason := next(filter(None, (_refusal(layer, group, chip) for layer in layers)), refusal):
        decline = record.declined.append if asked == "auto" else record.decline_loudly
        decline(Declined("MC2", f"{reason}, so the tokens go by {beyond}"))
        return {beyond: 0}
    rows = min(_most_rows(layer, chip) for layer in layers)
    return {"mc2": 0, beyond: rows * group.size + 1}


def _refusal(layer: Node, group: Group, chip: Chip) -> str | None:
    if chip.mc2 is None:
        return f"a {chip.name} has no such kernel"
    x, ids, experts = value_of(operands_of(layer, ("x", "ids", "num_experts")))
    experts = static_int(experts)
    if experts is None or limits.chosen_among(arguments_of(layer)["ids"]) != experts:
        return "the router is not recognised, and might give an id twice or one out of range"
    if experts % group.size:
        return f"{experts} experts do not divide among {group.size} ranks"
    reason = (
        limits.not_in_halves(x)
        or limits.outside(group.size, chip.mc2.ranks, f"ranks of the {chip.name}")
        or limits.outside(x.shape[1], chip.mc2.features, "features")
        or limits.outside(ids.shape[1], range(1, 17), "choices")
        or limits.outside(experts, range(1, 1025), "experts")
        or limits.outside(
            experts // group.size, range(1, chip.mc2.max_held + 1), "experts on a rank"
        )
    )
    if not reason and _most_rows(layer, chip) < 1:
        return "HCCL_BUFFSIZE has no room for one token from each rank"
    return reason


def _most_rows(layer: Node, chip: Chip) -> int:
    """On each rank. The buffer must hold, twice, what comes if every token chose every expert."""
    assert chip.mc2 is not None
    x, ids, experts = value_of(operands_of(layer, ("x", "ids", "num_experts")))
    row_bytes = -(-(2 * int(x.shape[1]) + 96) // 512) * 512
    each = 2 * (int(experts) + int(ids.shape[1]) + 1) * row_bytes
    return min(chip.mc2.max_rows, (vendor.buffer_bytes() - _SPARE_BYTES) // each)
