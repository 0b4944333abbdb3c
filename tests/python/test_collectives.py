"""torch.distributed on the device, against the same calls on the CPU."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch_pinion as pinion
from ranks import run_ranks
from support import assert_same
from torch import nn

pytestmark = pytest.mark.setups("unregistered")


def call_everything(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    results = []

    def own(*shape):
        results.append(torch.arange(torch.Size(shape).numel(), device=device).view(shape) + rank)
        return results[-1]

    dist.all_reduce(own(3))
    dist.all_reduce(own(4, 2)[1:], dist.ReduceOp.MAX)
    dist.broadcast(own(2), src=1)
    dist.all_gather([own(2) for _ in range(size)], own(2))
    dist.all_gather_into_tensor(own(2 * size), own(2))
    dist.reduce_scatter_tensor(own(1), own(size))
    dist.gather(own(1), [own(1) for _ in range(size)] if rank == 0 else None)
    dist.scatter(own(1), [own(1) * n for n in range(size)] if rank == 0 else None)
    dist.all_to_all_single(own(rank * size), own(sum(range(size))), [rank] * size, [*range(size)])
    ring = [dist.irecv(own(2), (rank - 1) % size), dist.isend(own(2), (rank + 1) % size)]
    for work in ring:
        work.wait()
    results.extend(dist.all_reduce(own(2), async_op=True).get_future().wait())
    polled = dist.all_reduce(own(2), async_op=True)
    while not polled.is_completed():
        pass
    with torch.inference_mode():
        dist.all_reduce(own(2))
    dist.barrier()
    assert all(result.device.type == device for result in results)
    return results


def collectives(folder):
    assert_same(call_everything("pinion"), call_everything("cpu"))


def ddp(folder):
    rank, size = dist.get_rank(), dist.get_world_size()
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
    inputs = torch.randn(size, 5, 4)

    def train(model, batch):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        return list(model.parameters())

    expected = train(copy.deepcopy(model), inputs)
    for options in ({}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}):
        with pinion.check_races():
            copied = copy.deepcopy(model).to("pinion")
            copied[0].weight.data += rank  # DDP starts from rank 0's
            wrapped = nn.parallel.DistributedDataParallel(copied, **options)
            actual = train(wrapped, inputs[rank].to("pinion"))
        torch.testing.assert_close(actual, expected, check_device=False)


def sparse_ddp(folder):
    table = nn.Embedding(9, 2, sparse=True)
    ids = torch.randint(9, (dist.get_world_size(), 4))

    def train(model, batch):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for _ in range(3):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        return list(model.parameters())

    wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(table).to("pinion"))
    actual = train(wrapped, ids[dist.get_rank()].to("pinion"))
    torch.testing.assert_close(actual, train(table, ids), check_device=False)


@pytest.mark.parametrize(("driver", "count"), [("host", 2), ("sim", 3)])
def test_collectives_and_ddp_match_the_cpu(driver, count, tmp_path):
    run_ranks(count, tmp_path, driver, collectives, ddp, sparse_ddp)
