"""Route a model's convolutions and recurrences to specfx's ops.

transformers gives those functions names, under which the `kernels` package may replace them for one
module. `kernelize` would also undo the user's own replacements, and outlast a step. So this file
does to the same objects what `kernelize` does, and then puts back what was there.
"""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from specfx.decode.steps.step import Step
from specfx.errors import SpecfxError
from specfx.ir import ops

_NO_LIMIT = 0.0, float("inf")


def _convolution(
    step: Step,
    conv1d: Any,
    hidden_states: Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    with_silu = activation in ("silu", "swish")
    x = hidden_states[0].t().to(conv1d.weight.dtype)
    out = step.advance(ops.short_conv, [x], [conv1d.weight[:, 0], conv1d.bias, dilation, with_silu])
    out = out if with_silu or activation is None else ACT2FN[activation](out)
    return out.to(hidden_states.dtype).t()[None]


def _delta_rule(
    step: Step,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 0,
    initial_state: None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    by_token = [value[0], query[0], key[0], g[0] if g.ndim == 4 else g[0, ..., None], beta[0]]
    return step.advance(ops.delta_rule, by_token, [use_qk_l2norm_in_kernel])[None], None


def _mamba2_scan(
    step: Step,
    module: Any,
    hidden_states: Tensor,
    B: Tensor,
    C: Tensor,
    dt: Tensor,
    cache: Any,
    **_: Any,
) -> Tensor:
    x = hidden_states[0].unflatten(1, (module.num_heads, module.head_dim))
    query, key = (y[0].unflatten(1, (module.n_groups, module.ssm_state_size)) for y in (C, B))
    others = [module.dt_bias[:, None], module.A_log[:, None, None], module.D[:, None]]
    others += [float(limit) for limit in module.time_step_limit]  # torch 2.11 traces no `map` here
    out = step.advance(ops.selective_scan, [x, query, key, dt[0, ..., None]], others)
    return out.flatten(1)[None]


def _mamba_scan(
    step: Step,
    module: Any,
    hidden_states: Tensor,
    time_step: Tensor,
    B: Tensor,
    C: Tensor,
    gate: Tensor,
    cache: Any,
    **_: Any,
) -> Tensor:
    """All channels are one head."""
    x, steps, gate, bias = hidden_states[0].t(), time_step[0].t(), gate[0].t(), module.dt_proj.bias
    by_token = [each[:, None] for each in (x, C[0], B[0], steps)]
    others = [None if bias is None else bias[None], module.A_log.t()[None], module.D[None]]
    out = step.advance(ops.selective_scan, by_token, [*others, *_NO_LIMIT])
    return (out[:, 0] * F.silu(gate)).t()[None]


# The functions for a single token are never called, since specfx's cache shows a model no state.
STAND_INS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": _convolution,
    "chunk_gated_delta_rule": _delta_rule,
    "chunk_kda": _delta_rule,
    "mamba2_scan_forward": _mamba2_scan,
    "mamba_scan_forward": _mamba_scan,
}


def mixers_in(modules: Iterable[nn.Module]) -> list[Any]:
    """The objects that stand for those functions in these modules."""
    slots = (each for module in modules for each in vars(module).get("_kernel_funcs", {}).values())
    return [slot for slot in slots if slot.kernel_layer_name in STAND_INS]


def check_mixers(mixers: Iterable[Any]) -> None:
    """A function of one of those names that takes a further argument may compute something else."""
    kind: Any
    for kind in dict.fromkeys(map(type, mixers)):
        name = kind.kernel_layer_name
        theirs, ours = (inspect.signature(f).parameters for f in (kind.forward, STAND_INS[name]))
        for argument in [*theirs.values()][1:]:
            if argument.name not in ours and argument.kind is not argument.VAR_KEYWORD:
                raise SpecfxError(f"its {name} takes `{argument.name}`, which specfx's does not")


def stand_ins_for(mixers: Iterable[Any]) -> dict[Any, Callable[..., Any]]:
    return {mixer: STAND_INS[mixer.kernel_layer_name] for mixer in mixers}
