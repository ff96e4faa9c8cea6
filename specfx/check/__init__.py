"""Decode real prompts, and answer: is the compiled model right, and why is acceptance low?"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from specfx.check import causes, correctness, speed
from specfx.check.findings import Finding, Results
from specfx.check.trials import Trials
from specfx.checkpoints import VocabularyError
from specfx.decode.compiled_model import CompiledModel
from specfx.prompts import SAMPLE_PROMPTS
from specfx.reporter import GraphCall
from specfx.speculator import Speculator


@dataclass
class Checker:
    """With a mesh among the Speculator's settings, every rank runs one."""

    progress: Callable[[str], object]
    results: Results = field(default_factory=Results)

    def run(
        self, settings: dict[str, Any], given: list[Any], chat: bool | None, tokens: int
    ) -> Results:
        self._speculator = self._load({**settings, "max_batch_size": 1})
        self._pair, self._ranks = self._speculator._pair, self._speculator._ranks
        self._prompts = self._pair.encoder.encode_all(given or SAMPLE_PROMPTS, chat)
        for runner in self._pair.runners:
            runner.reporter.compilations = []
        self._speculator.warm_up()
        with torch.inference_mode():
            self.results.correctness += self._correctness(self._decode(tokens))
            if self._pair.drafter:
                self.results.acceptance += self._acceptance()
        return self.results

    def _load(self, settings: dict[str, Any]) -> Speculator:
        try:
            return Speculator(**settings, on_progress=self.progress)
        except VocabularyError as error:
            self.results.acceptance.append(Finding("vocabulary", "fault", str(error)))
        settings["draft"] = None
        return Speculator(**settings, on_progress=self.progress)

    def _decode(self, tokens: int) -> dict[CompiledModel, list[GraphCall]]:
        """Returns the graph calls of the shortest prompt alone, since each holds a cache."""
        self.progress("Decoding")
        out = self._speculator.generate(self._prompts, tokens)
        self._answers, self._stats = out.tokens, out.stats
        length, shortest = self._speculator.num_draft_tokens, [min(self._prompts, key=len)]
        with ExitStack() as stack:
            calls = {r: stack.enter_context(r.reporter.watching()) for r in self._pair.runners}
            for self._speculator.num_draft_tokens in (0, length):
                self._speculator.generate(shortest, min(tokens, 8), eos_token_id=None)
        return calls

    def _correctness(self, calls: dict[CompiledModel, list[GraphCall]]) -> list[Finding]:
        self.progress("Comparing the stages with eager mode")
        target, texts = self._pair.target, list(zip(self._prompts, self._answers, strict=True))
        eager = [correctness.eager_logits(target.model, *text) for text in texts]
        at = self._prompts.index(min(self._prompts, key=len))
        again = correctness.read_again(target, *texts[at])
        tracing = correctness.check_tracing(target, again, eager[at])
        own = [*reversed(again), *calls.pop(target)]
        found = list(correctness.check_stages("target", target, own, tracing, self._ranks))
        has_routers = any(report.is_moe for report in target.reporter.reports)
        stages_agree = all(each.verdict != "fault" for each in found)
        found.append(correctness.check_tokens(self._answers, eager, has_routers, stages_agree))
        for number, (runner, own) in enumerate(calls.items(), 1):
            name = "drafter" + f" graph {number}" * (len(calls) > 1)
            found += correctness.check_stages(name, runner, own, [], self._ranks)
        return found

    def _acceptance(self) -> Iterator[Finding]:
        pair, stats, results = self._pair, self._stats, self.results
        results.acceptance_by_position = rates = stats.acceptance_by_position
        results.mean_acceptance_length = stats.mean_acceptance_length if rates else None
        found = [causes.context(pair, self._prompts, self._answers)]
        if pair.draft_model is not None:
            found += self._wiring()
        yield from found
        if not rates:
            yield Finding("cost", "note", "there were no drafts, so nothing is gained")
            return
        if pair.draft_model is not None and all(each.verdict != "fault" for each in found):
            yield from causes.unexplained(pair, rates[0])
        self.progress("Timing rounds")
        times = speed.time_rounds(pair, self._prompts, len(rates))
        times = self._ranks.everyones(times)[0]
        results.speed_ups = speed.speed_ups(stats, times)
        yield speed.judge_cost(stats, times)

    def _wiring(self) -> Iterator[Finding]:
        pair = self._pair
        assert pair.draft_model is not None
        broken = list(causes.unloaded_weights(pair.draft_model, self._ranks))
        yield from broken or [Finding("weights", "ok", "none is all zeros or not finite")]
        if broken:
            return
        self.progress("Trying other settings of the drafter")
        trials = Trials(self._speculator._recipe, self._prompts, self._answers)
        if (score := trials.score(trials.given)) is None:
            yield Finding("settings", "note", "the answers have too few drafts to try others")
            return
        if pair.wiring:
            found, score = causes.settings(pair, trials, score)
            yield from found
        yield causes.vocabulary(pair, score)
