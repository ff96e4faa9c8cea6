"""Two ranks: against one process, against gloo, with "auto", and over a limited link."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Client, Listener
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from demo_pair import DRAFT, TARGET
from two_hosts import group_across, two_hosts

import specfx
from specfx.cli.bench.reading import read
from specfx.cli.bench.steps import repeatable_step
from specfx.cli.estimates import Estimate
from specfx.cli.prompts.files import read_rows
from specfx.decode.loading.arguments import Loading
from specfx.decode.loading.checkpoints import Checkpoint
from specfx.decode.speculator import current_pair
from specfx.decode.steps.runner import ModelRunner
from specfx.ir.comm import collectives
from specfx.ir.comm.channel import channel_of
from specfx.ir.comm.groups import Group
from specfx.options import parse_options
from specfx.parallel.launch import launch
from specfx.parallel.meshes import Grid

MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PAIRS = {"dense": (TARGET, DRAFT), "MoE": (MIXTURE, "ngram")}
PROMPTS = [row.prompt for row in read_rows(Path(__file__).with_name("prompts.jsonl"))][::3]
MEGABITS = 500

Step = Callable[[], object]


def in_turns(steps: dict[str, Step], repeats: int) -> dict[str, list[float]]:
    """Seconds until every rank is done. The order alternates, so that drift favours none."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for repeat in range(repeats + 1):
        for name in list(steps)[:: -1 if repeat % 2 else 1]:
            dist.barrier()
            started = time.perf_counter()
            steps[name]()
            took = torch.tensor(time.perf_counter() - started)
            dist.all_reduce(took, dist.ReduceOp.MAX)
            times[name].append(took.item())
    return {name: own[1:] for name, own in times.items()}


def ratio(times: list[float], others: list[float]) -> str:
    return Estimate.ratio_of(times, others).shown(2, "x")


def say(line: str) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(line, flush=True)


def answer(speculator: specfx.Speculator, prompt: Any, drafts: Any) -> tuple[int, float]:
    speculator.num_draft_tokens = drafts
    stats = speculator.generate([prompt], 64, chat=True).stats
    return stats.num_new_tokens, stats.prefill_seconds + stats.decode_seconds


def serve(address: str, pair: tuple[str, str]) -> None:
    """A rank sleeps while the one process has its turn."""
    speculator = specfx.Speculator(*pair, mesh=dist.group.WORLD, reuse=False)
    speculator.warm_up()
    with Client(address) as orders:
        while order := orders.recv():
            orders.send(answer(speculator, *order))


def against_one_process(repeats: int) -> None:
    say("| Model | Drafts | One process, tokens/s | --tp 2, tokens/s | Ratio |")
    for kind, pair in PAIRS.items():
        alone = specfx.Speculator(*pair, reuse=False)
        alone.warm_up()
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
            with Listener(address := f"{folder}/orders", backlog=2) as listener:
                running = pool.submit(launch, partial(_own("serve"), address, pair), 2, 600)
                ranks = [listener.accept() for _ in range(2)]
            for drafts in (0, "auto"):
                runs: tuple[list[Any], list[Any]] = [], []
                for prompt in [PROMPTS[0], *PROMPTS * repeats]:
                    runs[0].append(answer(alone, prompt, drafts))
                    for rank in ranks:
                        rank.send((prompt, drafts))
                    runs[1].append([rank.recv() for rank in ranks][-1])
                one, two = ([tokens / seconds for tokens, seconds in own[1:]] for own in runs)
                speeds = " | ".join(f"{Estimate.rate_of(own[1:]).value:.1f}" for own in runs)
                say(f"| {kind} | {drafts and pair[1]} | {speeds} | {ratio(two, one)} |")
            for rank in ranks:
                rank.send(None)
            running.result()


