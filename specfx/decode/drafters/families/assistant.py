"""Gemma 4's assistants: a few narrow layers that attend to the target's own keys and values."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specfx.decode.drafters.family import Contract, Family, Hints
from specfx.decode.drafters.head_files.layers import check_attention, layer_config
from specfx.decode.drafters.head_files.metadata import HeadMetadata
from specfx.decode.drafters.head_files.settings import MAX_LAYERS, check_count
from specfx.decode.drafters.head_files.spec import HeadSpec, ModuleSpec
from specfx.decode.drafters.networks import Head, HeadArgs, Output
from specfx.decode.drafters.sharing import SharingDrafter
from specfx.decode.steps.taps import FINAL
from specfx.errors import ArgumentError

_FIRST = "pre_projection.weight"


class Clusters(nn.Module):
    """Scores clusters of tokens first, and then only the tokens of the best few."""

    def __init__(self, config: Any, clusters: int, kept: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.centroids = nn.Linear(config.hidden_size, clusters, bias=False, dtype=dtype)
        self.token_ordering = nn.Buffer(torch.empty(config.vocab_size, dtype=torch.int64))
        self._kept = kept

    def forward(self, states: Tensor, table: Tensor) -> Tensor:
        best = self.centroids(states).topk(self._kept).indices
        ids = self.token_ordering.view(self.centroids.out_features, -1)[best].flatten(1)
        own = (F.embedding(ids, table) @ states[..., None])[..., 0]
        # As in transformers, every other token scores a little less than all of those.
        floor = own.amin(-1, keepdim=True) - 1
        return floor.expand(-1, len(self.token_ordering)).scatter(-1, ids, own)


class AssistantHead(Head):
    def __init__(self, args: HeadArgs, *, clusters: int, kept_clusters: int) -> None:
        super().__init__(args)
        config, wide = args.config, args.target_features
        self.model.embed_tokens = nn.Embedding(config.vocab_size, wide, dtype=self.dtype)
        self.model.first_kv_shared_layer_idx = None  # from where on it would drop tokens
        self._embedding_scale = torch.tensor(wide**0.5, dtype=self.dtype, device="cpu").item()
        self.pre_projection = self.new_linear(2 * wide, config.hidden_size)
        self.post_projection = self.new_linear(config.hidden_size, wide)
        self.masked_embedding = (
            Clusters(config, clusters, kept_clusters, self.dtype) if clusters else None
        )

    def get_output_embeddings(self) -> Any:
        """Clusters may pick any rows, so every rank keeps them all."""
        return None if self.masked_embedding else self.lm_head

    def check_loaded(self) -> None:
        if self.masked_embedding:
            ids = self.masked_embedding.token_ordering
            if ids.min() < 0 or ids.max() >= len(ids):
                raise ArgumentError("the tensor token_ordering holds ids outside its vocabulary")

    def forward(self, input_ids: Tensor, states: Tensor, **settings: Any) -> Output:
        embedded = self.model.embed_tokens(input_ids)[0] * self._embedding_scale
        joined = self.pre_projection(torch.cat([embedded, states[:, 0]], -1))
        hidden = self.norm(self.model(inputs_embeds=joined[None], **settings).last_hidden_state[0])
        if self.masked_embedding:
            logits = self.masked_embedding(hidden, self.lm_head.weight)
        else:
            logits = self.lm_head(hidden)
        return Output(logits[None], self.post_projection(hidden)[:, None])


def _read(found: HeadMetadata) -> HeadSpec:
    settings, layers = found.settings, found.settings.section("text_config", required=True)
    count = check_count(layers.integer("num_hidden_layers"), "layers", MAX_LAYERS)
    config = layer_config(
        layers, layers.text("model_type", "gemma4_text"), num_kv_shared_layers=count
    )
    check_attention(config.layer_types, "layer_types")
    clusters, kept = 0, settings.integer("centroid_intermediate_top_k", 32)
    if settings.flag("use_ordered_embeddings"):
        clusters = settings.integer("num_centroids", 2048, least=kept)
        if config.vocab_size % clusters:
            raise ArgumentError(f"its {clusters} clusters do not divide its vocabulary")
    # What it stores as an embedding is only its output head. Its inputs are embedded by the target.
    names = {"norm.": "model.norm.", "model.embed_tokens.": "the target's "}
    names["lm_head."] = "lm_head." if "lm_head.weight" in found.keys else "model.embed_tokens."
    return HeadSpec(
        ASSISTANT,
        "transformers",
        [ModuleSpec(config, names)],
        (FINAL,),
        {},
        {"clusters": clusters, "kept_clusters": kept},
        config.vocab_size,
        settings.integer("backbone_hidden_size"),
        scope=r"(?!model\.embed_tokens\.)",
    )


ASSISTANT: Family = Family(
    name="assistant",
    detect=lambda found: _FIRST in found.keys,
    read=_read,
    network=AssistantHead,
    contract=Contract(head=False, needs_replica=True),
    drafter=SharingDrafter,
    hints=Hints(("gemma4_assistant", "gemma4_unified_assistant"), tensors=(_FIRST,)),
)
