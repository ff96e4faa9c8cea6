"""Load models and tokenizers by name or from a folder, running none of a checkpoint's own code."""

import copy
import os
import pickle
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedModel,
)
from transformers.utils.hub import cached_file

from specfx.backend.compiled import unwrapped
from specfx.decode.loading.adapters import without_peft_wrapper
from specfx.decode.loading.arguments import Loading
from specfx.decode.loading.config_limits import check_config_file
from specfx.decode.loading.packing import Formats, formats_for
from specfx.decode.loading.slices import (
    auto_class_for,
    load_slices,
    match_weights,
    quantisation_of,
    stored_weights,
    unfilled_model,
)
from specfx.decode.loading.stored_weights import NeedsWholeLoad, StoredWeights
from specfx.decode.packed.layers import PACKING, note_declined
from specfx.decode.pipeline.plan import PipelineStage
from specfx.decode.steps.context_length import context_of
from specfx.decode.text import has_vocabulary
from specfx.errors import ArgumentError, RankError, SpecfxWarning, summarise
from specfx.ir.comm.groups import Group
from specfx.ir.report import Declined
from specfx.parallel.replication import sharding_group
from specfx.parallel.sameness import WeightSource, require_same_model
from specfx.parallel.sharding.plans import CannotShard
from specfx.parallel.sharding.shard import shard_over

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json")
_WEIGHT_SUFFIXES = (".safetensors", ".bin")
_PARAMETERS_PER_BYTE = 16  # twice what the narrowest format stores
_FEW_PARAMETERS = 1 << 26


class NoVocabulary(ArgumentError):
    """A checkpoint has a tokenizer's settings, but not its tokens."""


@contextmanager
def explained(subject: str, explain: Callable[[Exception], str] = summarise) -> Iterator[None]:
    """Turn any failure to load `subject` into an ArgumentError that names it."""
    try:
        yield
    except (CannotShard, RankError, Warning):
        raise
    except Exception as error:  # damaged files fail in many libraries, each in its own way
        cause = str(error) if isinstance(error, ArgumentError) else explain(error)
        raise ArgumentError(f"cannot load {subject}: {cause}") from error


