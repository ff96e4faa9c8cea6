"""Is the compiled model right? Eager mode against each stage, and against the decoded tokens."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor
from torch.fx import GraphModule

from specfx.backend import dynamo
from specfx.backend.reporter import GraphCall
from specfx.cli.check import distances
from specfx.cli.check.findings import Finding, Text
from specfx.cli.check.lockstep import Difference, differences
from specfx.cli.check.reference import Reference
from specfx.decode.steps.compiled_model import CompiledModel
from specfx.decode.steps.runner import ModelRunner
from specfx.ir.devices import upload
from specfx.ir.report import COMPILING, SHARDING_TOKENS
from specfx.ir.stages import Compilation
from specfx.parallel.communicator import Communicator

# Kernels take other paths for one token, for a few and for many.
_SIZE_CLASSES = (1, 16)
_SHORT_STEP = 5


def _compilation_of(call: GraphCall, runner: CompiledModel) -> Compilation:
    return next(each for each in runner.reporter.compilations or () if each.report is call.report)


def one_of_each_size(runner: CompiledModel, calls: Sequence[GraphCall]) -> list[GraphCall]:
    chosen: dict[tuple[int, int], GraphCall] = {}
    for call in calls:
        chosen.setdefault(
            (id(call.report), bisect_left(_SIZE_CLASSES, _tokens_in(call, runner))), call
        )
    return list(chosen.values())


def suspects(texts: list[Text], eager: list[Reference]) -> list[int]:
    """The longest text, and the one with the token that eager mode likes least."""
    lengths = [len(prompt) + len(answer) for prompt, answer in texts]
    margins = [
        float(_margins(x, answer).max()) for x, (_, answer) in zip(eager, texts, strict=True)
    ]
    longest = lengths.index(max(lengths))
    return [longest, margins.index(max(margins)) if max(margins) > 0 else longest]


def _margins(eager: Reference, answer: list[int]) -> Tensor:
    logits = eager.logits.cpu().double()
    return (logits.amax(-1) - logits[range(len(answer)), answer]).where(eager.sound_rows, 0)


def read_again(runner: ModelRunner, prompt: list[int], answer: list[int]) -> list[GraphCall]:
    """The calls that read a text in a long step and a short one, with the answer's logits."""
    text = prompt + answer[:-1]
    cache, cut = runner.new_cache([len(text)]), max(len(prompt), len(text) - _SHORT_STEP)
    with runner.reporter.watching() as calls:
        for first, tokens in ((len(prompt) - 1, text[:cut]), (0, text[cut:])):
            if tokens:
                keep = [*range(first, len(tokens))]
                runner.run(cache, [0], [len(tokens)], upload(tokens, runner.device), keep)
    return calls


def check_tracing(
    runner: ModelRunner, calls: list[GraphCall], eager: Reference
) -> list[Difference]:
    """The graph as it was traced, with specfx's cache and packing, against eager mode."""
    logits = []
    # The cache still holds all earlier tokens, unless a layer keeps only its latest state.
    for call in calls[-2:] if all(each.keeps_every_token for each in runner.layers) else calls:
        graph = _compilation_of(call, runner).stages.kept[0].graph
        assert graph is not None
        logits.append(
            dynamo.tensors_in(GraphModule(graph.owning_module or {}, graph)(*call.inputs))[0]
        )
    if not logits:
        return []
    ours = torch.cat(logits)[-len(eager.logits) :].cpu()
    theirs, sound = eager.logits[-len(ours) :].cpu(), eager.sound_rows[-len(ours) :]
    size = distances.usual(ours[sound], theirs[sound])
    return [Difference("traced", None, size, eager.noise)] if sound.any() else []


def check_stages(
    role: str,
    runner: CompiledModel,
    calls: Sequence[GraphCall],
    known: list[Difference],
    ranks: Communicator,
) -> Iterator[Finding]:
    reports = runner.reporter.reports
    causes = [each for report in reports for each in report.declined]
    if any(each.what == SHARDING_TOKENS for each in causes):
        yield Finding(role, "fault", f"the ranks compiled different graphs: {causes[-1].reason}")
        return
    if not calls:
        failures = [each.reason for each in causes if each.what == COMPILING]
        text = f"compiling {failures[0]}" if failures else "no graph of it ran, so none is compared"
        yield Finding(role, "fault" if failures else "note", text)
        return

    own = known + [
        difference._replace(tokens=_tokens_in(call, runner))
        for call in calls
        for difference in differences(
            _compilation_of(call, runner), call.inputs, runner.model.dtype
        )
    ]
    yield from _judged(role, [*chain(*ranks.all_gather_object(own))], runner.model.dtype)