@torch.inference_mode()
def against_gloo(repeats: int) -> None:
    group, count = Group(dist.group.WORLD.group_name), 100
    channel_of(group).barrier("the start")
    x = torch.zeros(6, 2048, dtype=torch.bfloat16)

    def chain(x: torch.Tensor) -> torch.Tensor:
        for _ in range(count):
            x = collectives.all_reduce(x, group.name)
        return x

    compiled = specfx.compile(chain, sequence_parallel=False)
    warnings.filterwarnings("ignore", ".*a doubtful sum")  # of sums, which is meant here
    steps: dict[str, Step] = {
        "gloo's": lambda: [dist.all_reduce(x) for _ in range(count)],
        "specfx's, eagerly": partial(chain, x),
        "specfx's, in a plan": partial(compiled, x),
    }
    say("| An all-reduce of 6 x 2,048 bf16 values | Microseconds | Faster than gloo's |")
    for name, times in (found := in_turns(steps, 5 * repeats)).items():
        each = 1e6 * statistics.median(times) / count
        say(f"| {name} | {each:.1f} | {ratio(found[next(iter(steps))], times)} |")


def runners_of(name: str, layers: int, group: Group, *choices: Any) -> dict[Any, ModelRunner]:
    checkpoint = Checkpoint(name, "target", Loading(dtype=torch.bfloat16))
    checkpoint.config.num_hidden_layers = layers
    model = checkpoint.load(group)
    runners = {c: ModelRunner(model, parse_options({"sequence_parallel": c})) for c in choices}
    for runner in runners.values():
        runner.warm_up()
    return runners


def step_of(runner: ModelRunner, count: int, context: int = 0) -> Step:
    cache = runner.new_cache([context + count], drafts=16)
    tokens = [*range(100, 100 + context + count)]
    if context:
        runner.read_on(cache, {0: tokens[:context]})
    return repeatable_step(runner, cache, tokens[context:], is_a_prompt=count > 16)


def auto_against_both(repeats: int) -> None:
    say('| Model, four layers | Tokens | SP off, ms | SP on | "auto" | "auto" over the better |')
    for kind, (name, _) in PAIRS.items():
        runners = runners_of(name, 4, Group(dist.group.WORLD.group_name), False, True, "auto")
        for count in (1, 5, 32, 128, 512, 2048):
            steps = {str(choice): step_of(runner, count) for choice, runner in runners.items()}
            off, on, auto = in_turns(steps, repeats * (3 if count > 128 else 20)).values()
            medians = " | ".join(f"{1e3 * statistics.median(t):.1f}" for t in (off, on, auto))
            better = min(off, on, key=statistics.median)
            say(f"| {kind} | {count} | {medians} | {ratio(auto, better)} |")
        say(f'"auto" runs sequence parallel from {specfx.reports()[-1].sp_min_tokens} tokens up')


def overlap(hosts: list[str], repeats: int) -> None:
    group = group_across(hosts)
    runners = runners_of(TARGET, 4, group, False, "auto")
    steps = {str(choice): step_of(runner, 2048) for choice, runner in runners.items()}
    assert torch.equal(*(step() for step in steps.values()))
    plain, auto = in_turns(steps, 2 * repeats).values()
    seconds = " against ".join(f"{statistics.median(times):.2f} s" for times in (auto, plain))
    say(f"2,048 tokens through four layers, SP against plain TP: {seconds}, {ratio(plain, auto)}")


def stages(hosts: list[str], repeats: int) -> list[list[int]]:
    group = group_across(hosts, timeout=600)
    meshes = {"--tp 2": Grid(tp=group), "--pp 2": Grid(pp=group)}
    both = {
        name: specfx.Speculator(TARGET, DRAFT, mesh=each, reuse=False)
        for name, each in meshes.items()
    }
    say("| Drafts | --tp 2, s for an answer | --pp 2 | Ratio |")
    for drafts in (0, "auto"):
        steps = {name: partial(answer, each, PROMPTS[0], drafts) for name, each in both.items()}
        tp, pp = in_turns(steps, repeats).values()
        seconds = " | ".join(f"{statistics.median(times):.1f}" for times in (tp, pp))
        say(f"| {drafts} | {seconds} | {ratio(tp, pp)} |")
    return both["--pp 2"].generate(PROMPTS, 32, chat=True).tokens


