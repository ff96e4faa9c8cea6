"""A head's config.json, whose values are checked as they are read."""

from dataclasses import dataclass
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from specfx.ir.errors import ArgumentError

MAX_LAYERS = 64

_NOT_FOR_LAYERS = ("auto_map", "attn_implementation", "quantization_config", "is_causal")
_REQUIRED: Any = object()


@dataclass(frozen=True)
class Settings:
    """A key that is null counts as absent."""

    values: dict[str, Any]

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def __or__(self, other: "Settings") -> "Settings":
        return Settings(self.values | other.values)

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._read(key, default, "true or false", bool))

    def integer(self, key: str, default: int = _REQUIRED, least: int = 1) -> int:
        value: int = self._read(key, default, "an integer", int)
        if value < least:
            raise ArgumentError(f"its config's {key} must be at least {least}, not {value}")
        return value

    def number(self, key: str, default: float) -> float:
        return float(self._read(key, default, "a number", int, float))

    def text(self, key: str, default: str = "") -> str:
        return str(self._read(key, default, "a string", str))

    def integers(self, key: str) -> tuple[int, ...]:
        values = self._read(key, [], "a list of integers", list)
        if any(type(value) is not int for value in values):
            raise ArgumentError(f"its config's {key} must be a list of integers")
        return tuple(values)

    def section(self, key: str, required: bool = False) -> "Settings":
        return Settings(self._read(key, _REQUIRED if required else {}, "an object", dict))

    def names(self, key: str) -> list[str]:
        return list(map(str, self._read(key, [], "a list", list)))

    @property
    def slides(self) -> bool:
        return "sliding_attention" in self.names("layer_types")

    def qwen3_layers(self, all_slide: bool = False) -> Any:
        """Qwen3's layers, which are Llama's with a window for each and norms that can be left out.

        Its configuration would drop a window that only the layer types ask for.
        """
        changes: dict[str, Any] = {"use_sliding_window": self.slides or all_slide}
        if changes["use_sliding_window"]:
            changes |= {"sliding_window": self.integer("sliding_window"), "max_window_layers": 0}
        if all_slide and not self.slides:
            changes["layer_types"] = None
        rope = self.section("rope_parameters")
        if (self | rope).number("partial_rotary_factor", 1) != 1:
            raise ArgumentError("its layers rotate only part of each head, which is not supported")
        return self.layer_config("qwen3", **changes)

    def layer_config(self, family: str, **changes: Any) -> Any:
        """transformers' configuration of the layers that these settings describe."""
        if family not in CONFIG_MAPPING:
            raise ArgumentError(
                f"its layers are of the family {family!r}, which transformers lacks"
            )
        for section in (self, self.section("rope_parameters")):  # transformers does not check it
            if "rope_theta" in section.values:
                section.number("rope_theta", _REQUIRED)
        fields = {
            key: value
            for key, value in self.values.items()
            if not key.startswith("_") and key not in ("model_type", *_NOT_FOR_LAYERS)
        }
        fields |= {"pad_token_id": None, "tie_word_embeddings": False, **changes}
        if (layers := Settings(fields).integer("num_hidden_layers")) > MAX_LAYERS:
            raise ArgumentError(f"it has {layers} layers, and a head may have {MAX_LAYERS}")
        return AutoConfig.for_model(family, **fields)

    def _read(self, key: str, default: Any, kind: str, *types: type) -> Any:
        if key not in self:
            if default is _REQUIRED:
                raise ArgumentError(f"its config has no {key}")
            return default
        if type(value := self.values[key]) not in types:
            raise ArgumentError(f"its config's {key} must be {kind}, not {value!r:.60}")
        return value