def _tokens_in(call: GraphCall, runner: CompiledModel) -> int:
    return len(call.inputs[list(_compilation_of(call, runner).stages.input_names).index("tokens")])


def _judged(role: str, found: list[Difference], dtype: torch.dtype) -> Iterator[Finding]:
    """The first stage that diverges ends the list, since later ones only inherit its fault."""
    in_results = max((each.noise for each in found if not each.op), default=0.0)

    def usual(each: Difference) -> float:
        return (distances.bound_for_one_op if each.op else distances.bound_for_a_model)(dtype)

    def bound(each: Difference) -> float:
        return max(usual(each), distances.NOISE_MARGIN * (each.noise if each.op else in_results))

    for stage in dict.fromkeys(each.stage for each in found):
        own = [each for each in found if each.stage == stage]
        of_ops, of_results = [e for e in own if e.op], [e for e in own if not e.op]
        if fault := next((e for e in (*of_ops, *of_results) if not e.size <= bound(e)), None):
            what = fault.op or ("the result, though no op by itself," if of_ops else "the result")
            step = f"in a step of {fault.tokens} {'tokens' if fault.tokens > 1 else 'token'}"
            where = step if fault.tokens else "from eager mode's"
            text = (
                f"{what} is off by {fault.size:.1e} {where}; rounding explains {bound(fault):.1e}"
            )
            yield Finding(f"{role}: {stage}", "fault", text)
            return
        parts = ("each op", of_ops), ("the result", of_results)
        text = ", ".join(f"{what} is {_closeness(group)}" for what, group in parts if group)
        if any(each.size > usual(each) for each in own):
            text += "; that is more than usual, but rounding moves these values as far"
        yield Finding(f"{role}: {stage}", "ok", text)


def _closeness(found: list[Difference]) -> str:
    return f"within {size:.1e}" if (size := max(each.size for each in found)) else "equal"


def check_tokens(
    answers: list[list[int]], eager: list[Reference], has_routers: bool, stages_agree: bool
) -> Finding:
    """Eager mode reads each answer, so one difference does not hide the positions after it."""
    total, differing = sum(int(each.sound_rows.sum()) for each in eager), []
    for number, (answer, reference) in enumerate(zip(answers, eager, strict=True), 1):
        rows, dtype = reference.logits.cpu().double(), reference.logits.dtype
        margins, sound = _margins(reference, answer), reference.sound_rows
        # Two logits move, and each is rounded to its own dtype at the end.
        noise = distances.bound_for_a_model(dtype) * rows.nan_to_num(0, 0, 0).std(-1)
        noise += 2 * torch.finfo(dtype).eps * rows.amax(-1).abs()
        noise.clamp_(min=reference.logit_noise)
        differing += [
            (number, place + 1, float(margins[place]), float(noise[place]))
            for place, best in enumerate(rows.argmax(-1).tolist())
            if best != answer[place] and sound[place]
        ]
    if not differing and (unknown := sum(map(len, answers)) - total):
        where = f"{unknown} of {unknown + total} tokens"
        text = f"eager mode's logits are not finite at {where}, so those are not compared"
        rest = f"; the other {total} are those that it picks" if total else ""
        return Finding("tokens", "note", f"{text}{rest}. Try --dtype float32")
    if not differing:
        return Finding("tokens", "ok", f"all {total} are those that eager mode picks")
    beyond = [each for each in differing if not each[2] <= each[3]]
    number, place, margin, allowed = (beyond or differing)[0]
    text = (
        f"{len(differing)} of {total} differ from eager mode's; at token {place} of answer "
        f"{number} it prefers another by {margin:.3g}, and rounding explains {allowed:.3g}"
    )
    if not beyond:
        return Finding("tokens", "note", f"{text}: near ties, not a bug")
    if has_routers and stages_agree and len(beyond) <= total // 50:
        return Finding("tokens", "note", f"{text}; every op agrees, so a router had a near tie")
    return Finding("tokens", "fault", f"{text}: a bug")
