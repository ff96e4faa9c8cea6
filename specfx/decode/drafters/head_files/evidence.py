"""A checkpoint's config and tensor names, from which its layout is read."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from specfx.decode.drafters.head_files.blueprint import Blueprint, Network, Spelling
from specfx.decode.drafters.head_files.settings import Settings


@dataclass(frozen=True)
class Evidence:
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

    def spelling(self, ties: bool) -> Spelling:
        first = "midlayer." if self.has("midlayer.") else "layers.0."
        root, embedding = self.root, f"{self.root}embed_tokens."
        is_tied = self.settings.flag("tie_word_embeddings") and self.has("embed_tokens.")
        head = embedding if is_tied and ties and "lm_head.weight" not in self.keys else "lm_head."
        return {"": root, "model.": root, "model.layers.0.": root + first, "lm_head.": head}

    def blueprint(self, kind: str, layout: str, head: Any, config: Any, **fields: Any) -> Blueprint:
        """For a checkpoint that holds one head and nothing else."""
        return Blueprint(
            kind,
            layout,
            head,
            # EAGLE-1's config is a copy of its target's, so its tie is not the head's.
            [Network(config, self.spelling(ties=kind != "eagle"))],
            draft_vocabulary=self.settings.integer("draft_vocab_size", config.vocab_size),
            target_features=self.settings.integer("target_hidden_size", config.hidden_size),
            **fields,
        )

    def noting_default(self, plan: Blueprint, flag: str) -> Blueprint:
        """For a flag whose default differs between the readers of the speculators layout."""
        if flag in self.settings:
            return plan
        guess = f"its config has no {flag}, so that is False, as in speculators; vLLM takes True"
        return replace(plan, guesses={**plan.guesses, flag: guess})


Reader = Callable[[Evidence], Blueprint]
