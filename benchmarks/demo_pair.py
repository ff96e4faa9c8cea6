"""The models and prompts that several benchmarks share."""

import json
from pathlib import Path

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_SETS = ("prompts", "tasks")


def chat_prompts(tokenizer, name="prompts"):
    """Each prompt's kind and ids. Those named "tasks" are of Spec-Bench's six kinds."""
    for line in Path(__file__).with_name(f"{name}.jsonl").read_text("utf-8").splitlines():
        entry = json.loads(line)
        chat = entry.get("messages") or [{"role": "user", "content": entry["prompt"]}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        yield entry["kind"], ids
