"""Distil an EAGLE-3 head from a model's own answers, save it, and decode with it."""

import argparse
import inspect
import itertools
import random
import time
from pathlib import Path

import torch
from eagle3 import Head
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import specfx

TASKS = (
    "Explain {} in simple words.",
    "Give me three facts about {}.",
    "Write a short story about {}.",
    "Why should one learn about {}?",
    "What do people get wrong about {}?",
    "Write an email to a friend about {}.",
    "Make a plan for a lesson on {}.",
    "Write a Python class that models {}.",
)
TOPICS = (
    "volcanoes, libraries, rivers, chess, bread, trains, the moon, bees, music, money, sleep, "
    "gardens, bridges, maps, the weather, football, coffee, elections, robots, forests, "
    "hospitals, painting, electricity, whales, deserts, bicycles, languages, museums, vaccines, "
    "farming, computers, mountains, friendship, recycling, photography, the ocean, banks, "
    "theatre, dogs, calendars, airports, cooking, glaciers, schools, running, telescopes, cities, "
    "poetry"
)
UNSEEN = (
    "Explain tides in simple words.",
    "Write a short story about a lighthouse.",
    "How do I keep a house plant alive?",
    "What is the difference between a virus and a bacterium?",
    "Write a Python function that merges two sorted lists.",
    "Suggest a weekend trip for a family with small children.",
    "Summarise the causes of the industrial revolution.",
    "What should I look for when buying a used car?",
)


@torch.no_grad()
def answers(target, tokenizer, prompts, taps, length):
    """Tokens, tapped states, last states, and which tokens are the target's own."""
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    encoded = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    # Rows of one length need no padding: a shorter prompt is completed by its own answer.
    first = min(map(len, encoded))
    fed, seen = torch.tensor([ids[:first] for ids in encoded]), []
    name = "cache" if "cache" in inspect.signature(target.forward).parameters else "past_key_values"
    cache = {name: DynamicCache()}  # transformers renamed the argument
    for position in range(first, length + 1):
        out = target(fed, **cache, output_hidden_states=True, logits_to_keep=1)
        states = torch.stack([out.hidden_states[tap] for tap in (*taps, -1)], 2)
        seen.append((fed, states.bfloat16()))
        drawn = (out.logits[:, -1] / 0.7).softmax(-1).multinomial(1)[:, 0].tolist()
        following = [
            ids[position] if position < len(ids) else own
            for ids, own in zip(encoded, drawn, strict=True)
        ]
        fed = torch.tensor(following)[:, None]
    tokens, states = (torch.cat(each, 1) for each in zip(*seen, strict=True))
    is_own = torch.arange(length) >= torch.tensor([len(ids) - 1 for ids in encoded])[:, None]
    has_ended = (is_own & (tokens == tokenizer.eos_token_id)).cumsum(1) > 0
    return tokens, states[:, :, :-1], states[:, :, -1], is_own & ~has_ended


def may_overwrite(folder):
    """A model's checkpoint has files of the same names as a head's."""
    if (config := folder / "config.json").exists():
        return b'"Eagle3Speculator"' in config.read_bytes()
    return folder.is_dir() and not (folder / "model.safetensors").exists()


def main(given=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", default="eagle3-head", help="the folder to save the head in")
    parser.add_argument("--answers", type=int, default=256, help="to learn from")
    parser.add_argument("--length", type=int, default=160, help="of a prompt with its answer")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--vocabulary", type=int, default=8192, help="the most tokens of the head")
    arguments = parser.parse_args(given)
    if Path(arguments.out).exists() and not may_overwrite(Path(arguments.out)):
        parser.error(f"{arguments.out} holds something other than a head; choose another --out")
    torch.manual_seed(0)
    started = time.perf_counter()

    target = AutoModelForCausalLM.from_pretrained(arguments.target, dtype=torch.float32)
    tokenizer, layers = (
        AutoTokenizer.from_pretrained(arguments.target),
        target.config.num_hidden_layers,
    )
    taps = [min(max(tap, 0), layers - 1) for tap in (2, layers // 2, layers - 3)]
    prompts = [task.format(topic) for task in TASKS for topic in TOPICS.split(", ")]
    random.Random(0).shuffle(prompts)
    prompts, batches = list(itertools.islice(itertools.cycle(prompts), arguments.answers)), []
    for first in range(0, len(prompts), 128):
        print(f"writing answers {first + 1} to {min(first + 128, len(prompts))}", flush=True)
        batches.append(
            answers(target, tokenizer, prompts[first : first + 128], taps, arguments.length)
        )
    data = tokens, *_, counts = [torch.cat(each) for each in zip(*batches, strict=True)]

    # The tokens that it used, and then those that come first in the tokenizer, which are common.
    uses = tokens[counts].bincount(minlength=target.config.vocab_size)
    kept = uses.argsort(descending=True, stable=True)[: arguments.vocabulary].sort().values
    head = Head(target, taps, kept, inner=2 * target.config.hidden_size)
    head.fit(*data, epochs=arguments.epochs, batch=4, rate=1.5e-3)
    head.save(arguments.out)
    seconds = time.perf_counter() - started
    print(f"saved {arguments.out} after {seconds:.0f} s, from {counts.sum()} tokens", flush=True)

    speculator = specfx.Speculator(target, arguments.out, max_batch_size=1)
    print(speculator.wiring)
    results = {}
    for length in (0, 2, "auto"):
        speculator.num_draft_tokens = length
        result = results[length] = speculator.generate(list(UNSEEN), 96, chat=True)
        stats = result.stats
        by_position = ", ".join(f"{share:.2f}" for share in stats.acceptance_by_position)
        print(
            f"{length} draft tokens: {stats.tokens_per_second:.0f} tokens/s, "
            f"mean acceptance length {stats.mean_acceptance_length:.2f}, "
            f"by position [{by_position}], same text: {result.tokens == results[0].tokens}"
        )


if __name__ == "__main__":
    main()
