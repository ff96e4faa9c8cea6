"""One target step after a prompt: specfx against eager PyTorch and Inductor."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import StaticCache

from specfx import dynamo
from specfx.bench.timing import median_milliseconds
from specfx.decode.runner import ModelRunner
from specfx.ir.errors import summarise

STEP_TOKENS = (1, 5)
_REPEATS = 15
EXTRA_POSITIONS = max(STEP_TOKENS) * (_REPEATS + 2)  # a peer's cache does not roll back

Step = Callable[[], torch.Tensor]


@torch.no_grad()
def compare(
    runner: ModelRunner, prompt: list[int], with_inductor: bool, progress: Callable[[str], object]
) -> tuple[dict[str, dict[int, float]], list[str]]:
    """Each system's median milliseconds by tokens in the step, and notes on any that failed."""
    model, notes = runner.model, []
    peers: dict[str, Any] = {"eager": model}
    if with_inductor:
        # Inductor at its best: a graph for each exact shape, with and without repacked weights.
        peers["Inductor"] = torch.compile(model, dynamic=False)
        peers["Inductor, frozen"] = dynamo.frozen_inductor(model)

    steps = {"specfx": {count: _our_step(runner, prompt, count) for count in STEP_TOKENS}}
    for name, forward in peers.items():
        progress(f"Preparing the step of: {name}")
        try:
            steps[name] = {
                count: _their_step(model, forward, prompt, count) for count in STEP_TOKENS
            }
        except Exception as error:  # a peer's failure is a result too
            notes.append(f"{name} did not run ({summarise(error)})")

    progress("Timing steps")
    runs = [partial(_finish, step) for each in steps.values() for step in each.values()]
    times = iter(median_milliseconds(runs, _REPEATS))
    return {name: {count: next(times) for count in each} for name, each in steps.items()}, notes


def _finish(step: Step) -> None:
    step().argmax(-1).tolist()  # waits for the device, as decoding would


def _our_step(runner: ModelRunner, prompt: list[int], count: int) -> Step:
    cache = runner.new_cache([len(prompt) + count])
    ids = cache.lengths.new_tensor(prompt)
    runner.run(cache, [0], [len(prompt)], ids, keep=[0])

    def step() -> torch.Tensor:
        cache.roll_back([0], [len(prompt)])
        return runner.run(cache, [0], [count], ids[:1].repeat(count), list(range(count))).logits

    return step


def _their_step(model: Any, forward: Any, prompt: list[int], count: int) -> Step:
    # Just large enough for every repeat, since attention reads all of a static cache.
    cache = StaticCache(config=model.config, max_cache_len=len(prompt) + count * (_REPEATS + 2))
    ids = torch.tensor([prompt], device=model.device)
    # transformers renamed the argument.
    parameters = inspect.signature(model.forward).parameters
    with_cache = {"cache" if "cache" in parameters else "past_key_values": cache}
    model(ids, **with_cache)

    def step() -> torch.Tensor:
        logits: torch.Tensor = forward(ids[:, :1].repeat(1, count), **with_cache).logits
        return logits

    step()  # compiles
    return step
