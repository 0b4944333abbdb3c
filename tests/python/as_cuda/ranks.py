"""A DDP program for two GPUs. It starts its own ranks unless torchrun has."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn


def main(rank, store=None):
    torch.cuda.set_device(rank)
    device = torch.device("cuda", rank)
    place = {"init_method": f"file://{store}", "rank": rank, "world_size": 2} if store else {}
    dist.init_process_group("nccl", device_id=device, **place)
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).cuda(), device_ids=[rank])
    model(torch.full((1, 1), rank + 1.0, device="cuda")).backward()
    total = torch.ones(1, device=device)
    dist.all_reduce(total, group=dist.new_group(backend="nccl"))
    dist.barrier(device_ids=[rank])
    dist.all_gather_object(devices := [None, None], str(model.module.weight.device))
    if rank == 0:
        print(model.module.weight.grad.item(), total.item(), *devices)
    dist.destroy_process_group()


if __name__ == "__main__":
    if "LOCAL_RANK" in os.environ:
        main(int(os.environ["LOCAL_RANK"]))
    else:
        torch.multiprocessing.spawn(main, sys.argv[1:], nprocs=2)
