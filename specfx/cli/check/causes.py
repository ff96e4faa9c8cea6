"""Why is acceptance low? One function for each usual cause."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from torch import nn

from specfx.cli.check.findings import Finding, Text
from specfx.cli.check.trials import FEWEST_GAINED, Score, Setting, Trials, climb, modules_of
from specfx.cli.estimates import Estimate
from specfx.decode.drafters.parts import HEAD
from specfx.decode.loop import COLLAPSED
from specfx.decode.pair import Pair
from specfx.parallel.communicator import Communicator

# A fault needs a share under the first of these, and enough samples to rule out the second.
_LEAST_COVERAGE, _USUAL_COVERAGE = 0.8, 0.9  # of a text's tokens, by a reduced vocabulary
_POOR_FIT = 0.25  # of first drafts


def context(pair: Pair, texts: list[Text]) -> Finding:
    assert pair.drafter is not None
    limit = pair.drafter.max_length
    lengths = [len(prompt) + len(answer) for prompt, answer in texts]
    if limit is None or max(lengths) <= limit:
        return Finding(
            "context", "ok", f"the longest text, of {max(lengths)} tokens, fits the drafter"
        )
    beyond = [number for number, length in enumerate(lengths, 1) if length > limit]
    remedy = "; --draft-max-len lets a head go beyond what it was trained on" if pair.wiring else ""
    return Finding(
        "context",
        "fault",
        f"there are no drafts beyond the drafter's {limit} tokens, and {len(beyond)} of "
        f"{len(texts)} texts are longer; prompt {beyond[0]} alone has "
        f"{len(texts[beyond[0] - 1][0])}{remedy}",
    )


def unloaded_weights(drafter: nn.Module, ranks: Communicator) -> Iterator[Finding]:
    """A rank's slice of zeros may be padding, so those count only if every rank has them."""
    weights = {name: weight for name, weight in drafter.named_parameters() if weight.numel()}
    broken = [name for name, weight in weights.items() if not weight.isfinite().all()]
    zeros = [name for name, weight in weights.items() if weight.ndim > 1 and not weight.any()]
    by_rank = ranks.all_gather_object((broken, zeros))
    for names, state in (
        (sorted({name for own, _ in by_rank for name in own}), "is not finite"),
        ([name for name in zeros if all(name in own for _, own in by_rank)], "is all zeros"),
    ):
        if names:
            more = f", as are {len(names) - 1} more" if len(names) > 1 else ""
            text = f"the drafter's {names[0]} {state}{more}, as if it was never loaded or trained"
            yield Finding("weights", "fault", text)


def vocabulary(pair: Pair, score: Score) -> Finding:
    if (ids := getattr(modules_of(pair)[0], "target_ids", None)) is not None:
        known = set(ids.tolist())
        share, _, most = Estimate.share_of(sum(t in known for t in score.wanted), len(score.wanted))
        if share < _LEAST_COVERAGE and most < _USUAL_COVERAGE:
            text = f"the head's {len(known)} tokens hold only {share:.0%} of these answers'"
            return Finding(
                "vocabulary", "fault", f"{text}; its d2t is wrong, or it was made for other text"
            )
    matched = sum(map(int.__eq__, score.drafted, score.wanted)) / len(score.wanted)
    remapped, (drafted, wanted) = _under_another_map(score)
    if remapped > matched + max(0.2, FEWEST_GAINED / len(score.wanted)):
        return Finding(
            "vocabulary",
            "fault",
            f"the drafter's ids are not the target's: {matched:.0%} of first drafts match, and "
            f"{remapped:.0%} would under another map, such as from {drafted} to {wanted}; "
            f"check its {'tokenizer' if ids is None else 'd2t'}",
        )
    return Finding("vocabulary", "ok", "no other map of the drafter's ids would match more")


def _under_another_map(score: Score) -> tuple[float, tuple[int, int]]:
    """The share of first drafts that a map learnt from the other positions gets right."""
    pairs = Counter(zip(score.drafted, score.wanted, strict=True))
    rivals = defaultdict(list)
    for (drafted, wanted), count in pairs.most_common():
        rivals[drafted].append((wanted, count))
    # One to one, or a drafter that always says the same would seem to mean the commonest token.
    hits: dict[int, int] = {}
    for (wanted, count), *others in rivals.values():
        if count - 1 > max((n for _, n in others), default=0):
            hits[wanted] = max(count, hits.get(wanted, 0))
    commonest = max(Counter(score.wanted).values())
    share = sum(hits.values()) / len(score.wanted) if sum(hits.values()) > commonest else 0.0
    return share, next((pair for pair, _ in pairs.most_common() if pair[0] != pair[1]), (0, 0))


def settings(pair: Pair, trials: Trials, score: Score) -> tuple[list[Finding], Score]:
    """Also returns the score of the best setting, on which other causes are then looked for."""
    found, before = list[Finding](), trials.given
    for setting, better in climb(trials, score):
        topic, change = _change(before, setting, pair)
        gain = f"the mean acceptance length is {better.length:.2f}, not {score.length:.2f}"
        found.append(Finding(topic, "fault", f"{'then, ' if found else ''}with {change}, {gain}"))
        before, score = setting, better
    fine = {
        "taps": f"no layer next to {list(before.taps)} is accepted more",
        "flags": "no other value of a flag is accepted more",
        "sharing": "borrowing more of the target's weights is not accepted more",
    }
    blamed = {each.topic for each in found}
    return found + [Finding(t, "ok", text) for t, text in fine.items() if t not in blamed], score


def _change(old: Setting, new: Setting, pair: Pair) -> tuple[str, str]:
    if new.taps != old.taps:
        better, worse = (",".join(map(str, each.taps)) for each in (new, old))
        return "taps", f"--draft-taps {better} in place of {worse}"
    for name, value in new.flags.items():
        if value != old.flags[name]:
            return "flags", f"--draft-flag {name}={str(value).lower()}"
    head, part, remedy = modules_of(pair)[0], new.borrowed[-1], "take that out of its checkpoint"
    if part == HEAD and head.lm_head.weight.equal(head.get_input_embeddings().weight):
        remedy = "its config's tie_word_embeddings shares that with its embedding"
    return "sharing", f"the target's {part} in place of the head's own ({remedy})"


def unexplained(pair: Pair, first_rate: Estimate) -> Iterator[Finding]:
    if first_rate.value < COLLAPSED and first_rate.high >= _POOR_FIT:
        yield Finding("fit", "note", "hardly a draft is accepted, but there are too few to judge")
    elif first_rate.value < COLLAPSED:
        text = "hardly a draft is accepted, and no setting helps; was it trained for this target?"
        bindings = pair.wiring.bindings if pair.wiring else ()
        if borrowed := [each.name for each in bindings if each.action == "borrowed"]:
            text += f" It shares the target's {' and '.join(borrowed)}, which is wrong if it was"
            text += " trained with its own"
        yield Finding("fit", "fault", text)
