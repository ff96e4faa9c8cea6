"""The three acceptance rules on one pair of models, with the same prompts, seeds and length."""

import argparse

import torch
from transformers import AutoModelForCausalLM

import specfx
from specfx.decode.prompts import SAMPLE_PROMPTS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--num-draft-tokens", type=int, default=5)
    parser.add_argument("--seeds", type=int, default=3, help="answers to each prompt")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    given = parser.parse_args()

    names = given.target, given.draft
    models = [AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16) for name in names]
    speculators = {
        rule: specfx.Speculator(*models, given.num_draft_tokens, acceptance=rule, reuse=False)
        for rule in ("match", "rejection", "block")
    }
    answers = {rule: [] for rule in speculators}
    for seed, prompt in enumerate(SAMPLE_PROMPTS * given.seeds):
        for rule, speculator in speculators.items():
            out = speculator.generate(
                [prompt], given.max_new_tokens, given.temperature, seed=seed, chat=True
            )
            answers[rule].append(out.stats)

    print("| Rule | Drafts | Mean acceptance length | Standard error | Decoding, tokens/s |")
    print("|---|---|---|---|---|")
    for rule, stats in answers.items():
        drafts = torch.tensor([each.num_drafts for each in stats])
        accepted = torch.tensor([each.num_accepted_tokens for each in stats])
        mean = accepted.sum() / drafts.sum()
        error = (accepted - mean * drafts).norm() / drafts.sum()  # from answer to answer
        speed = sum(s.num_new_tokens - 1 for s in stats) / sum(s.decode_seconds for s in stats)
        print(f"| {rule} | {drafts.sum()} | {1 + mean:.2f} | {error:.2f} | {speed:.1f} |")


if __name__ == "__main__":
    main()
