"""Decode real prompts, and answer: is the compiled model right, and why is acceptance low?"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from specfx.backend.reporter import GraphCall
from specfx.cli.check import causes, correctness, speed
from specfx.cli.check.findings import CheckResults, Finding, Text
from specfx.cli.check.reference import reference_for
from specfx.cli.check.rounding import rounding_of
from specfx.cli.check.trials import Trials
from specfx.cli.estimates import Estimate
from specfx.decode.loading.vocabularies import VocabularyError
from specfx.decode.loop import BadLogits
from specfx.decode.sequence import SeqState
from specfx.decode.speculator import Speculator, current_pair
from specfx.decode.steps.compiled_model import CompiledModel

_FEW_TOKENS = 8


@dataclass
class Checker:
    """Runs all the checks. With a mesh among the Speculator's settings, every rank runs one."""

    progress: Callable[[str], object]
    only_speed: bool = False
    results: CheckResults = field(default_factory=CheckResults)

    def run(
        self, settings: dict[str, Any], given: list[Any], chat: bool | None, tokens: int
    ) -> CheckResults:
        self._speculator = self._load({**settings, "max_batch_size": 1, "reuse": False})
        self._pair = current_pair(self._speculator)
        self._ranks = self._pair.ranks
        self._prompts = self._pair.encoder.encode_or_samples(given, chat)
        for runner in (
            () if self.only_speed else self._pair.runners
        ):  # which rules out stored graphs
            runner.reporter.compilations = []
        self._speculator.warm_up()
        with torch.inference_mode():
            failure = self._decode(tokens)
            if not self.only_speed:
                self.results.correctness += self._correctness(failure)
            elif failure:
                self.results.correctness.append(Finding("tokens", "fault", failure))
            if self._pair.drafter and not failure:
                self.results.acceptance += self._acceptance()
        return self.results

    def _load(self, settings: dict[str, Any]) -> Speculator:
        try:
            return Speculator(**settings, on_progress=self.progress)
        except VocabularyError as error:
            self.results.acceptance.append(Finding("vocabulary", "fault", str(error)))
        alone = {key: value for key, value in settings.items() if not key.startswith("draft")}
        return Speculator(**alone, on_progress=self.progress)

    def _decode(self, tokens: int) -> str | None:
        """Returns why an answer could not go on, if one could not."""
        self.progress("Decoding")
        self._answers: list[list[int]] = [[] for _ in self._prompts]
        self._texts: list[Text] = list(zip(self._prompts, self._answers, strict=True))
        try:
            result = self._speculator.generate(
                self._prompts,
                tokens,
                on_chunk=lambda new: self._answers[new.index].extend(new.tokens),
            )
        except BadLogits as error:
            failed, failure = list(range(len(self._prompts))), str(error)
        else:
            self._stats = result.stats
            failed = [at for at, reason in enumerate(result.finish_reasons) if reason == "error"]
            if not failed:
                return None
            failure = f"the target's logits in answer {failed[0] + 1} have a NaN or no finite value"
        for at in failed:
            self._answers[at].append(0)  # so that the failed step is read
        return failure

    def _usual_calls(self) -> dict[CompiledModel, list[GraphCall]]:
        """Of a batch with drafts, and of one sequence without. Few, since each holds a cache."""
        pair, short = self._pair, min(self._prompts, key=len)
        batches = {self._speculator.num_draft_tokens: [short, short[-2:]], 0: [short]}
        with ExitStack() as stack, suppress(BadLogits):
            calls = {r: stack.enter_context(r.reporter.watching()) for r in pair.runners}
            for drafts, batch in batches.items():
                sequences = [
                    SeqState([*own], min(len(own) + _FEW_TOKENS, pair.encoder.context))
                    for own in batch
                ]
                list(pair.new_loop(drafts).run(sequences))
        return {runner: correctness.one_of_each_size(runner, own) for runner, own in calls.items()}

    def _correctness(self, failure: str | None) -> list[Finding]:
        self.progress("Comparing the stages with eager mode")
        target, texts = self._pair.target, self._texts
        rounding = next(filter(None, map(rounding_of, target.reporter.reports)), None)
        eager = [reference_for(target.model, *text, rounding) for text in texts]
        calls, tracing = self._usual_calls(), []
        own = calls.pop(target)
        for at in dict.fromkeys(self._ranks.broadcast(correctness.suspects(texts, eager))):
            again = correctness.read_again(target, *texts[at])
            own += again[-2:]  # of a long prompt, the last piece will do
            tracing += correctness.check_tracing(target, again, eager[at])
        found = list(correctness.check_stages("target", target, own, tracing, self._ranks))
        if failure:
            is_finite = all(each.sound_rows.all() for each in eager)
            state = "are finite" if is_finite else "are no better"
            return [*found, Finding("tokens", "fault", f"{failure}. Eager mode's {state}")]

        has_routers = any(report.is_moe for report in target.reporter.reports)
        stages_agree = all(each.verdict != "fault" for each in found)
        found.append(correctness.check_tokens(self._answers, eager, has_routers, stages_agree))
        for number, (runner, own) in enumerate(calls.items(), 1):
            name = f"drafter graph {number}" if len(calls) > 1 else "drafter"
            found += correctness.check_stages(name, runner, own, [], self._ranks)
        return found

    def _acceptance(self) -> Iterator[Finding]:
        pair, stats, results = self._pair, self._stats, self.results
        results.acceptance_by_position = rates = stats.acceptance_by_position
        results.mean_acceptance_length = stats.mean_acceptance_length if rates else None
        shares = [Estimate.share_of(n, stats.num_drafts) for n in stats.num_accepted_by_position]
        results.num_drafts = stats.num_drafts
        results.acceptance_spreads = [each.spread for each in shares]
        found = [causes.context(pair, self._texts)]
        seeks_causes = pair.draft_model is not None and not self.only_speed
        if seeks_causes:
            found += self._wiring()
        yield from found
        if not rates:
            yield Finding("cost", "note", "there were no drafts, so nothing is gained")
            return
        if seeks_causes and all(each.verdict != "fault" for each in found):
            yield from causes.unexplained(pair, shares[0])
        yield self._cost(len(rates))

    def _cost(self, longest: int) -> Finding:
        self.progress("Timing rounds")
        texts, results = self._texts, self.results
        own = speed.time_rounds(self._pair, texts, longest), speed.time_auto(self._pair, texts)
        times, auto = self._ranks.all_gather_object(own)[0]
        gains = speed.speed_ups(self._stats, times)
        results.speed_ups = {count: each.value for count, each in gains.items()}
        results.speed_up_spreads = {count: each.spread for count, each in gains.items()}
        if auto:
            results.auto_speed_up, results.speed_up_spreads["auto"] = auto.value, auto.spread
        return speed.judge_cost(self._stats, times, auto)

    def _wiring(self) -> Iterator[Finding]:
        pair = self._pair
        assert pair.draft_model is not None
        broken = list(causes.unloaded_weights(pair.draft_model, self._ranks))
        yield from broken or [Finding("weights", "ok", "none is all zeros or not finite")]
        if broken:
            return
        self.progress("Trying other settings of the drafter")
        trials = Trials(pair.config, self._texts)
        if (score := trials.score(trials.given)) is None:
            yield Finding("settings", "note", "the answers have too few drafts to try others")
            return
        if pair.wiring:
            found, score = causes.settings(pair, trials, score)
            yield from found
        yield causes.vocabulary(pair, score)
