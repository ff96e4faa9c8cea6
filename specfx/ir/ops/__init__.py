"""The specfx operators. Each is one `define`, beside its reference. Results are contiguous."""

from specfx.ir.ops.attention import (
    CACHES,
    PAGE,
    block_attention,
    cached_attention,
    latent_attention,
    slots_of,
    with_values,
)
from specfx.ir.ops.definition import DEFINITIONS, Op, OpDef, register, twin_of
from specfx.ir.ops.dense import embedding, gated_mlp, head_linear, linear
from specfx.ir.ops.elementwise import ACTIVATIONS, activation, scale, soft_cap
from specfx.ir.ops.experts import GATINGS, SCORINGS, moe_experts, moe_route
from specfx.ir.ops.indexer import top_keys
from specfx.ir.ops.masked_attention import masked_attention
from specfx.ir.ops.norms import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from specfx.ir.ops.packed import WIDENINGS, widen, widen_int4pack, widen_rows
from specfx.ir.ops.paged_attention import halves_of, paged_attention
from specfx.ir.ops.recurrent import delta_rule, selective_scan, short_conv
from specfx.ir.ops.rotary import interleaved_rope, rope
from specfx.ir.ops.samplers import ON_KERNEL_SUFFIX, accept_drafts, filter_logits, sample
