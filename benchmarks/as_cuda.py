"""Times a training step for `cuda` under as_cuda(), and for `pinion`. See docs/benchmarks.md."""

import argparse
import contextlib
import sys

import torch
import torch_pinion as pinion
from embedding_workload import median_times, time_steps
from peer_process import Peer, serve
from report import compare, show
from torch import Tensor, nn

SIZES = {"Batch 256, width 512": (256, 512), "Batch 8, width 8": (8, 8)}


class Trainer:
    """Each has a process, as as_cuda() lasts until that ends."""

    def load(self, device: str, batch: int, width: int, steps: int) -> None:
        pinion.as_cuda() if device == "cuda" else pinion.register()
        self.device, layers = device, [nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)]
        self.model = nn.Sequential(*layers).to(device)
        self.optimizer = torch.optim.Adam(self.model.parameters())
        data = torch.randn(batch, width).pin_memory(), torch.randint(10, (batch,)).pin_memory()
        self.batches = [data] * steps
        self.turn()

    def step(self, batch: tuple[Tensor, Tensor]) -> None:
        inputs, labels = (each.to(self.device, non_blocking=True) for each in batch)
        self.optimizer.zero_grad()
        loss = nn.functional.cross_entropy(self.model(inputs), labels)
        loss.backward()
        self.optimizer.step()
        loss.item()

    def turn(self) -> list[float]:
        return time_steps(self.step, self.batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100, help="of each turn")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    if min(args.steps, args.threads, args.rounds) < 1:
        parser.error("steps, threads and rounds must be at least 1")
    print(f"An MLP's upload, forward, backward and Adam step on `host`; {args.threads} threads.")
    show("", "as_cuda", "Peer", "Ratio", "Target", "")
    with contextlib.ExitStack() as stack:
        peers = {
            name: stack.enter_context(Peer.start(name, sys.executable, __file__, args.threads))
            for name in ("Pinion", "For pinion")
        }
        for label, size in SIZES.items():
            for peer, device in zip(peers.values(), ("cuda", "pinion"), strict=True):
                peer.call("load", device, *size, args.steps)
            times = median_times({name: peer.turn for name, peer in peers.items()}, args.rounds)
            compare(label, times, "For pinion", within=1.1)


if __name__ == "__main__":
    serve(Trainer()) if "".join(sys.argv[1:2]).isdigit() else main()
