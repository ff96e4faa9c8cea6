"""A target's step against Inductor with CUDA graphs."""

import torch
import transformers
from timing import bytes_per_microsecond

import specfx
from specfx.cli.bench.reading import weights_used
from specfx.cli.bench.results import BenchResults
from specfx.cli.bench.steps import compare
from specfx.decode.speculator import current_pair

CONTEXT, DRAFTS = 1024, 4
_LLAMA = {"vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8}
MODELS = {
    "Llama-3.2-1B": (
        "llama",
        {**_LLAMA, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    ),
    "Llama-3-8B": (
        "llama",
        {**_LLAMA, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    ),
    "Qwen3-30B-A3B/4": (  # a quarter of its layers
        "qwen3_moe",
        {"head_dim": 128, "num_hidden_layers": 12, "norm_topk_prob": True},
    ),
}


def random_model(name):
    family, sizes = MODELS[name]
    config = transformers.AutoConfig.for_model(family, max_position_embeddings=8192, **sizes)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def main(arguments):
    print("| Model | Tokens | ms | Of the roofline | Over Inductor | Over eager |")
    print("|---" * 6 + "|")
    for name in arguments.models:
        torch.compiler.reset()
        model = random_model(name)
        tokens = torch.randint(model.config.vocab_size, (CONTEXT + DRAFTS + 1,)).tolist()
        prompt, answer = tokens[:CONTEXT], tokens[CONTEXT:]
        runner = current_pair(specfx.Speculator(model)).target
        runner.warm_up()
        result = BenchResults()
        compare(result, runner, prompt, answer, not arguments.no_inductor, lambda _: None)
        for count, (ours, *_) in result.step_ms["specfx"].items():
            nbytes = sum(each.nbytes for each in weights_used(model, prompt, answer[:count]))
            share = nbytes / (1000 * ours) / bytes_per_microsecond()
            ratios = [
                f"{result.step_ms[peer][count].value / ours:.2f}x"
                if peer in result.step_ms
                else "-"
                for peer in ("Inductor", "eager")
            ]
            print(
                f"| {name} | {count} | {ours:.2f} | {share:.0%} | {' | '.join(ratios)} |",
                flush=True,
            )
        print(*result.notes, sep="\n", end="\n" * bool(result.notes))
