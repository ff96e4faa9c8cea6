"""vLLM's engine with and without specfx. Run it in an environment that has vLLM."""

import argparse
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import median

import torch

import specfx

PROMPTS = [
    "Write a Python function that checks whether a number is prime.",
    "Explain why the sky is blue.",
    "Summarise the plot of Hamlet.",
    "What is 17 times 23? Show your steps.",
]
NEW_TOKENS = 64
SETUPS = {
    "vLLM, eager": {"enforce_eager": True},
    "vLLM, Inductor": {},
    "specfx": {"compilation_config": specfx.vllm.compilation_config()},
}


def measure(model, settings, repeats):
    from vllm import LLM, SamplingParams

    began = time.perf_counter()
    llm = LLM(model, max_model_len=1024, kv_cache_memory_bytes=1 << 30, **settings)
    start = time.perf_counter() - began

    def rate(batches, new_tokens, counted):
        sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
        began = time.perf_counter()
        for batch in batches:
            llm.generate(batch, sampling, use_tqdm=False)
        return counted / (time.perf_counter() - began)

    def chat(prompt):
        messages = [{"role": "user", "content": prompt}]
        return llm.get_tokenizer().apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )

    prompts, generated = list(map(chat, PROMPTS)), len(PROMPTS) * NEW_TOKENS
    cases = [
        ([[prompt] for prompt in prompts], NEW_TOKENS, generated),
        ([prompts], NEW_TOKENS, generated),
        ([[{"prompt_token_ids": list(range(100, 612))}]], 1, 512),
    ]
    rate([prompts], 4, 1)
    return start, *(median(rate(*case) for _ in range(repeats)) for case in cases)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft", help="a draft model, for 3 tokens a round")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_LOGGING_LEVEL="ERROR", VLLM_HOST_IP="127.0.0.1")
    if not torch.accelerator.is_available():
        os.environ.setdefault("VLLM_TARGET_DEVICE", "cpu")
    common = {"enable_prefix_caching": False, "dtype": arguments.dtype}
    if arguments.draft:
        speculation = {"method": "draft_model", "num_speculative_tokens": 3}
        common["speculative_config"] = {"model": arguments.draft, **speculation}

    print("| Setup | Start, s | Tokens/s, alone | In a batch of 4 | Of a 512-token prompt |")
    print("|---" * 5 + "|")
    for name, settings in SETUPS.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            figures = pool.submit(measure, arguments.model, common | settings, arguments.repeats)
            print(
                f"| {name} | " + " | ".join(f"{x:.1f}" for x in figures.result()) + " |", flush=True
            )


if __name__ == "__main__":
    main()
