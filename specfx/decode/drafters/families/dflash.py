"""DFlash: a block of mask tokens attends to itself and to the target's states, in one step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from specfx.decode.drafters.block import BlockDrafter
from specfx.decode.drafters.family import Contract, Family, Hints
from specfx.decode.drafters.head_files import unsupported
from specfx.decode.drafters.head_files.layers import SLIDING, qwen3_layers, slides
from specfx.decode.drafters.head_files.metadata import HeadMetadata
from specfx.decode.drafters.head_files.settings import MAX_BLOCK, Settings
from specfx.decode.drafters.head_files.spec import HeadSpec
from specfx.decode.drafters.head_files.taps import named_taps
from specfx.decode.drafters.head_files.weights import unpickle
from specfx.decode.drafters.networks import BlockHead, HeadArgs, scaled
from specfx.decode.loading.stored_weights import file_of
from specfx.errors import ArgumentError
from specfx.ir import ops

_MASK_FILE = "mask_embedding.pt"
_MASK_KEYS = ("mask_token_id", "dspark_noise_token_id", "pard_token", "ptd_token_id")
# vLLM reads these from the config of the layers, which is the top level in z-lab's format.
_BESIDE_THE_LAYERS = ("is_causal", "is_neox_style", "logit_scale", "has_own_lm_head")


@dataclass(frozen=True)
class BlockSettings:
    size: int
    mask_token: int
    window_from_anchor: bool  # a sliding window ends at the block, and not at each of its tokens
    embedding_scale: float = 1.0
    target_embedding_scale: float = 1.0  # applies too, under the flag `scale_embedding`
    value_scale: float = 1.0
    logit_cap: float = 0.0


class DFlashHead(BlockHead):
    mask_embedding: Tensor | None  # in place of the mask token's row

    def __init__(
        self,
        args: HeadArgs,
        block: BlockSettings,
        *,
        sample_from_anchor: bool,
        sliding_window_non_causal: bool,
        is_causal: bool,
        is_neox_style: bool,
        scale_embedding: bool,
    ) -> None:
        super().__init__(args)
        config = args.config
        self.register_buffer("mask_embedding", None, persistent=False)
        self._is_neox_style, self._embedding_scale = is_neox_style, block.embedding_scale
        if scale_embedding:
            self._embedding_scale *= block.target_embedding_scale
        self.fc = self.new_linear(args.taps * args.target_features, config.hidden_size)
        self.hidden_norm = self.new_norm(config.hidden_size)
        self.block_size, self.mask_token, self._block = block.size, block.mask_token, block
        self.first_draft = 0 if sample_from_anchor else 1
        self._masks = [
            (config.sliding_window, not sliding_window_non_causal)
            if kind == SLIDING
            else (None, is_causal)
            for kind in config.layer_types
        ]

    @staticmethod
    def joins_taps(flags: Mapping[str, bool]) -> bool:
        return True

    def read_extras(self, checkpoint: str) -> dict[str, Tensor]:
        """The embedding of the mask token, if the head trained one."""
        if not (path := file_of(checkpoint, _MASK_FILE)):
            return {}
        if isinstance(row := unpickle(path), dict):
            if (token := row.get("mask_token_id", self.mask_token)) != self.mask_token:
                raise ArgumentError(
                    f"{_MASK_FILE} is for the mask token {token}, "
                    f"and its config's is {self.mask_token}"
                )
            row = row.get("embedding")
        width = self.config.hidden_size
        if not (isinstance(row, Tensor) and row.is_floating_point() and row.numel() == width):
            raise ArgumentError(f"{_MASK_FILE} must hold an embedding of {width} floats")
        if not row.isfinite().all():
            raise ArgumentError(f"{_MASK_FILE} holds numbers that are not finite")
        return {"mask_embedding": row.detach().flatten()}

    def forward(
        self,
        tokens: Tensor,
        offsets: Tensor,
        keep: Tensor,
        starts: Tensor,
        positions: Tensor,
        states: Tensor,
        context_starts: Tensor,
        context_positions: Tensor,
        *,
        memory: list[list[Tensor]],
    ) -> tuple[Tensor, ...]:
        """States and tokens each have their rows' starts and their positions in the cache.

        `offsets` are the tokens' places in their blocks.
        """
        places = torch.cat([context_starts, starts]), torch.cat([context_positions, positions])
        context = self.hidden_norm(self.fc(states.flatten(1)))
        hidden = self._embed(tokens)
        angles, own_angles = self._angles(hidden, places[1]), self._angles(hidden, positions)
        reaches = {
            mask: self._reach(starts, positions, offsets, *mask)
            for mask in dict.fromkeys(self._masks)
        }
        for index, layer in enumerate(self.model.layers):
            attention = layer.self_attn
            normed, finish = self.enter(layer, "attention", layer.input_layernorm(hidden))
            both, by_head = torch.cat([context, normed]), (-1, attention.head_dim)
            query = attention.q_norm(attention.q_proj(normed).unflatten(1, by_head))
            key = attention.k_norm(attention.k_proj(both).unflatten(1, by_head))
            attended = ops.block_attention(
                self._rotate(query, own_angles),
                self._rotate(key, angles),
                scaled(attention.v_proj(both), self._block.value_scale).unflatten(1, by_head),
                *memory[index],
                *places,
                *reaches[self._masks[index]],
                attention.scaling,
            )
            hidden = hidden + finish(attention.o_proj(attended.flatten(1)))
            normed, finish = self.enter(layer, "mlp", layer.post_attention_layernorm(hidden))
            hidden = hidden + finish(layer.mlp(normed))
        return self.results(self.norm(hidden)[keep])

    def enter(self, layer: Any, part: str, normed: Tensor) -> tuple[Tensor, Callable[..., Tensor]]:
        """The input of a layer's "attention" or "mlp", and what is done to that part's result."""
        return normed, lambda result: result

    def results(self, states: Tensor) -> tuple[Tensor, ...]:
        return (self.logits(states),)

    def adjusted(self, logits: Tensor) -> Tensor:
        logits, cap = super().adjusted(logits), self._block.logit_cap
        return (logits / cap).tanh() * cap if cap else logits

    def _embed(self, tokens: Tensor) -> Tensor:
        embedded = self.model.embed_tokens(tokens)
        if self.mask_embedding is not None:
            is_mask = (tokens == self.mask_token)[:, None]
            embedded = torch.where(is_mask, self.mask_embedding, embedded)
        return scaled(embedded, self._embedding_scale)

    def _angles(self, like: Tensor, positions: Tensor) -> list[Tensor]:
        there = positions.to(like.device, non_blocking=True)
        return [each[0, :, None] for each in self.model.rotary_emb(like, there[None])]

    def _rotate(self, x: Tensor, angles: list[Tensor]) -> Any:
        if self._is_neox_style:
            return ops.rope(x, *angles)
        width = angles[0].shape[-1]  # the angles hold each pair's once in each half
        return ops.interleaved_rope(x, *(each[..., : width // 2] for each in angles), width, False)

    def _reach(
        self, starts: Tensor, positions: Tensor, offsets: Tensor, window: int | None, causal: bool
    ) -> tuple[Tensor, Tensor]:
        """The first slot that each token sees, and how many more."""
        anchors = positions - offsets
        last = positions if causal else anchors + (self.block_size - 1)
        if window is None:
            return starts, last
        if self._block.window_from_anchor:
            first = (anchors - window).clamp(min=0)
        else:
            first = (positions - (window - 1)).clamp(min=0)
            last = torch.minimum(last, positions + (window - 1))
        return starts + first, last - first


class Variant(NamedTuple):
    """A family that builds on DFlash. `arguments` reads the further ones of its network."""

    family: Family
    arguments: Callable[[HeadMetadata, Settings, Any], Mapping[str, Any]] = lambda *_: {}
    samples_from_anchor: bool = False  # this and the next unless its config says otherwise
    slides_both_ways: bool = False


def _dflash(
    variant: Variant,
    found: HeadMetadata,
    format: str,
    config: Any,
    own: Settings,
    taps: tuple[int, ...],
    **flags: bool,
) -> HeadSpec:
    is_original, mask_key = format == "z-lab", own.first_of(*_MASK_KEYS)
    unsupported.refuse(own, unsupported.DFLASH)
    if own.flag("has_own_lm_head") and "lm_head.weight" not in found.keys:
        raise ArgumentError("its config says has_own_lm_head, but lm_head.weight is missing")
    block = BlockSettings(
        own.integer("block_size", 16 if is_original else 8, least=2, most=MAX_BLOCK),
        own.integer(mask_key, least=0),
        window_from_anchor=not is_original,
        embedding_scale=own.positive("input_embedding_scale", 1),
        target_embedding_scale=_embedding_scale(found.target),
        value_scale=own.positive("attention_value_scale", 1),
        logit_cap=max(0.0, own.number("final_logit_softcapping", 0)),
    )
    if block.mask_token >= config.vocab_size:
        raise ArgumentError(f"its {mask_key}, {block.mask_token}, is not in the vocabulary")
    flags["sample_from_anchor"] = own.flag("sample_from_anchor", variant.samples_from_anchor)
    flags["is_neox_style"] = own.flag("is_neox_style", True)
    # z-lab trains on the output of the target's embedding, and speculators on its table.
    flags["scale_embedding"] = (
        is_original and block.target_embedding_scale != 1 and "input_embedding_scale" not in own
    )
    arguments = {"block": block, **variant.arguments(found, own, config)}
    fields = {
        "taps": taps,
        "flags": flags,
        "arguments": arguments,
        "logit_scale": _logit_scale(own),
    }
    return found.spec(variant.family, format, config, ties=True, **fields)


def _embedding_scale(target: Any) -> float:
    """What the target's embedding multiplies its rows by. `scale_emb` is MiniCPM's."""
    is_gemma = "gemma" in target.model_type
    return float(target.hidden_size**0.5 if is_gemma else getattr(target, "scale_emb", 1))


def _logit_scale(own: Settings) -> float:
    """vLLM reads one of the keys, and z-lab's code the other."""
    scales = {own.positive(key, 1) for key in ("logit_scale", "output_multiplier")} - {1}
    if len(scales) > 1:
        raise ArgumentError("its config's logit_scale and output_multiplier differ")
    return min(scales, default=1.0)


