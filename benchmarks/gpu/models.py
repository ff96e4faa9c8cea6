"""A target's step, and a whole round of drafts, against Inductor with CUDA graphs."""

from functools import partial

import torch
import transformers

import specfx
from benchmarks.gpu.table import print_table
from specfx.cli.bench.reading import weights_used
from specfx.cli.bench.steps import our_step, their_cache, their_step
from specfx.cli.bench.timing import median_milliseconds
from specfx.decode.speculator import current_pair

DRAFTS = 4
_CALLS = 24  # of a peer, at most
_LLAMA = {"vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8}
_QWEN = {"vocab_size": 151_936, "head_dim": 128}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers")
MODELS = {  # "/4" has a quarter of the layers, so that Inductor compiles it within a stage
    "Llama-3.2-1B": ("llama", (2048, 8192, 16), _LLAMA),
    "Llama-3-8B": ("llama", (4096, 14336, 32), _LLAMA),
    "Qwen3-0.6B/4": (
        "qwen3",
        (1024, 3072, 7),
        _QWEN | {"num_attention_heads": 16, "num_key_value_heads": 8},
    ),
    "Qwen3-30B-A3B/4": ("qwen3_moe", (2048, 6144, 12), _QWEN | {"norm_topk_prob": True}),
}
_TINY = {"vocab_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
_TINY_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def random_model(rig, name):
    family, sizes, settings = MODELS[name]
    if rig.is_rehearsal:
        sizes, settings = (32, 32, 1), settings | _TINY | (_TINY_EXPERTS if "moe" in family else {})
    settings = settings | dict(zip(_SIZES, sizes, strict=True))
    config = transformers.AutoConfig.for_model(family, max_position_embeddings=8192, **settings)
    with torch.device(rig.device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def random_tokens(model, count):
    return torch.randint(model.config.vocab_size, (count,)).tolist()


def peers_of(rig, model):
    return rig.inductor(model, mode="reduce-overhead"), model


def in_turns(rig, *runs):
    """Our milliseconds, and each peer's over them. Inductor records a graph in its third call."""
    for run in runs * rig.size(3, 0):
        run()
    ours, *theirs = median_milliseconds(runs, rig.repeats)
    return ours, [f"{each / ours:.2f}x" for each in theirs]


def step(name, rig):
    model = random_model(rig, name)
    prompt = random_tokens(model, rig.size(1024, 3))
    runner = current_pair(specfx.Speculator(model, lowering="triton")).target
    runner.warm_up()

    def measure(count):
        tokens = random_tokens(model, count)
        theirs = (their_step(model, peer, prompt, tokens, _CALLS) for peer in peers_of(rig, model))
        steps = our_step(runner, prompt, tokens), *theirs
        ours, ratios = in_turns(rig, *(lambda s=s: s().argmax(-1).tolist() for s in steps))
        nbytes = sum(each.nbytes for each in weights_used(model, prompt, tokens))
        return f"{ours:.2f}", rig.of_roofline(nbytes, 1000 * ours), *ratios

    counts = rig.size((DRAFTS + 1, 1), (DRAFTS + 1,))
    rows = {f"{name}, {count} tokens": partial(measure, count) for count in counts}
    passed = print_table(["Step", "ms", "Of the roofline", "Over Inductor", "Over eager"], rows)
    print(*runner.reporter.reports, sep="\n")
    return passed


def their_round(prompt, models, forwards, drafts):
    """Greedy, with one wait. It is spared the judging of drafts, and rolls no cache back."""
    caches = [their_cache(model, prompt, len(prompt) + _CALLS * (drafts + 1)) for model in models]
    verify, draft = (partial(f, **cache) for f, cache in zip(forwards, caches, strict=True))

    def run():
        tokens = [torch.tensor([prompt[-1:]], device=models[0].device)]
        for _ in range(drafts):
            tokens.append(draft(tokens[-1]).logits.argmax(-1))
        verify(torch.cat(tokens, 1)).logits.argmax(-1).tolist()

    return run


def draft_round(target, draft, rig):
    models, drafts = [random_model(rig, name) for name in (target, draft)], rig.size(DRAFTS, 2)
    prompt = random_tokens(models[0], rig.size(1024, 3))
    speculator = specfx.Speculator(*models, drafts, lowering="triton", reuse=False)

    def measure():
        peers = zip(*(peers_of(rig, model) for model in models), strict=True)
        theirs = [their_round(prompt, models, forwards, drafts) for forwards in peers]
        with speculator.stream([prompt], 256, eos_token_id=None) as stream:
            next(stream)  # the prompt; each further chunk is one round
            ours, ratios = in_turns(rig, partial(next, stream), *theirs)
        return f"{ours:.2f}", *ratios

    rows = {f"{target}, with {drafts} drafts of {draft}": measure}
    passed = print_table(["Round", "ms", "Over Inductor", "Over eager"], rows)
    print(*(r for own in current_pair(speculator).runners for r in own.reporter.reports), sep="\n")
    return passed
