"""The specfx operators. Each is one `define`, beside its reference. Results are contiguous."""

from specfx.ir.ops.attention import CACHES, PAGE, block_attention, cached_attention
from specfx.ir.ops.definition import DEFINITIONS, Op, OpDef, register
from specfx.ir.ops.dense import ACTIVATIONS, gated_mlp, linear
from specfx.ir.ops.experts import SCORINGS, moe_experts, moe_route
from specfx.ir.ops.norms import add_rms_norm, rms_norm
from specfx.ir.ops.rotary import rope
from specfx.ir.ops.samplers import ON_KERNEL_SUFFIX, accept_drafts, filter_logits, sample
