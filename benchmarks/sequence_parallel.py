"""A step of a sharded model with sequence parallelism on and off, and gloo's collectives."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

from specfx.decode.loading.checkpoints import Checkpoint, Loading
from specfx.decode.steps.runner import ModelRunner
from specfx.ir.comm.groups import Group
from specfx.ir.comm.transport import DIRECT, NATIVE, rows_per_rank
from specfx.options import parse_options
from specfx.parallel.launch import launch

Step = Callable[[], object]


def in_turns(steps: dict[str, Step], repeats: int) -> dict[str, list[float]]:
    """Milliseconds until every rank is done. The order alternates, so that drift favours none."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for repeat in range(repeats):
        for name in list(steps)[:: -1 if repeat % 2 else 1]:
            dist.barrier()
            started = time.perf_counter()
            steps[name]()
            took = torch.tensor(1000 * (time.perf_counter() - started))
            dist.all_reduce(took, dist.ReduceOp.MAX)
            times[name].append(took.item())
    return times


def loopback_bytes() -> int:
    dist.barrier()
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


def resources(step: Step) -> str:
    before = loopback_bytes()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, record_shapes=True) as run:
        step()
    sent = (loopback_bytes() - before) / dist.get_world_size()
    events = sorted(run.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    # The residual stream's rows are those that go into a gather, or else into a sum.
    shapes = {event.name(): event.shapes() for event in events}
    rows = (shapes.get("specfx::gather_tokens") or shapes["specfx::all_reduce"])[0][-2]
    return f"{sent / 1e6:.1f} | {peak / 1e6:.1f} | {rows}"


@torch.inference_mode()
def model_steps(name: str, layers: int | None, counts: list[int], repeats: int) -> list[str]:
    group = Group(dist.group.WORLD.group_name)
    checkpoint = Checkpoint(name, "target", Loading(dtype=torch.bfloat16))
    checkpoint.config.num_hidden_layers = layers or checkpoint.config.num_hidden_layers
    model = checkpoint.load(group)
    runners = {
        label: ModelRunner(model, parse_options({"sequence_parallel": setting}))
        for label, setting in (("off", False), ("on", True))
    }
    cache = runners["on"].new_cache([max(counts)])

    logits = {}

    def step(label: str, count: int) -> None:
        cache.roll_back([0], [0])
        done = runners[label].run(cache, [0], [count], torch.arange(count), keep=[count - 1])
        logits[label] = done.logits

    for runner in runners.values():
        runner.warm_up()
    lines = ["| Tokens | SP | ms | Of plain | Sent, MB | Activations, MB | Token-local rows |"]
    for count in counts:
        steps: dict[str, Step] = {label: partial(step, label, count) for label in runners}
        times = in_turns(steps, repeats * (1 if count > 64 else 10))
        assert torch.equal(logits["on"], logits["off"])
        for label, took in times.items():
            ratio = statistics.median(a / b for a, b in zip(took, times["off"], strict=True))
            figures = f"{statistics.median(took):.0f} | {ratio:.2f} | {resources(steps[label])}"
            lines.append(f"| {count} | {label} | {figures} |")
    return lines


def collectives() -> list[str]:
    group = Group(dist.group.WORLD.group_name)
    lines = ["| Rows of 2,048 floats | Collective | gloo's, ms | specfx's, ms |"]
    for count in (6, 2048):
        whole = torch.ones(count, 2048)
        shard = whole[: rows_per_rank(count, group.size)]
        arguments = {
            "all_reduce": (whole,),
            "reduce_scatter": (whole,),
            "all_gather": (shard, count),
        }
        for kind, given in arguments.items():
            steps: dict[str, Step] = {
                label: partial(getattr(transport, kind), *given, group)
                for label, transport in (("native", NATIVE), ("direct", DIRECT))
            }
            medians = (f"{statistics.median(took):.2f}" for took in in_turns(steps, 100).values())
            lines.append(f"| {count} | {kind} | {' | '.join(medians)} |")
    return lines


def measure(settings: argparse.Namespace) -> str:
    tables = (
        collectives(),
        model_steps(settings.model, settings.layers, settings.tokens, settings.repeats),
    )
    return "\n\n".join("\n".join(table) for table in tables)


if __name__ == "__main__":
    from sequence_parallel import measure as importable  # the ranks find it by this name

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--layers", type=int, help="only the first ones, for many short turns")
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--tokens", type=int, nargs="+", default=[5, 2048])
    parser.add_argument("--repeats", type=int, default=4)
    settings = parser.parse_args()
    print(launch(partial(importable, settings), settings.tp, timeout=600)[0])
