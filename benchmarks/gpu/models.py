"""A target's step, and a whole round of drafts, against Inductor with CUDA graphs."""

from functools import partial

import torch
import transformers

import specfx
from benchmarks.gpu.table import print_table
from specfx.cli.bench.reading import weights_used
from specfx.cli.bench.steps import our_step, their_cache, their_step
from specfx.cli.bench.timing import milliseconds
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


def config_of(name, **changes):
    family, sizes, settings = MODELS[name]
    settings = settings | dict(zip(_SIZES, sizes, strict=True)) | changes
    return transformers.AutoConfig.for_model(family, max_position_embeddings=8192, **settings)


def random_model(rig, name):
    tiny = _TINY | dict(zip(_SIZES, (32, 32, 1), strict=True))
    tiny |= _TINY_EXPERTS if "moe" in MODELS[name][0] else {}
    config = config_of(name, **tiny if rig.is_rehearsal else {})
    with torch.device(rig.device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def random_tokens(model, count):
    return torch.randint(model.config.vocab_size, (count,)).tolist()


def timed(rig, *runs):
    """In turns, in milliseconds. Inductor records a graph in its third call."""
    for run in runs * rig.size(3, 0):
        run()
    return milliseconds(runs, rig.repeats)


def over_peers(rig, ours, theirs):
    """The cells of eager PyTorch and of Inductor. `theirs` takes what makes a model's forward."""

    def ratio(forward_of):
        own, other = timed(rig, ours, theirs(forward_of))
        return other.over(own).shown(2, "x")

    peers = (lambda model: model), partial(rig.inductor, mode="reduce-overhead")
    return [partial(ratio, peer) for peer in peers]


def waited_for(step):
    return lambda: step().argmax(-1).tolist()


def step(name, rig):
    model = random_model(rig, name)
    prompt = random_tokens(model, rig.size(1024, 3))
    runner = current_pair(specfx.Speculator(model, lowering="triton")).target
    runner.warm_up()

    def measure(count):
        tokens = random_tokens(model, count)

        def theirs(forward_of):
            return waited_for(their_step(model, forward_of(model), prompt, tokens, _CALLS))

        (own,) = timed(rig, ours := waited_for(our_step(runner, prompt, tokens)))
        nbytes = sum(each.nbytes for each in weights_used(model, prompt, tokens))
        share = rig.of_roofline(nbytes, 1000 * own.value)
        return f"{own.value:.2f}", share, *over_peers(rig, ours, theirs)

    counts = rig.size((DRAFTS + 1, 1), (DRAFTS + 1,))
    rows = {f"{name}, {count} tokens": partial(measure, count) for count in counts}
    passed = print_table(["Step", "ms", "Of the roofline", "Over eager", "Over Inductor"], rows)
    print(*runner.reporter.reports, sep="\n")
    return passed


def their_round(prompt, models, drafts, forward_of):
    """Greedy, with one wait. It is spared the judging of drafts, and rolls no cache back."""
    caches = [their_cache(model, prompt, len(prompt) + _CALLS * (drafts + 1)) for model in models]
    verify, draft = (partial(forward_of(m), **own) for m, own in zip(models, caches, strict=True))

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
        next(stream)  # the prompt; each further chunk is one round
        (own,) = timed(rig, ours := partial(next, stream))
        return f"{own.value:.2f}", *over_peers(
            rig, ours, partial(their_round, prompt, models, drafts)
        )

    rows = {f"{target}, with {drafts} drafts of {draft}": measure}
    with speculator.stream([prompt], 512, eos_token_id=None) as stream:
        passed = print_table(["Round", "ms", "Over eager", "Over Inductor"], rows)
    print(*(r for own in current_pair(speculator).runners for r in own.reporter.reports), sep="\n")
    return passed