class Checkpoint:
    """A model or its name. Its small files can be checked before its weights are fetched."""

    def __init__(self, source: Any, role: str, loading: Loading) -> None:
        self._role, self.loading = role, loading
        source = without_peft_wrapper(unwrapped(source))
        self._model = source if isinstance(source, PreTrainedModel) else None
        self.was_given = self._model is not None  # as a model, which is the user's
        if self._model is not None:
            self._check_placement(self._model)
            self.name: str = self._model.name_or_path or ""
            self.config: Any = self._model.config
        elif isinstance(source, str | os.PathLike):
            self.name = os.path.expanduser(source)
            self.config = self._load_config()
        else:
            kind = type(source).__name__
            raise ArgumentError(f"the {role} must be a transformers model or its name, not {kind}")

    def context(self) -> tuple[int, str]:
        """The most tokens in a sequence, and words for that limit."""
        return context_of(self.config)

    def tokenizer(self) -> Any:
        """None if the checkpoint has none, as with a model made in memory."""
        if not self.name or not any(map(self._has_file, _TOKENIZER_FILES)):
            return None  # AutoTokenizer would make up an empty one
        try:
            return self._load_tokenizer()
        except NoVocabulary as error:
            if self._role == "target" and not self.was_given:
                raise
            # A drafter needs none, and a model that is already loaded may be given token ids.
            if self._role == "target":
                warnings.warn(f"{error}. Only token ids will work", SpecfxWarning, stacklevel=3)
            return None

    @property
    def sharded_over(self) -> Group | None:
        return sharding_group(self._model)

    def is_same_object(self, other: "Checkpoint") -> bool:
        return self._model is not None and self._model is other._model

    def load(
        self, group: Group | None = None, stage: PipelineStage | None = None
    ) -> PreTrainedModel:
        """The model, or this rank's part of it. A model that was given is sharded in place."""
        if self._model is None and self.loading.is_weightless:
            self._model = self._build_weightless()
        if self._model is None:
            self._model = self._load_weights(group, stage).to(self.loading.device or "cpu")
        else:
            self._divide(self._model, group, stage if self.was_given else None)
        return self._model

    def whole_outline(self) -> PreTrainedModel:
        """The unsharded model's modules, without loading any weight."""
        is_whole = self.was_given and not self.sharded_over
        return self._model if self._model is not None and is_whole else self._build_weightless()

    def _divide(
        self, model: PreTrainedModel, group: Group | None, stage: PipelineStage | None
    ) -> None:
        """Of a loaded model. One that is the user's keeps the layers of all stages."""
        if stage:
            require_same_model(model, stage.group, WeightSource())
        if group:
            shard_over(model, group)
        unused = stage.unused_weights(model) if stage and not self.was_given else set()
        for module in model.modules() if unused else ():
            for name, weight in list(module.named_parameters(recurse=False)):
                if weight in unused:  # which may be another library's kind of tensor
                    empty = torch.empty(0, dtype=weight.dtype, device=weight.device)
                    setattr(module, name, torch.nn.Parameter(empty, requires_grad=False))

    def weight_formats(self, model: PreTrainedModel) -> Formats | None:
        """Of its weightless model's weights. None if it is quantised in an unknown way."""
        formats = dict(formats_for(model, self.loading.weights))
        with self._explained("model"):
            try:
                stored = self._stored_at_hand(model)
                sources = match_weights(model, stored) if stored else {}
            except NeedsWholeLoad:
                return None
        own = {weight: stored.formats_of(source) for weight, source in sources.items() if stored}
        return formats | {weight: each for weight, each in own.items() if each}

    def _stored_at_hand(self, model: PreTrainedModel) -> StoredWeights | None:
        """Of a quantised checkpoint, without fetching any weights."""
        is_folder = os.path.isdir(self.name) and not self.was_given
        if is_folder and quantisation_of(self.name, self.config):
            with suppress(ArgumentError, OSError):  # as in a clone that has only the small files
                return stored_weights(self.name, self.config)
        if getattr(self.config, "quantization_config", None):
            raise NeedsWholeLoad("its weights are not at hand")
        return None

    def _build_weightless(self) -> PreTrainedModel:
        dtype = self.loading.dtype or self.config.dtype or torch.bfloat16
        with self._explained("model"), torch.device("meta"):
            config = copy.deepcopy(self.config)
            return unfilled_model(config, dtype, self.loading.trust_remote_code)

    def _check_weights_can_be_there(self) -> None:
        """transformers draws every missing weight at random before it says that it is missing."""
        files = Path(self.name).iterdir() if os.path.isdir(self.name) else ()
        size = sum(f.stat().st_size for f in files if f.suffix in _WEIGHT_SUFFIXES and f.is_file())
        count = sum(p.numel() for p in self._build_weightless().parameters()) if size else 0
        if count > max(_FEW_PARAMETERS, _PARAMETERS_PER_BYTE * size):
            cause = f"its config describes {count:,} parameters, and its weights are {size:,} bytes"
            raise self._error("model", cause)

    def _load_weights(self, group: Group | None, stage: PipelineStage | None) -> PreTrainedModel:
        self._check_weights_can_be_there()
        config, trust = copy.deepcopy(self.config), self.loading.trust_remote_code
        weights = self.loading.weights
        with self._explained("model"):
            quantisation = quantisation_of(self.name, config)
        if not (quantisation or group or stage or weights != "stored"):
            return self._load_whole()
        with self._explained("model"):
            try:
                dtype = self.loading.dtype
                return load_slices(self.name, config, group, dtype, trust, weights, stage)
            except NeedsWholeLoad as cause:
                reason = str(cause)
        if weights != "stored":
            raise self._error("model", f"specfx cannot round its weights, since {reason}")
        model = self._load_unpacked(quantisation, reason)
        if group or stage:
            self._divide(model, group, stage)
            message = f"each rank loaded all of {self.name!r} before it kept its part"
            warnings.warn(f"{message}, since {reason}", SpecfxWarning, stacklevel=2)
        return model

    def _load_unpacked(self, quantisation: Any, reason: str) -> PreTrainedModel:
        if quantisation and quantisation.get("quant_method") in (None, "modelopt"):
            raise self._error("model", reason)  # transformers would pass over its scales
        model = self._load_whole()
        if quantisation:
            note_declined(model, Declined(PACKING, f"transformers loaded them, since {reason}"))
        return model

    def _load_whole(self) -> PreTrainedModel:
        with self._explained("model"):
            if Path(self.name, "generation_config.json").is_file():
                # Loading the model would pass over a damaged one, and lose its stop tokens.
                GenerationConfig.from_pretrained(self.name)
            loaded: Any = auto_class_for(self.config).from_pretrained(
                self.name,
                dtype=self.loading.dtype or "auto",
                attn_implementation="eager",  # a config could name one that is fetched as code
                trust_remote_code=self.loading.trust_remote_code,
                weights_only=True,
                ignore_mismatched_sizes=True,  # reported below, by name
                output_loading_info=True,
            )
        model: PreTrainedModel = loaded[0]
        outcome = loaded[1]
        # transformers fills these with random numbers.
        if faulty := sorted(
            {*outcome["missing_keys"], *(key for key, *_ in outcome["mismatched_keys"])}
        ):
            more = f" and {len(faulty) - 1} more" if len(faulty) > 1 else ""
            raise self._error("model", f"missing or misshapen weights: {faulty[0]}{more}")
        return model

    def _check_placement(self, model: PreTrainedModel) -> None:
        if self.loading.weights != "stored":
            raise ArgumentError(
                f"weights={self.loading.weights!r} rounds a checkpoint while it loads, and the "
                f"{self._role} is a loaded model; give its name or its folder"
            )
        for asked, actual in (
            (self.loading.dtype, model.dtype),
            (self.loading.device, model.device),
        ):
            if asked is not None and asked != actual:
                raise ArgumentError(
                    f"the {self._role} model is {actual}, not {asked}; specfx does not change "
                    "a model that it is given, so convert it first"
                )

    def _load_config(self) -> Any:
        path = Path(self.name)
        if os.path.isfile(path) and not self.loading.is_weightless:
            raise self._error("model", "it is a file; give the folder that holds config.json")
        if os.path.isdir(path) and not (path / "config.json").is_file():
            raise self._error("model", "the folder has no config.json")
        if not os.path.exists(path) and self.name.startswith(("/", ".")):
            raise self._error("model", "there is no such folder")
        if not os.path.exists(path) and get_close_matches(self.name.lower(), ["ngram"], cutoff=0.8):
            raise self._error("model", 'there is no such folder; did you mean the drafter "ngram"?')
        with self._explained("model"):
            check_config_file(Path(self.name if path.is_file() else self._file("config.json")))
            return AutoConfig.from_pretrained(
                self.name, trust_remote_code=self.loading.trust_remote_code
            )

    def _load_tokenizer(self) -> Any:
        tokenizer, trust = None, self.loading.trust_remote_code
        with self._explained("tokenizer"):
            try:
                tokenizer = AutoTokenizer.from_pretrained(self.name, trust_remote_code=trust)
            except (TypeError, ValueError) as error:
                if "trust_remote_code" in str(error) or not self._missing_vocabulary():
                    raise
        if tokenizer is None or not has_vocabulary(tokenizer):
            cause = self._missing_vocabulary() or "its vocabulary is empty; fetch it again"
            raise NoVocabulary(str(self._error("tokenizer", cause)))
        if self._lost_its_merges(tokenizer):
            cause = "its merges.txt is empty, so it would cut text into characters; fetch it again"
            raise NoVocabulary(str(self._error("tokenizer", cause)))
        return tokenizer

    def _lost_its_merges(self, tokenizer: Any) -> bool:
        """Only a vocabulary of single characters needs none."""
        has_others = self._has_file("tokenizer.json") or self._has_file("tokenizer.model")
        if has_others or not self._has_file("merges.txt"):
            return False
        with open(self._file("merges.txt"), "rb") as lines:
            if any(line.strip() and not line.startswith(b"#version") for line in lines):
                return False
        tokens = tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()
        return any(len(token) > 1 and {token[:-1], token[-1]} <= tokens for token in tokens)

    def _missing_vocabulary(self) -> str | None:
        if self._has_file("tokenizer.json") or self._has_file("tokenizer.model"):
            return None
        lacking = [name for name in ("vocab.json", "merges.txt") if not self._has_file(name)]
        others = f"tokenizer.model or {' and '.join(lacking)}"
        return f"it has no tokenizer.json, and no {others} in its place" if lacking else None

    def _has_file(self, name: str) -> bool:
        try:
            return bool(self._file(name))
        except (OSError, ValueError):
            return False

    def _file(self, name: str) -> str:
        return cached_file(self.name, name) or ""

    def _explained(self, what: str) -> AbstractContextManager[None]:
        return explained(f"the {self._role} {what} {self.name!r}", self._explain)

    def _explain(self, error: Exception) -> str:
        if "trust_remote_code" in str(error):
            return (
                "it needs code of its own; if you trust it, "
                "pass trust_remote_code=True (--trust-remote-code)"
            )
        if isinstance(error, pickle.UnpicklingError):
            return (
                "its weights file is damaged, or a pickle that holds more than tensors, "
                "which specfx never runs; save the model as safetensors"
            )
        if isinstance(error, OSError) and not os.path.exists(self.name):
            return f"it is not a folder, and the Hub did not serve it ({summarise(error)})"
        return summarise(error)

    def _error(self, what: str, cause: str) -> ArgumentError:
        return ArgumentError(f"cannot load the {self._role} {what} {self.name!r}: {cause}")
