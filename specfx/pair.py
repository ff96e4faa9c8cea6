"""A target and its drafter, ready for the loop."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from specfx.checkpoints import Checkpoint
from specfx.decode.acceptance import Acceptance
from specfx.decode.draft_length import AutoLength, DraftLength, FixedLength
from specfx.decode.drafter import Drafter
from specfx.decode.loop import Loop
from specfx.decode.ranks import Ranks, any_rank, together
from specfx.decode.runner import ModelRunner
from specfx.drafters import ModelDrafter, NgramDrafter
from specfx.options import Options
from specfx.parallel.plans import CannotShard
from specfx.placement import Placement
from specfx.prompts import PromptEncoder


@dataclass(frozen=True)
class Recipe:
    target: Checkpoint
    target_options: Options
    draft: Checkpoint | Literal["ngram"] | None
    draft_options: Options
    draft_max_len: int | None
    tokenizer: Any
    progress: Callable[[str], object]
    placement: Placement
    ranks: Ranks
    acceptance: Acceptance


class Pair:
    """All that follows from the models as they are now. If one changes, a new Pair is made."""

    def __init__(self, recipe: Recipe) -> None:
        self._progress, self._ranks = recipe.progress, recipe.ranks
        self._acceptance = recipe.acceptance
        self._progress("Loading the target")
        self.target = self._runner(
            lambda: recipe.target.load(recipe.placement.target), recipe.target_options
        )
        self.runners = [self.target]
        vocabulary = self.target.anatomy.vocabulary
        self.encoder = PromptEncoder(recipe.tokenizer, vocabulary, *recipe.target.context())

        self.drafter: Drafter | None = None
        if isinstance(recipe.draft, Checkpoint):
            self._progress("Loading the drafter")
            runner = self._runner(
                partial(_load_drafter, recipe.draft, recipe.placement), recipe.draft_options
            )
            self.runners.append(runner)
            context, _ = recipe.draft.context()
            max_length = min(context, recipe.draft_max_len or context)
            # A decoding step takes about as long as reading the weights.
            cost = runner.weight_bytes / self.target.weight_bytes
            self.drafter = ModelDrafter(runner, max_length, vocabulary, cost, recipe.acceptance)
        elif recipe.draft:
            self.drafter = NgramDrafter(recipe.draft_max_len)
        self._auto = AutoLength(self.drafter.relative_cost if self.drafter else 0.0)

    def _runner(self, load: Callable[[], Any], options: Options) -> ModelRunner:
        with together(self._ranks):
            model = load()
        if any_rank(self._ranks, options.eager):
            options = replace(options, eager=True)
        with together(self._ranks):  # apart from loading, since the probe runs collectives
            return ModelRunner(model, options)

    def is_stale(self) -> bool:
        return any_rank(self._ranks, any(runner.is_stale() for runner in self.runners))

    def warm_up(self, num_draft_tokens: int | Literal["auto"]) -> None:
        runners = self.runners if self._drafts(num_draft_tokens) else [self.target]
        for name, runner in zip(("target", "drafter"), runners, strict=False):
            if not runner.is_warm:
                self._progress(f"Compiling the {name}")
                self._ranks.start_compiling()
                with together(self._ranks):
                    runner.warm_up()

    def new_loop(self, num_draft_tokens: int | Literal["auto"]) -> Loop:
        count = num_draft_tokens if self._drafts(num_draft_tokens) else 0
        length: DraftLength = self._auto if count == "auto" else FixedLength(count)
        drafter = self.drafter if count else None
        return Loop(self.target, drafter, length, ranks=self._ranks, acceptance=self._acceptance)

    def _drafts(self, num_draft_tokens: int | Literal["auto"]) -> bool:
        return not any_rank(self._ranks, self.drafter is None or num_draft_tokens == 0)


def _load_drafter(draft: Checkpoint, placement: Placement) -> Any:
    try:
        return draft.load(placement.draft)
    except CannotShard:
        if placement.draft_must_shard:
            raise
        return draft.load()
