"""A checkpoint's config and tensor names, from which its family and its format are read."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from specfx.decode.drafters.family import Family
from specfx.decode.drafters.head_files.settings import Settings
from specfx.decode.drafters.head_files.spec import HeadSpec, ModuleSpec, NameMap


@dataclass(frozen=True)
class HeadMetadata:
    settings: Settings
    keys: Collection[str]
    target: Any  # the configuration of its text model

    @property
    def target_layers(self) -> int:
        return int(self.target.num_hidden_layers)

    @property
    def root(self) -> str:
        """Conversions for serving put all but the output head under `model.`."""
        return "model." if any(key.startswith("model.") for key in self.keys) else ""

    def has(self, start: str) -> bool:
        return any(key.startswith(self.root + start) for key in self.keys)

    def name_map(self, ties: bool) -> NameMap:
        first = "midlayer." if self.has("midlayer.") else "layers.0."
        root, embedding = self.root, f"{self.root}embed_tokens."
        is_tied = self.settings.flag("tie_word_embeddings") and self.has("embed_tokens.")
        head = embedding if is_tied and ties and "lm_head.weight" not in self.keys else "lm_head."
        return {"": root, "model.": root, "model.layers.0.": root + first, "lm_head.": head}

    def spec(
        self, family: Family, format: str, config: Any, ties: bool = True, **fields: Any
    ) -> HeadSpec:
        """For a checkpoint that holds one head and nothing else."""
        return HeadSpec(
            family,
            format,
            [ModuleSpec(config, self.name_map(ties))],
            draft_vocabulary=self.settings.integer("draft_vocab_size", config.vocab_size),
            target_features=self.settings.integer("target_hidden_size", config.hidden_size),
            **fields,
        )

    def noting_default(self, spec: HeadSpec, flag: str) -> HeadSpec:
        """For a flag whose default differs between the readers of the speculators format."""
        if flag in self.settings:
            return spec
        guess = f"its config has no {flag}, so that is False, as in speculators; vLLM takes True"
        return replace(spec, guesses={**spec.guesses, flag: guess})
