"""What `num_draft_tokens="auto"` costs when the drafter does not pay, against no speculation."""

import argparse
import copy
import statistics

import torch
from transformers import AutoModelForCausalLM

import specfx

PROMPT = "Tell a long story about a lighthouse keeper who finds a message in a bottle."


def relative_speed(speculator, tokens, repeats):
    """The median over pairs of runs, since neighbours in time share their noise."""
    ratios, notes = [], []
    for _ in range(repeats):
        stats = {}
        for speculator.num_draft_tokens in (0, "auto"):
            result = speculator.generate([PROMPT], tokens, chat=True, eos_token_id=None)
            stats[speculator.num_draft_tokens] = result.stats
        ratios.append(stats["auto"].tokens_per_second / stats[0].tokens_per_second)
        notes = stats["auto"].notes
    return statistics.median(ratios), min(ratios), max(ratios), "; ".join(notes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=15)
    arguments = parser.parse_args()

    target = AutoModelForCausalLM.from_pretrained(arguments.target, dtype=torch.bfloat16)
    config = copy.deepcopy(target.config)
    config.num_hidden_layers = 1
    drafters = {
        "Useless: one random layer": AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16),
        "Perfect, and as costly as the target": target,
    }
    print("| Drafter | Of plain speed | Range | Its own account |\n|---|---|---|---|")
    for name, drafter in drafters.items():
        speculator = specfx.Speculator(target, drafter, reuse=False)
        median, low, high, note = relative_speed(speculator, arguments.tokens, arguments.repeats)
        print(f"| {name} | {median:.3f} | {low:.2f} to {high:.2f} | {note} |")


if __name__ == "__main__":
    main()