def read_zlab(found: HeadMetadata, variant: Variant) -> HeadSpec:
    top, nested = found.settings, found.settings.section("dflash_config")
    # Where several levels have a key, the one that vLLM reads decides.
    own = top | top.section("eagle_config") | nested
    own |= top.only(*_BESIDE_THE_LAYERS)
    from_anchor = own.flag("sample_from_anchor", variant.samples_from_anchor)
    if top.flag("sample_from_anchor", from_anchor) != from_anchor:
        raise ArgumentError("its config's sample_from_anchor differs from that in dflash_config")
    layers = own.integer("num_target_layers", found.target_layers)
    if layers != found.target_layers:
        raise ArgumentError(f"it is for a target of {layers} layers, not {found.target_layers}")
    if "swa_window_size" in own:
        top |= Settings({"sliding_window": own.integer("swa_window_size")})
    by_depth = top.flag("use_sliding_window") and "layer_types" not in top
    first_sliding = top.integer("max_window_layers", 28, least=0) if by_depth else None
    config = qwen3_layers(top, 0 if own.flag("use_swa") else first_sliding)
    causal = own.first_of("is_causal", "causal")
    return _dflash(
        variant,
        found,
        "z-lab",
        config,
        own,
        named_taps(top),
        is_causal=own.flag(causal),
        # Unless told, only layers that slide by their type are causal.
        sliding_window_non_causal=not own.flag(causal, slides(top) or by_depth),
    )


