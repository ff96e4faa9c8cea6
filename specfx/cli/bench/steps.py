"""One target step after a prompt: specfx against eager PyTorch and Inductor."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import StaticCache

from specfx.backend.dynamo import Function
from specfx.cli.bench.reading import read, weights_used
from specfx.cli.bench.results import BenchResults
from specfx.cli.bench.timing import milliseconds
from specfx.decode.steps.cache import BatchCache
from specfx.decode.steps.packed_cache import cache_keyword
from specfx.decode.steps.runner import ModelRunner
from specfx.errors import Unavailable, summarise
from specfx.ir.devices import upload

STEP_TOKENS = (1, 5)
_REPEATS = 15
EXTRA_POSITIONS = max(STEP_TOKENS) * (_REPEATS + 2)  # a peer's cache does not roll back

RunStep = Callable[[], torch.Tensor]


@torch.no_grad()
def compare(
    results: BenchResults,
    runner: ModelRunner,
    model: Any,
    prompt: list[int],
    answer: list[int],
    with_inductor: bool,
    progress: Callable[[str], object],
) -> None:
    """Steps hold the first tokens of `answer`. Copies of one would choose the same experts."""
    notes = results.notes
    tokens = {count: answer[:count] for count in STEP_TOKENS}
    peers: dict[str, Any] = {"eager": model}
    if with_inductor and model.device.type == "cuda":
        peers["Inductor"] = torch.compile(model, dynamic=False, mode="reduce-overhead")
    elif with_inductor:
        # Inductor at its best: a graph for each exact shape, with and without repacked weights.
        peers["Inductor"] = torch.compile(model, dynamic=False)
        peers["Inductor, frozen"] = frozen_inductor(model)

    steps = {"specfx": [our_step(runner, prompt, ids) for ids in tokens.values()]}
    for name, forward in peers.items():
        progress(f"Preparing the step of: {name}")
        try:
            steps[name] = [their_step(model, forward, prompt, ids) for ids in tokens.values()]
        except Exception as error:  # a peer's failure is a result too
            notes.append(f"{name} did not run ({summarise(error)})")

    runs: list[Callable[[], object]] = [
        partial(_finish, s) for each in steps.values() for s in each
    ]
    if model.device.type == "cpu":
        try:
            runs += [read(weights_used(runner.model, prompt, ids)) for ids in tokens.values()]
        except Unavailable as error:
            notes.append(f"reading the weights was not timed ({error})")
    progress("Timing steps")
    times = iter(milliseconds(runs, _REPEATS))
    results.step_ms = {name: {count: next(times) for count in tokens} for name in steps}
    results.reading_ms = dict(zip(tokens, times, strict=False))


def _finish(step: RunStep) -> None:
    step().argmax(-1).tolist()  # waits for the device, as decoding would


def our_step(runner: ModelRunner, prompt: list[int], tokens: list[int], room: int = 0) -> RunStep:
    """A step that verifies `tokens` after a prompt, in a cache with at least so much `room`."""
    cache = runner.new_cache([max(room, len(prompt) + len(tokens))], drafts=len(tokens))
    runner.read_on(cache, {0: prompt})
    return repeatable_step(runner, cache, tokens)


def repeatable_step(
    runner: ModelRunner, cache: BatchCache, tokens: list[int], is_a_prompt: bool = False
) -> RunStep:
    """Each call appends `tokens` to what the cache's first row holds now."""
    length, count = cache.lengths[0], len(tokens)
    keep, drafts = ([count - 1], 0) if is_a_prompt else ([*range(count)], count)

    def step() -> torch.Tensor:
        cache.roll_back([0], [length])
        ids = upload(tokens, runner.device)
        return runner.run(cache, [0], [count], ids, keep, drafts=[drafts]).logits

    return step


def their_step(
    model: Any, forward: Any, prompt: list[int], tokens: list[int], calls: int = _REPEATS + 2
) -> RunStep:
    # Just large enough for all calls, since attention reads all of a static cache.
    with_cache = their_cache(model, prompt, len(prompt) + len(tokens) * calls)

    def step() -> torch.Tensor:
        ids = torch.tensor([tokens], device=model.device)
        logits: torch.Tensor = forward(ids, **with_cache).logits
        return logits

    step()  # compiles
    return step


def their_cache(model: Any, prompt: list[int], slots: int) -> dict[str, StaticCache]:
    """A static cache that holds the prompt, as an argument of the model's `forward`."""
    name = cache_keyword(model) or "past_key_values"
    with_cache = {name: StaticCache(config=model.config, max_cache_len=slots)}
    model(torch.tensor([prompt], device=model.device), **with_cache)
    return with_cache


def frozen_inductor(model: Function) -> Function:
    """The benchmark's peer. Dynamo must see the setting too, or the weights stay graph inputs."""
    from torch._inductor import config

    compiled = torch.compile(model, dynamic=False, options={"freezing": True})

    def call(*args: Any, **kwargs: Any) -> Any:
        with config.patch(freezing=True):
            return compiled(*args, **kwargs)

    return call
