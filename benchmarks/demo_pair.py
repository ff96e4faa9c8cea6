"""The models and prompts that several benchmarks share."""

import json
from pathlib import Path

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_SETS = ("prompts", "tasks")


def chats(name="prompts"):
    """Each prompt's kind and messages. Those named "tasks" are of Spec-Bench's six kinds."""
    for line in Path(__file__).with_name(f"{name}.jsonl").read_text("utf-8").splitlines():
        entry = json.loads(line)
        yield entry["kind"], entry.get("messages") or [{"role": "user", "content": entry["prompt"]}]


def chat_prompts(tokenizer, name="prompts"):
    """The same as ids."""
    for kind, chat in chats(name):
        yield kind, tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