def read_speculators(found: HeadMetadata, variant: Variant) -> HeadSpec:
    layers = found.settings.section("transformer_layer_config", required=True)
    # speculators builds Qwen3's layers whatever family its config names.
    config, flag = qwen3_layers(layers), "sliding_window_non_causal"
    own = layers.only(*_BESIDE_THE_LAYERS, *unsupported.DFLASH) | found.settings
    spec = _dflash(
        variant,
        found,
        "speculators",
        config,
        own,
        own.integers("aux_hidden_state_layer_ids"),
        is_causal=own.flag("is_causal"),
        sliding_window_non_causal=not own.flag(
            "is_causal", not own.flag(flag, variant.slides_both_ways)
        ),
    )
    is_open = SLIDING in config.layer_types and "is_causal" not in own
    is_open &= not variant.slides_both_ways
    return found.noting_default(spec, flag) if is_open else spec


DFLASH: Family = Family(
    name="dflash",
    detect=lambda found: "dflash_config" in found.settings or found.has("hidden_norm."),
    read=lambda found: read_zlab(found, Variant(DFLASH)),
    network=DFlashHead,
    contract=Contract(needs_replica=True),
    drafter=BlockDrafter,
    hints=Hints(("dflash",), ("dflash_config",), ("hidden_norm.weight",)),
    read_speculators=lambda found: read_speculators(found, Variant(DFLASH)),
)
