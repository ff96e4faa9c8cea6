"""specfx beside transformers and Inductor: the same weights, threads and prompts, in one run."""

import platform
import resource
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers

from specfx.cli.bench import decoding, steps
from specfx.cli.bench.results import BenchResults
from specfx.decode.packed.layers import has_packed_weights, widened_copy
from specfx.decode.speculator import Speculator, current_pair
from specfx.decode.steps.cache import bytes_for
from specfx.errors import ArgumentError


def run_benchmark(
    settings: dict[str, Any],
    given: list[Any],
    chat: bool | None,
    max_new_tokens: int,
    with_inductor: bool,
    progress: Callable[[str], object],
) -> BenchResults:
    speculator = Speculator(**settings, reuse=False, on_progress=progress)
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
    layers = [layer for runner in by_model.values() for layer in runner.layers]
    memory = {
        "peak": _peak_resident_bytes(),  # before any peer has run
        "weights": sum(p.nbytes for p in {p for model in by_model for p in model.parameters()}),
        "cache": bytes_for(layers, [longest]),
    }
    results = BenchResults(_describe_machine(pair.target.model), memory=memory)

    peers = {model: model for model in by_model}
    for model in (each for each in by_model if isinstance(each, transformers.PreTrainedModel)):
        if has_packed_weights(model):
            peers[model] = widened_copy(model)
        # The peers get the attention that transformers would have chosen.
        peers[model].set_attn_implementation(model.get_correct_attn_implementation(None))
    if any(peer is not model for model, peer in peers.items()):
        results.notes.append("transformers and Inductor run on widened copies of packed weights")
    peer, draft = peers[pair.target.model], peers.get(speculator.draft_model, settings["draft"])
    decoding.compare(results, speculator, peer, draft, prompts, max_new_tokens, progress)
    (answer,) = speculator.generate(prompts[:1], max(steps.STEP_TOKENS), eos_token_id=None).tokens
    steps.compare(results, pair.target, peer, prompts[0], answer, with_inductor, progress)
    return results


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
