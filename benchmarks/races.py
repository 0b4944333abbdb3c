"""Measures the cost of the race check on the demo, in one run. See docs/benchmarks.md."""

import argparse
import contextlib
import io
import statistics
from collections.abc import Callable

import torch
import torch_pinion as pinion
from report import at_most, compare, mib, race, rounds_of, settled_bytes, show
from torch_pinion._demo.graphs import generate
from torch_pinion._demo.train import run, split


def measure_demo(epochs: int, rounds: int) -> None:
    graph = generate()
    ids = split(graph, 0)

    def demo(turns: range) -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            run(graph, *ids, torch.device("pinion"), len(turns), 0)

    runners = {"Pinion": pinion.check_races()(demo), "unchecked": demo}
    compare("Demo, checked", race(runners, [range(epochs)] * (rounds + 1)), "unchecked", within=3)


def relative_cost_of_an_add(rounds: int) -> float:
    """Against the CPU's, so that a change of pace cancels out."""

    def adder(x: torch.Tensor) -> Callable[[range], None]:
        def add(turns: range) -> None:
            for _ in turns:
                x + x

        return add

    runners = {name: adder(torch.ones(8, device=name)) for name in ("pinion", "cpu")}
    times = rounds_of(runners, [range(2000)] * (rounds + 1))
    return statistics.median(a / b for a, b in zip(times["pinion"], times["cpu"], strict=True))


def measure_memory(steps: int) -> None:
    """Random slices on two streams, with a host that stays a step behind them."""
    buffer, side = torch.zeros(4096, device="pinion"), torch.Stream("pinion")
    main, previous = torch.accelerator.current_stream(), side.record_event()
    sizes = []
    with pinion.check_races():
        for _ in range(2):
            for start, length in torch.randint(1, 2048, (steps, 2)).numpy():
                side.wait_stream(main)
                with side:
                    source = torch.ones(length).pin_memory()
                    buffer[start : start + length].copy_(source, non_blocking=True)
                main.wait_stream(side)
                buffer[:start].sum()
                previous.synchronize()
                previous = main.record_event()
            sizes.append(settled_bytes())
    label = f"Memory, {2 * steps:,} steps"
    at_most(label, mib(sizes[1]), f"half way: {mib(sizes[0])}", sizes[1] / sizes[0], 1.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if min(vars(args).values()) < 1:
        parser.error("counts must be at least 1")

    pinion.register("host")
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    print(f"The host driver, {args.threads} threads. Median wall time for each epoch.")
    show("", "Pinion", "Peer", "Ratio", "Target", "")
    before = relative_cost_of_an_add(20 * args.rounds)
    measure_demo(args.epochs, args.rounds)
    after = relative_cost_of_an_add(20 * args.rounds)
    peer = f"never checked: {before:.2f}x"
    at_most("Add over the CPU's, off", f"{after:.2f}x", peer, after / before, 1.05)
    measure_memory(args.steps)


if __name__ == "__main__":
    main()
