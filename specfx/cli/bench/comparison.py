"""specfx beside transformers and Inductor: the same weights, threads and prompts, in one run."""

import platform
import resource
import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
import transformers

from specfx.cli.bench import decoding, steps
from specfx.decode.speculator import Speculator, current_pair
from specfx.decode.spread import Figure
from specfx.errors import ArgumentError


@dataclass(frozen=True)
class Memory:
    """What specfx takes, in bytes. `peak` is the resident size before any peer has run."""

    peak: int
    weights: int
    cache: int


@dataclass(frozen=True)
class BenchResults:
    machine: str
    mean_acceptance_length: float
    lossless: bool
    memory: Memory
    notes: list[str]
    timed: dict[str, Any]  # tables of figures

    def as_json(self) -> dict[str, Any]:
        """`spreads` repeats the keys of the timed figures, with the low and high end of each."""
        untimed = {name: value for name, value in asdict(self).items() if name != "timed"}
        return untimed | _each(self.timed, "value") | {"spreads": _each(self.timed, "spread")}


def run_benchmark(
    settings: dict[str, Any],
    given: list[Any],
    chat: bool | None,
    max_new_tokens: int,
    with_inductor: bool,
    progress: Callable[[str], object],
) -> BenchResults:
    speculator = Speculator(**settings, on_progress=progress)
    pair = current_pair(speculator)
    encoder, by_model = pair.encoder, {runner.model: runner for runner in pair.runners}
    prompts = encoder.encode_or_samples(given, chat)
    longest = max(map(len, prompts)) + max_new_tokens
    needed = max(longest, len(prompts[0]) + steps.EXTRA_POSITIONS)
    if needed > encoder.context:
        raise ArgumentError(
            f"the benchmark needs {needed} positions; the context is {encoder.context_words}"
        )

    speculator.warm_up()
    progress("Measuring specfx's memory")
    speculator.generate([max(prompts, key=len)], max_new_tokens, eos_token_id=None)
    memory = Memory(
        _peak_resident_bytes(),
        weights=sum(p.nbytes for p in {p for model in by_model for p in model.parameters()}),
        cache=longest * sum(layer.bytes_per_token for r in by_model.values() for layer in r.layers),
    )

    for model in by_model:  # the peers get the attention that transformers would have chosen
        if isinstance(model, transformers.PreTrainedModel):
            model.set_attn_implementation(model.get_correct_attn_implementation(None))
    target, draft = pair.target.model, speculator.draft_model or settings["draft"]
    decoded = decoding.compare(speculator, target, draft, prompts, max_new_tokens, progress)
    (answer,) = speculator.generate(prompts[:1], max(steps.STEP_TOKENS), eos_token_id=None).tokens
    stepped = steps.compare(pair.target, prompts[0], answer, with_inductor, progress)
    timed: dict[str, Any] = {
        "step_ms": stepped.steps,
        "reading_ms": stepped.reading,
        "tokens_per_second": decoded.whole,
        "tokens_per_second_after_prompt": decoded.after_prompt,
    }
    machine, notes = _describe_machine(target), [*decoded.notes, *stepped.notes]
    length = decoded.mean_acceptance_length
    return BenchResults(machine, length, decoded.lossless, memory, notes, timed)


def _each(figures: Mapping[Any, Any], part: str) -> dict[Any, Any]:
    return {
        key: getattr(own, part) if isinstance(own, Figure) else _each(own, part)
        for key, own in figures.items()
    }


def _peak_resident_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _describe_machine(model: transformers.PreTrainedModel) -> str:
    processor = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return (
        f"{processor}, {torch.backends.cpu.get_cpu_capability()}, "
        f"{torch.get_num_threads()} threads; {model.dtype} on {model.device}; "
        f"torch {torch.__version__}, transformers {transformers.__version__}"
    )
