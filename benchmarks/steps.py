"""Times training steps on the `opencl` driver, beside the CPU and an earlier Pinion."""

import argparse
import contextlib
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable

import step_models
import torch
import torch_pinion as pinion
from peer_process import Peer, serve

# Each model, and the package that it needs.
MODELS = {"resnet": "timm", "distilgpt2": "transformers", "lstm": "torch", "dlrm": "pyarrow"}
TURN_SECONDS = 0.5


class Trainer:
    """Runs in a process of its own, as the contenders' threads would disturb each other."""

    step: Callable[[], torch.Tensor]

    def prepare(self, model: str, device: str) -> int:
        """Returns the number of calls that a step stages."""
        if device != "cpu":
            pinion.register("opencl")
        torch.manual_seed(0)
        self.step = step_models.stepper(getattr(step_models, model)(device), device)
        self.step().item()  # builds the kernels, and the optimizer's state
        before = sum(pinion.fallback_counts().values())
        self.step().item()
        return sum(pinion.fallback_counts().values()) - before

    def turn(self) -> list[float]:
        times: list[float] = []
        while sum(times) < TURN_SECONDS:
            start = time.perf_counter()
            self.step().item()  # the copy follows the optimizer's work on the stream
            times.append(time.perf_counter() - start)
        return times


def measure(model: str, contenders: dict[Peer, str], rounds: int) -> None:
    staged = {peer: peer.call("prepare", model, device) for peer, device in contenders.items()}
    times: dict[Peer, list[float]] = {peer: [] for peer in contenders}
    for _ in range(rounds):
        for peer in contenders:
            times[peer] += peer.turn()
    medians = {peer: statistics.median(each) for peer, each in times.items()}
    ours = next(iter(medians.values()))
    for peer, median in medians.items():
        figures = f"{1000 * median:>10.1f}{ours / median:>18.2f}{staged[peer]:>14}"
        print(f"{model:<12}{peer.name:<10}{figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(MODELS)}; by default all")
    parser.add_argument("--released-python", help="a Python that has an earlier Pinion")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.rounds < 1 or set(args.models) - set(MODELS):
        parser.error(f"rounds must be at least 1, and the models are {', '.join(MODELS)}")
    try:
        print(f"Training steps on {pinion._C.driver_devices('opencl')[0]}. Median wall time.")
    except (RuntimeError, ValueError) as error:
        print(f"Skipped the training steps: {error}")
        return
    pythons = {"Pinion": sys.executable, "Released": args.released_python, "CPU": sys.executable}
    print(f"{'':<22}{'ms':>10}{'Pinion takes, x':>18}{'Staged calls':>14}")
    with contextlib.ExitStack() as stack:
        contenders = {}
        for name, python in pythons.items():
            if python:
                peer = Peer.start(name, python, __file__, torch.get_num_threads())
                contenders[stack.enter_context(peer)] = "cpu" if name == "CPU" else "pinion"
        for model in args.models or MODELS:
            if importlib.util.find_spec(MODELS[model]):
                measure(model, contenders, args.rounds)
            else:
                print(f"Skipped {model}: it needs {MODELS[model]}.")


if __name__ == "__main__":
    if len(sys.argv) == 3 and sys.argv[1].isdigit():  # as Peer.start() calls it
        serve(Trainer())
    else:
        main()