def over_a_link(repeats: int) -> None:
    for megabits in (MEGABITS // 2, MEGABITS, 2 * MEGABITS):
        say(f"Over {megabits} Mbit/s:")
        with two_hosts(megabits) as hosts:
            launch(partial(_own("overlap"), hosts, repeats), 2, 600)
    say(f"Over {MEGABITS} Mbit/s, with a delay of 1 ms each way:")
    with two_hosts(MEGABITS, delay=1e-3) as hosts:
        tokens, _ = launch(partial(_own("stages"), hosts, repeats), 2, 600)
    alone = specfx.Speculator(TARGET, reuse=False).generate(PROMPTS, 32, chat=True).tokens
    say(f"The stages' tokens are those of one process: {tokens == alone}")


@torch.inference_mode()
def measured_steps(name: str, repeats: int) -> tuple[dict[str, float], dict[int, float]]:
    """A rank's speeds while both work, and the steps of the whole model."""
    (speculator := specfx.Speculator(name, mesh=dist.group.WORLD, reuse=False)).warm_up()
    runner = current_pair(speculator).target
    weights = list(runner.model.parameters())
    x, layer = torch.randn(480, 2048).bfloat16(), torch.nn.Linear(2048, 4096, dtype=torch.bfloat16)
    steps = {"read": read(weights), "multiply": partial(specfx.compile(layer), x)}
    counts = {str(n): step_of(runner, n, 256 if n < 16 else 0) for n in (1, 5, 512)}
    times = in_turns(steps | counts, 2 * repeats)
    seconds = {name: statistics.median(own) for name, own in times.items()}
    speeds = {
        "--bandwidth": sum(each.nbytes for each in weights) / seconds["read"] / 1e9,
        "--tflops": 2 * len(x) * layer.weight.numel() / seconds["multiply"] / 1e12,
    }
    return speeds, {int(count): seconds[count] for count in counts}


def predictions(repeats: int) -> None:
    say("| Model, --tp 2 | Tokens | Predicted, ms | Measured, ms | Ratio |")
    for kind, (name, _) in PAIRS.items():
        (speeds, steps), _ = launch(partial(_own("measured_steps"), name, repeats), 2, 600)
        flags = [f"{flag}={value}" for flag, value in speeds.items()]
        flags += ["--tp=2", "--context=256", "--json", *(f"--tokens={n}" for n in steps)]
        command = [sys.executable, "-m", "specfx", "dump", name, *flags]
        document = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        for step in document["prediction"]["steps"]:
            ours, real = step["seconds"], steps[step["tokens"]]
            figures = f"{1e3 * ours:.1f} | {1e3 * real:.1f} | {ours / real:.2f}"
            say(f"| {kind} | {step['tokens']} | {figures} |")
        say(" ".join(f"{flag} {value:.3g}" for flag, value in speeds.items()))


def _own(name: str) -> Any:
    """A function of this file, under a name by which the ranks find it."""
    return getattr(__import__("ranks"), name)


def _on_ranks(name: str) -> Callable[[int], object]:
    return lambda repeats: launch(partial(_own(name), repeats), 2, 600)


PARTS = {
    "one-process": against_one_process,
    "gloo": _on_ranks("against_gloo"),
    "auto": _on_ranks("auto_against_both"),
    "link": over_a_link,
    "prediction": predictions,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--repeats", type=int, default=3)
    settings = parser.parse_args()
    for part in settings.only:
        if part == "link" and os.getuid():
            say("Network namespaces need root, so the limited link is left out.")
        else:
            PARTS[part](settings.repeats)
        say("")
