"""Hybrids at real sizes with random weights: steps against reading, and llama.cpp beside them."""

import argparse
from functools import partial
from pathlib import Path
from statistics import median

import torch
from against_llama import answer
from demo_pair import DRAFT
from llama_server import gguf, serving
from quantised import compare_phases
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import specfx
from specfx.cli.bench.reading import read
from specfx.cli.bench.steps import our_step
from specfx.cli.bench.timing import in_turns
from specfx.cli.estimates import Estimate
from specfx.decode.speculator import current_pair
from specfx.decode.steps.cache import bytes_for

# The sizes of Qwen3.5-0.8B and of granite-4.0-h-350m.
SIZES = {
    "qwen3_5_text": {
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
    "granitemoehybrid": {
        "hidden_size": 768,
        "shared_intermediate_size": 2048,
        "intermediate_size": 2048,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "vocab_size": 100_352,
        "mamba_n_heads": 48,
        "mamba_d_head": 32,
        "mamba_d_state": 128,
        "num_hidden_layers": 32,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "max_position_embeddings": 32_768,
        "layer_types": [*["linear_attention"] * 7, "full_attention"] * 4,
    },
}
CONTEXTS = 200, 2000


def checkpoint(source, model_type):
    """Made once. It borrows a tokenizer, since llama.cpp's converter wants one."""
    folder = source / "models" / f"random-{model_type}"
    if not (folder / "model.safetensors").exists():
        config = AutoConfig.for_model(model_type, tie_word_embeddings=True, **SIZES[model_type])
        AutoTokenizer.from_pretrained(DRAFT).save_pretrained(folder)
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        if model_type == "granitemoehybrid":  # llama.cpp knows only the published names
            text = (folder / "config.json").read_text().replace('"full_attention"', '"attention"')
            (folder / "config.json").write_text(text.replace('"linear_attention"', '"mamba"'))
    return folder


@torch.no_grad()
def compare_steps(runner, text):
    """A step replays no drafts here. To replay one costs less than a token of the step does."""
    recurrent = [layer for layer in runner.layers if not layer.undoes_any_token]
    state = torch.ones(bytes_for(recurrent, [1]), dtype=torch.uint8)
    cases = [(CONTEXTS[0], 1), (CONTEXTS[0], 5), (CONTEXTS[1], 1)]
    steps = [our_step(runner, text[:context], text[:count]) for context, count in cases]
    reading, *times = in_turns([read([*runner.model.parameters(), state]), *steps], 31)
    print("\n| Context | Tokens | Step, ms | Reading, ms | Ratio | Recurrent state, MB |")
    for (context, count), own in zip(cases, times, strict=True):
        size = bytes_for(recurrent, [context], count - 1) / 1e6
        ratio = Estimate.ratio_of(own, reading).shown(unit="x")
        cells = context, count, f"{median(own):.1f}", f"{median(reading):.1f}", ratio, f"{size:.1f}"
        print("|", " | ".join(map(str, cells)), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama", type=Path, help="llama.cpp's source, with its build in build/")
    parser.add_argument("--only", nargs="+", choices=SIZES, default=SIZES)
    source, only = vars(parser.parse_args()).values()
    text = torch.randint(100, 40_000, (max(CONTEXTS),), generator=torch.manual_seed(0)).tolist()
    for model_type in only:
        print(f"\n## {model_type}")
        speculator = specfx.Speculator(folder := checkpoint(source, model_type), reuse=False)
        answer(speculator, text[:20], 4)
        compare_steps(current_pair(speculator).target, text)
        flags = ["--no-mtp"] * ("qwen" in model_type)
        with serving(source, gguf(source, folder, "bf16", flags), []) as theirs:
            compare_phases([theirs, partial(answer, speculator)], [text[:40], text[40:]])


if __name__ == "__main__":
    main()
