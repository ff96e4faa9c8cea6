"""vLLM's engine with and without specfx. Run it in an environment that has vLLM.

Each setup starts twice, on empty caches and then on its own. The second engines take turns.
"""

import argparse
import multiprocessing
import os
import signal
import tempfile
import time
from contextlib import ExitStack, contextmanager
from statistics import median

import torch

import specfx

PROMPTS = [
    "Write a Python function that checks whether a number is prime.",
    "Explain why the sky is blue.",
    "Summarise the plot of Hamlet.",
    "What is 17 times 23? Show your steps.",
]
NEW_TOKENS = 32
SETUPS = {
    "vLLM, eager": {"enforce_eager": True},
    "vLLM, Inductor": {},
    "specfx": {"compilation_config": specfx.vllm.compilation_config()},
}
CASES = ("Tokens/s, one prompt at a time", "In a batch of 4", "Of a 512-token prompt")
CACHES = ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "SPECFX_CACHE_DIR")


def serve(pipe, model, settings):
    """Sends the seconds to its first token, and then the rate of each case that is asked for."""
    os.setsid()
    from vllm import LLM, SamplingParams

    def seconds(batches, new_tokens):
        sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
        began = time.perf_counter()
        for batch in batches:
            llm.generate(batch, sampling, use_tqdm=False)
        return time.perf_counter() - began

    def chat(prompt):
        messages = [{"role": "user", "content": prompt}]
        return llm.get_tokenizer().apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )

    began = time.perf_counter()
    llm = LLM(model, max_model_len=1024, kv_cache_memory_bytes=1 << 30, **settings)
    seconds([PROMPTS[:1]], 1)
    start = time.perf_counter() - began

    prompts, generated = list(map(chat, PROMPTS)), len(PROMPTS) * NEW_TOKENS
    cases = [
        ([[prompt] for prompt in prompts], NEW_TOKENS, generated),
        ([prompts], NEW_TOKENS, generated),
        ([[{"prompt_token_ids": list(range(100, 612))}]], 1, 512),
    ]
    for batches, _, _ in cases:
        seconds(batches, 4)
    pipe.send(start)
    while True:
        batches, new_tokens, counted = cases[pipe.recv()]
        pipe.send(counted / seconds(batches, new_tokens))


@contextmanager
def engine(*arguments):
    """Its start, and a function that times a case. Between those it is stopped, lest it spin."""
    spawning = multiprocessing.get_context("spawn")
    ours, theirs = spawning.Pipe()
    (process := spawning.Process(target=serve, args=(theirs, *arguments))).start()
    theirs.close()

    def answer():
        figure = ours.recv()
        os.killpg(process.pid, signal.SIGSTOP)
        return figure

    def rate(case):
        os.killpg(process.pid, signal.SIGCONT)
        ours.send(case)
        return answer()

    try:
        yield answer(), rate
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.join()


def compare(model, common, repeats):
    starts, timers = {}, {}
    rates = {name: [[] for _ in CASES] for name in SETUPS}
    with ExitStack() as stack:
        for name, settings in SETUPS.items():
            os.environ.update(
                dict.fromkeys(CACHES, stack.enter_context(tempfile.TemporaryDirectory()))
            )
            with engine(model, common | settings) as (cold, _):
                pass
            warm, timers[name] = stack.enter_context(engine(model, common | settings))
            starts[name] = cold, warm
        for case in [*range(len(CASES))] * repeats:
            for name, rate in timers.items():
                rates[name][case].append(rate(case))

    print(f"| Setup | Cold start, s | Warm start, s | {' | '.join(CASES)} |\n{'|---' * 6}|")
    for name in SETUPS:
        figures = *starts[name], *map(median, rates[name])
        print(f"| {name} | {' | '.join(f'{each:.1f}' for each in figures)} |")
    cells = []
    for *peers, ours in zip(*rates.values(), strict=True):
        ratios = [own / other for own, other in zip(ours, max(peers, key=median), strict=True)]
        cells.append(f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})")
    print(f"| Over vLLM's better mode | | | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft", help="a draft model, for 3 tokens a round")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_LOGGING_LEVEL="ERROR", VLLM_HOST_IP="127.0.0.1")
    common = {"enable_prefix_caching": False, "dtype": arguments.dtype}
    if not torch.accelerator.is_available():
        # In one process, since vLLM would otherwise keep a core from the model.
        os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_ENABLE_V1_MULTIPROCESSING="0")
        common["distributed_executor_backend"] = "uni"
    if arguments.draft:
        speculation = {"method": "draft_model", "num_speculative_tokens": 3}
        common["speculative_config"] = {"model": arguments.draft, **speculation}
    compare(arguments.model, common, arguments.repeats)


if __name__ == "__main__":
    main()
