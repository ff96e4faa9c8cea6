"""Run the real engine. Each gets a process of its own, forked so that vLLM is imported once."""

import importlib
import multiprocessing
import os
import signal
import traceback
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from unittest import mock

import pytest
from vllm import LLM, SamplingParams
from vllm.v1.executor import multiproc_executor

import specfx

TIMEOUT = 400
SETTINGS = {
    "dtype": "float32",
    "max_model_len": 128,
    "max_num_batched_tokens": 128,
    "max_num_seqs": 8,
    "kv_cache_memory_bytes": 1 << 27,
    "enable_prefix_caching": False,
    "disable_log_stats": False,
}
# Alone, so that steps have 1, 2, 3, 7 and 40 tokens; then together.
PROMPTS = [
    [(3 * place + place // 5 + length) % 8 for place in range(length)]
    for length in (1, 2, 3, 7, 40)
]

for _module in (
    "v1.worker.cpu_worker",
    "model_executor.models.llama_eagle3",
    "model_executor.models.qwen3_moe",
):
    importlib.import_module(f"vllm.{_module}")
importlib.import_module("specfx.vllm.compiling")
_forking = multiprocessing.get_context("fork")


@dataclass
class Outcome:
    tokens: list
    acceptance: dict
    reports: list  # of each worker

    def reports_of(self, role):
        """One from each worker."""
        chosen = [[report for report in own if report.role == role] for own in self.reports]
        return [report for (report,) in chosen]


def _generate(model, prompts, new_tokens, settings):
    llm = LLM(model, **SETTINGS | settings)
    sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
    prompts = [each if isinstance(each, str) else {"prompt_token_ids": each} for each in prompts]
    generate = partial(llm.generate, sampling_params=sampling, use_tqdm=False)
    results = [*(generate(each)[0] for each in prompts), *generate(prompts)]
    acceptance = {
        each.name.removeprefix("vllm:spec_decode_num_"): getattr(each, "values", None) or each.value
        for each in llm.get_metrics()
        if each.name.startswith("vllm:spec_decode_num_")
    }
    reports = specfx.vllm.reports(llm) if "compilation_config" in settings else []
    return Outcome([list(each.outputs[0].token_ids) for each in results], acceptance, reports)


def _serve(pipe, patches, *arguments):
    os.setsid()
    try:
        mock.patch.object(multiproc_executor, "get_mp_context", return_value=_forking).start()
        for patch in patches:
            patch.start()
        pipe.send(_generate(*arguments))
    except BaseException:
        pipe.send(traceback.format_exc())
    signal.pause()


@contextmanager
def started(model, prompts=PROMPTS, new_tokens=12, patches=(), **settings):
    """Gives a function that waits for the outcome."""
    ours, theirs = _forking.Pipe()
    process = _forking.Process(
        target=_serve, args=(theirs, patches, model, prompts, new_tokens, settings)
    )
    process.start()
    theirs.close()

    def outcome():
        assert ours.poll(TIMEOUT), f"the engine hung for {TIMEOUT} s"
        sent = ours.recv()
        return pytest.fail(sent, False) if isinstance(sent, str) else sent

    try:
        yield outcome
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


def run(*arguments, **settings):
    with started(*arguments, **settings) as outcome:
        return outcome()


run_on_two = partial(run, tensor_parallel_size=2, skip_tokenizer_init=True)
