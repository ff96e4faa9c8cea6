"""How sequence parallelism can corrupt an EAGLE-3 drafter, and how specfx prevents it.

A target's hidden states are equal on all ranks, so each rank must take its own rows of them. Sent
through a reduce-scatter, they are multiplied by the number of ranks. The text stays right, since
the target checks every draft, and only the speed is lost. This trains a tiny MoE target and a dense
head, shows that specfx gives them the same drafts however they run, and then plants the fault.
"""

import argparse
import os
import tempfile
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from eagle3 import Head

import specfx

SYMBOLS, TAPS, DRAFTS = 32, (0, 1, 2), 3
RUNS = {
    "SP on, drafter compiled": {"sequence_parallel": True},
    "SP off, drafter compiled": {"sequence_parallel": False},
    "SP on, drafter eager": {"sequence_parallel": True, "draft_eager": True},
    "SP off, both eager": {"eager": True},
}
PLANTED = "reduce in place of split"


def sentences(count, length):
    """In this language half the tokens are random. On the others, the two before them vote."""
    votes = torch.randn(2, SYMBOLS, SYMBOLS, generator=torch.Generator().manual_seed(0))
    rule = (votes[0, :, None] + votes[1]).argmax(-1)
    tokens = torch.randint(SYMBOLS, (count, length))
    for place in range(2, length):
        usual = rule[tokens[:, place - 2], tokens[:, place - 1]]
        tokens[:, place] = usual.where(torch.rand(count) > 0.5, tokens[:, place])
    return tokens


def train_pair(folder):
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        vocab_size=SYMBOLS,
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        max_position_embeddings=64,
        initializer_range=0.1,
    )
    target = transformers.Qwen3MoeForCausalLM(config)
    optimizer = torch.optim.AdamW(target.parameters(), 5e-3, fused=True)
    for batch in sentences(16 * 150, 32).split(16):
        target(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    target.eval().save_pretrained(folder / "target")

    tokens, last = sentences(1024, 32), []
    target.model.norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0]))
    with torch.no_grad():
        *inner, final = target(tokens, output_hidden_states=True).hidden_states
    head, counts = Head(target, TAPS, torch.arange(SYMBOLS), inner=192), tokens >= 0
    states = torch.stack([*inner, *last], 2)
    head.fit(tokens, states, final, counts, epochs=4, batch=16, rate=1e-2, log=lambda _: None)
    head.save(folder / "head")


def speculator_of(folder, **options):
    return specfx.Speculator(folder / "target", folder / "head", DRAFTS, **options)


def measure(speculator):
    torch.manual_seed(1)
    prompts = [
        row[:length].tolist() for row, length in zip(sentences(8, 8), (8, 5, 3, 7) * 2, strict=True)
    ]
    earlier = len(specfx.reports())
    logits = torch.stack([speculator.draft_logits(prompt, DRAFTS) for prompt in prompts])
    result = speculator.generate(prompts, 24)
    calls = [(report.role, report.is_moe, report.calls) for report in specfx.reports()[earlier:]]
    return {"logits": logits, "tokens": result.tokens, "stats": result.stats, "calls": calls}


def reduced_and_not_split(states):
    """The shard should have been `specfx.split_tokens(states)`, which does not communicate."""
    count, size = states.shape[0], dist.get_world_size()
    padded = F.pad(states, (0, 0, 0, -count % size))
    shard = padded.new_empty(padded.shape[0] // size, padded.shape[1])
    dist.reduce_scatter_tensor(shard, padded)
    return specfx.gather_tokens(shard, count)


def on_a_rank(rank, size, folder, scratch):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)  # torch is renaming reduce_scatter_tensor
    transformers.logging.disable_progress_bar()
    dist.init_process_group("gloo", f"file://{scratch}/store", timedelta(minutes=3), size, rank)
    results = {
        name: measure(speculator_of(folder, mesh=dist.group.WORLD, **options))
        for name, options in RUNS.items()
    }
    faulty = speculator_of(folder, mesh=dist.group.WORLD, eager=True)
    faulty.draft_model.fc.register_forward_pre_hook(lambda _, given: reduced_and_not_split(*given))
    results[PLANTED], refusal = measure(faulty), None
    try:
        specfx.verify(reduced_and_not_split, torch.ones(5, 8), replicated=["states"])
    except specfx.VerificationError as error:
        refusal = str(error)
    if rank == 0:
        torch.save((results, refusal), f"{scratch}/results")
    dist.destroy_process_group()


def compare(folder, size):
    """Each way of running, and what the verifier says of the planted fault."""
    alone = measure(speculator_of(folder, eager=True))
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(on_a_rank, (size, folder, scratch), size)
        results, refusal = torch.load(f"{scratch}/results", weights_only=False)
    return {"one process": alone, **results}, refusal


def show(results, refusal):
    alone = results["one process"]
    print(f"{'':26}drafts  tokens  accepted  length  by position      logits off by  same text")
    for name, result in results.items():
        stats, error = result["stats"], (result["logits"] - alone["logits"]).abs().max()
        by_position = " ".join(f"{share:.2f}" for share in stats.acceptance_by_position)
        print(
            f"{name:26}{stats.num_drafts:6}{stats.num_draft_tokens:8}{stats.num_accepted_tokens:10}"
            f"{stats.mean_acceptance_length:8.2f}  {by_position}{error:16.0e}  "
            f"{result['tokens'] == alone['tokens']}"
        )
    print(f"\nThe verifier on the planted fault:\n{refusal}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tp", type=int, choices=(2, 4), default=2, help="the number of ranks")
    size = parser.parse_args().tp
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        print("training a tiny pair", flush=True)
        train_pair(Path(folder))
        print(f"compiling it three ways on {size} ranks\n", flush=True)
        show(*compare(Path(folder), size))


if __name__ == "__main__":
    main()
