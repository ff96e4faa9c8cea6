"""Answers that always fit a JSON schema, through llguidance (`pip install llguidance`)."""

import argparse
import json

import llguidance
import llguidance.hf
import torch

import specfx

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 24},
        "is_a_capital": {"type": "boolean"},
        "sights": {"type": "array", "items": {"type": "string", "maxLength": 24}, "maxItems": 3},
    },
    "required": ["city", "is_a_capital", "sights"],
    "additionalProperties": False,
}


class FitsSchema:
    """A logits processor for one answer. specfx calls it once for each token, in order."""

    def __init__(self, schema: dict, tokenizer: llguidance.LLTokenizer) -> None:
        compact = {"whitespace_flexible": False}
        grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, defaults=compact)
        self._matcher, self._has_begun = llguidance.LLMatcher(tokenizer, grammar), False

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self._has_begun:
            self._matcher.consume_token(int(input_ids[0, -1]))
        self._has_begun = True
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        # A model may have more logits than its tokenizer has tokens.
        allowed = torch.nn.functional.pad(allowed, (0, scores.shape[1] - len(allowed)))
        return scores.masked_fill(allowed.to(scores.device) == 0, -torch.inf)


def answer(speculator: specfx.Speculator, prompts: list[str]) -> specfx.Generation:
    tokenizer = llguidance.hf.from_tokenizer(speculator.tokenizer)
    processors = [[FitsSchema(SCHEMA, tokenizer)] for _ in prompts]  # each has a state of its own
    return speculator.generate(prompts, 200, chat=True, logits_processors=processors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    given = parser.parse_args()
    question = "Is it a capital, and what are its three best-known sights?"
    prompts = [f"The city is {city}. {question}" for city in ("Paris", "Sydney")]
    for text in answer(specfx.Speculator(given.target, given.draft), prompts).texts or ():
        print(json.loads(text))


if __name__ == "__main__":
    main()
