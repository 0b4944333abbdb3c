"""Measures the cost of the race check in one run. See docs/benchmarks.md."""

import argparse
import contextlib
import io
import statistics
from collections.abc import Callable

import torch
import torch_pinion as pinion
from report import at_most, compare, mib, race, rounds_of, settled_bytes, show
from torch import nn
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


def measure_gpt(width: int, length: int, steps: int, rounds: int) -> None:
    """Four layers and AdamW, on 8 sequences from pinned memory. The host never waits."""
    words, positions = nn.Embedding(1000, width), nn.Embedding(length, width)
    block = nn.TransformerEncoderLayer(
        width, 4, 4 * width, 0, "gelu", batch_first=True, norm_first=True
    )
    layers = nn.TransformerEncoder(block, 4, nn.LayerNorm(width), enable_nested_tensor=False)
    optimizer = torch.optim.AdamW(
        nn.ModuleList([words, positions, layers]).to("pinion").parameters()
    )
    mask = nn.Transformer.generate_square_subsequent_mask(length, torch.device("pinion"))
    places = torch.arange(length, device="pinion")

    def train(turns: range) -> None:
        for _ in turns:
            tokens = (
                torch.randint(1000, (8, length + 1)).pin_memory().to("pinion", non_blocking=True)
            )
            states = layers(words(tokens[:, :-1]) + positions(places), mask, is_causal=True)
            scores = states.flatten(0, 1) @ words.weight.t()
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores, tokens[:, 1:].flatten()).backward()
            optimizer.step()

    runners = {"unchecked": train, "Pinion": pinion.check_races()(train)}
    times = race(runners | {"syncs": pinion.check_syncs()(train)}, [range(steps)] * (rounds + 1))
    for name, label in (("Pinion", "races"), ("syncs", "waits")):
        pair = times | {"Pinion": times[name]}
        compare(f"GPT of width {width}, {label}", pair, "unchecked", within=1.5)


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


def measure_memory(steps: int, host_waits: bool) -> None:
    """Random slices and rows on two streams. The host stays a step behind them, or never waits."""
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
                buffer[torch.randint(4096, (16,), device="pinion")] += 1
                if host_waits:
                    previous.synchronize()
                    previous = main.record_event()
            sizes.append(settled_bytes())
    label = "Memory, " + ("a step behind" if host_waits else "never waiting")
    at_most(label, mib(sizes[1]), f"half way: {mib(sizes[0])}", sizes[1] / sizes[0], 1.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if min(vars(args).values()) < 1:
        parser.error("counts must be at least 1")

    pinion.register("host")
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    print(f"The host driver, {args.threads} threads. Median wall time for each epoch or step.")
    show("", "Pinion", "Peer", "Ratio", "Target", "")
    before = relative_cost_of_an_add(20 * args.rounds)
    measure_demo(args.epochs, args.rounds)
    for width, length in ((32, 16), (128, 64)):
        measure_gpt(width, length, max(1, args.epochs // 5), 3 * args.rounds)
    after = relative_cost_of_an_add(20 * args.rounds)
    peer = f"never checked: {before:.2f}x"
    at_most("Add over the CPU's, off", f"{after:.2f}x", peer, after / before, 1.05)
    for host_waits in (True, False):
        measure_memory(args.steps, host_waits)


if __name__ == "__main__":
    main()
