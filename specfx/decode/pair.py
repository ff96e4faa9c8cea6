"""A target and its drafter, ready for the loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from specfx.backend import dynamo
from specfx.decode.acceptance import Acceptance
from specfx.decode.draft_length import AutoLength, DraftLength, FixedLength
from specfx.decode.drafters.base import Drafter
from specfx.decode.drafters.binding import Binding, Wiring, bind_weights
from specfx.decode.drafters.cached import DrafterConfig
from specfx.decode.drafters.family import Contract
from specfx.decode.drafters.head_files.checkpoint import HeadCheckpoint
from specfx.decode.drafters.model import ModelDrafter
from specfx.decode.drafters.ngram import Lookup, NgramDrafter
from specfx.decode.kept import KeptRows
from specfx.decode.loading.checkpoints import Checkpoint
from specfx.decode.loop import Loop
from specfx.decode.pipeline.drafter import RemoteDrafter
from specfx.decode.pipeline.runner import StageRunner
from specfx.decode.placement import Placement
from specfx.decode.prompts import PromptEncoder
from specfx.decode.sequence import SeqState
from specfx.decode.steps.changes import following_changes
from specfx.decode.steps.compiled_model import CompiledModel
from specfx.decode.steps.context_length import context_of
from specfx.decode.steps.runner import ModelRunner
from specfx.decode.steps.taps import Tap
from specfx.decode.whole_rounds import WholeRounds
from specfx.ir.devices import GRAPH_NAMES
from specfx.options import Options
from specfx.parallel.communicator import Communicator
from specfx.parallel.replication import sharding_group
from specfx.parallel.sameness import weights_in_common

_Made = TypeVar("_Made")


@dataclass(frozen=True)
class PairConfig:
    """What a Speculator was given, checked. Each of its Pairs is made from this."""

    target: Checkpoint
    target_options: Options
    draft: Checkpoint | HeadCheckpoint | Literal["ngram"] | None
    draft_options: Options
    draft_max_len: int | None
    tokenizer: Any
    progress: Callable[[str], object]
    placement: Placement
    ranks: Communicator
    acceptance: Acceptance


class Pair:
    """The loaded models, their runners and the drafter. If a model changes, a new Pair is made."""

    def __init__(self, config: PairConfig) -> None:
        self.config, self._progress, self.ranks = config, config.progress, config.ranks
        draft, self._stage = config.draft, config.placement.stage
        self.target = self._load_target(
            draft.spec.taps if isinstance(draft, HeadCheckpoint) else ()
        )
        self.runners: list[CompiledModel] = [self.target]
        vocabulary = self.target.spec.vocabulary
        self.encoder = PromptEncoder(config.tokenizer, vocabulary, *self.target.spec.context)

        self.drafter: Drafter | None = None
        self.draft_model: nn.Module | None = None
        self.wiring: Wiring | None = None
        self._lent: set[Tensor] = set()
        self._is_half_compiled = False
        self.has_draft_network = isinstance(draft, Checkpoint | HeadCheckpoint)
        is_here = self._stage is None or self._stage.is_last
        if self.has_draft_network:
            self._progress("Loading the drafter")
        if isinstance(draft, Checkpoint) and is_here:
            self.drafter = self._model_drafter(draft)
        elif isinstance(draft, HeadCheckpoint) and is_here:
            self.drafter = self._head_drafter(draft)
        elif draft == "ngram":
            self.drafter = NgramDrafter(config.draft_max_len)
        # Elsewhere each verdict on a draft would wait for the device, or for a network.
        self._is_at_hand = self.target.device.type == "cpu" and self.ranks.stage.is_near
        if self._stage and self.has_draft_network:
            self._announce_drafter()
        for runner in self.runners:
            runner.pinboard = self.target.pinboard
        self._auto = self._auto_length(self.drafter) if self.drafter else AutoLength(0)
        self._lookup = Lookup() if self.has_draft_network else None
        self._whole_rounds = WholeRounds(self.target, config.acceptance)
        self.kept = KeptRows([each.model for each in self.runners], self._private(), self.ranks)

    def _private(self) -> set[Tensor]:
        """The weights that the user cannot reach, or that decide no token."""
        own = set[Tensor](self.draft_model.parameters() if self.draft_model else ())
        targets = set(self.target.model.parameters())
        return own - targets if self.config.target.was_given else own ^ targets

    def _load_target(self, taps: tuple[Tap, ...]) -> ModelRunner:
        config, ranks = self.config, self.ranks
        self._progress("Loading the target")
        with ranks.together():
            model = config.target.load(config.placement.target, self._stage)
        if self._stage is None:
            return self._probed(partial(ModelRunner, model, taps=taps), config.target_options)
        make = partial(StageRunner, model, taps=taps, stage=self._stage, ranks=ranks)
        (target := self._probed(make, config.target_options)).meet_other_stages()
        return target

    def _announce_drafter(self) -> None:
        """From the last pipeline stage to the others."""
        own = self.drafter and RemoteDrafter(self.drafter), self.wiring, self._is_at_hand
        remote, self.wiring, self._is_at_hand = self.ranks.all_gather_object(own)[self.ranks.leader]
        self.drafter = self.drafter or remote

    def _auto_length(self, drafter: Drafter) -> AutoLength:
        stops_early = self._is_at_hand and drafter.stops_early
        captures = self.target.device.type in GRAPH_NAMES
        return AutoLength(drafter.relative_cost, drafter.block, stops_early, captures)

    def _probed(self, make: Callable[[Options], _Made], options: Options) -> _Made:
        ranks = self.ranks.stage
        if ranks.any(options.eager or (dynamo.is_switched_off() and ranks.size > 1)):
            options = replace(options, eager=True)
        with ranks.together():  # apart from loading, since the probe runs collectives
            return make(options)

    def _load_drafter(self, load: Callable[..., Any]) -> Any:
        with self.ranks.stage.together():
            return self.config.placement.load_drafter(load)

    def _model_drafter(self, draft: Checkpoint) -> Drafter:
        self.draft_model = self._load_drafter(draft.load)
        runner = self._probed(partial(ModelRunner, self.draft_model), self.config.draft_options)
        self.runners.append(runner)
        context, _ = runner.spec.context
        max_length = min(context, self.config.draft_max_len or context)
        return ModelDrafter(runner, self._drafter_config(max_length, runner.weight_bytes))

    def _head_drafter(self, draft: HeadCheckpoint) -> Drafter:
        spec, family, options = draft.spec, draft.spec.family, self.config.draft_options
        heads = self._load_drafter(partial(draft.load, self.target.model.dtype))
        if not sharding_group(heads[0]):  # the sum in a borrowed embedding begins no region
            options = replace(options, sequence_parallel=False)
        bindings = [binding for head in heads for binding in self._bind(head, family.contract)]
        self.draft_model = nn.ModuleList(heads) if heads[1:] else heads[0]
        self._lent = set(self.draft_model.parameters()) & set(self.target.model.parameters())
        guesses = tuple(spec.guesses.values())
        self.wiring = Wiring(family.name, spec.format, spec.taps, spec.flags, guesses, (*bindings,))

        runners_for = family.drafter.runners_for
        modules = [self._probed(partial(runners_for, h, self.target), options) for h in heads]
        self.runners += dict.fromkeys(chain.from_iterable(modules))
        weights = heads[0].named_parameters(remove_duplicate=False)
        bytes_read = sum(weight.nbytes for name, weight in weights if "embed_tokens" not in name)
        # A head's limit is only the length it was trained on, so the user may go beyond it.
        max_length = self.config.draft_max_len or context_of(spec.config)[0]
        return family.drafter(modules, self._drafter_config(max_length, bytes_read, spec.taps))

    def _drafter_config(
        self, max_length: int, bytes_read: int, taps: tuple[Tap, ...] = ()
    ) -> DrafterConfig:
        cost = bytes_read / self.target.weight_bytes  # a step takes as long as reading its weights
        vocabulary = self.target.spec.vocabulary
        return DrafterConfig(max_length, vocabulary, cost, self.config.acceptance, taps)

    def _bind(self, head: nn.Module, contract: Contract) -> list[Binding]:
        """Before the head moves to the device, which so never holds a second copy."""
        place: dict[str, Any] = {}
        if stage := self._stage:
            place = {"stage": stage.group.rank, "num_stages": stage.group.size}
            # This stage has loaded a replica of the embedding for any head that lacks one.
            contract = replace(
                contract, needs_replica=contract.needs_replica or stage.keeps_embedding
            )
        bindings = bind_weights(head, self.target.model, contract, **place)
        with self.ranks.stage.together():
            head.to(self.target.device)
        return bindings

    def is_stale(self, drafts: bool) -> bool:
        """A drafter that is not in use is not tried again either."""
        runners = self.runners if drafts else [self.target]
        was_replaced = bool(self._lent) and not self._lent <= set(self.target.model.parameters())
        has_changed = was_replaced or any(runner.is_stale() for runner in runners)
        return self.ranks.any(has_changed or self._is_half_compiled)

    def weights_in_common(self) -> dict[str, str]:
        models = {"target": self.target.model, "drafter": self.draft_model}
        return {
            f"{name} in the {role}": digest
            for role, model in models.items()
            if model is not None and self.ranks.stage.size > 1
            for name, digest in weights_in_common(model).items()
        }

    def warm_up(self, num_draft_tokens: int | Literal["auto"]) -> None:
        """The pipeline stages compile at the same time, each with its own ranks."""
        ranks = self.ranks.stage
        for runner in self.runners if self._drafts(num_draft_tokens) else [self.target]:
            if not runner.is_warm:
                self._progress(f"Compiling the {'target' if runner is self.target else 'drafter'}")
                # After an error, some ranks may have a graph that the others lack.
                self._is_half_compiled = ranks.size > 1
                ranks.start_compiling()
                with ranks.together():
                    runner.warm_up(ranks.any)
                self._is_half_compiled = False
        if self._stage:
            self.ranks.barrier()

    def new_loop(self, num_draft_tokens: int | Literal["auto"]) -> Loop:
        """For a tool, whose rows take the place of the kept ones."""
        self.kept.forget()
        return self._loop(num_draft_tokens)

    def loop_for_a_call(self, num_draft_tokens: int | Literal["auto"], max_rows: int) -> Loop:
        for runner in self.runners:
            runner.check_again()
        loop, holds = self._loop(num_draft_tokens), self.kept.still_hold
        if self.ranks.size == 1 and len({runner.device for runner in self.runners}) == 1:
            loop.whole_rounds = self._whole_rounds
        return replace(loop, max_rows=max_rows, may_reuse=holds, users_code=self.users_code)

    @contextmanager
    def users_code(self) -> Iterator[None]:
        """Around a callback between two steps, which may change the models."""
        following = following_changes(self.runners, self.kept.note_a_change)
        with self.kept.around_users_code(), following, self.ranks.callback():
            yield
        self.target.pinboard.renew()  # nothing shows a write through `.data`

    def _loop(self, num_draft_tokens: int | Literal["auto"]) -> Loop:
        count = num_draft_tokens if self._drafts(num_draft_tokens) else 0
        length: DraftLength = self._auto if count == "auto" else FixedLength(count)
        drafter, acceptance = self.drafter if count else None, self.config.acceptance
        lookup = self._lookup if count == "auto" else None
        return Loop(
            self.target, drafter, length, ranks=self.ranks, acceptance=acceptance, lookup=lookup
        )

    def _drafts(self, num_draft_tokens: int | Literal["auto"]) -> bool:
        return not self.ranks.any(self.drafter is None or num_draft_tokens == 0)

    @torch.inference_mode()
    def draft_logits(self, drafter: Drafter, tokens: list[int], steps: int) -> Tensor:
        """As in a round that starts when the target has just chosen the last of `tokens`."""
        self.kept.forget()
        sequence = SeqState(tokens, len(tokens) + steps + 1)
        cache = self.target.new_cache([len(tokens)])
        states = self.target.read_on(cache, {0: tokens[:-1]})
        drafter.start(cache, steps)
        drafter.admit(sequence)
        drafter.observe([sequence], None if states is None else [states])
        found = drafter.propose([sequence], [steps]).logits
        if not self._stage:
            return torch.cat(found)[:steps]
        own = torch.cat(found)[:steps].cpu() if found else None
        logits: Tensor = self.ranks.all_gather_object(own)[self.ranks.leader]
        return logits.to(self.target.device)
