"""The race checker on two ranks: each collective, and PyTorch's data-parallel wrappers."""

import contextlib
import functools
import itertools
import sys

import pytest
import torch
import torch.distributed as dist
import torch_pinion as pinion
from ranks import run_ranks
from support import assert_same, run_python
from torch import nn

pytestmark = pytest.mark.setups("unregistered")


def races(program):
    try:
        with pinion.check_races():
            program()
    except pinion.RaceError as error:
        return str(error)
    finally:
        torch.pinion.synchronize()
    return ""


def start_each_collective():
    """Each takes a result of four elements and an input of two, and returns its works."""
    rank, later = dist.get_rank(), {"async_op": True}

    def exchange(out, x):
        return [dist.irecv(out[:2], 1 - rank), dist.isend(x, 1 - rank)]

    def gather(out, x):
        return [dist.gather(x, [*out.split(2)] if rank == root else None, root, **later)
                for root in (0, 1)]  # fmt: skip

    def scatter(out, x):
        return [dist.scatter(out[:2], [x, x] if rank == root else None, root, **later)
                for root in (0, 1)]  # fmt: skip

    def batch(out, x):
        pair = [dist.P2POp(dist.irecv, out[:2], 1 - rank), dist.P2POp(dist.isend, x, 1 - rank)]
        return dist.batch_isend_irecv(pair)

    return {
        "all_reduce": lambda out, x: [dist.all_reduce(each, **later) for each in (out, x)],
        "reduce": lambda out, x: [dist.reduce(each, 0, **later) for each in (out, x)],
        "broadcast": lambda out, x: [
            dist.broadcast(x if rank == root else out[:2], root, **later) for root in (0, 1)
        ],
        "all_gather": lambda out, x: [dist.all_gather([*out.split(2)], x, **later)],
        "all_gather_into_tensor": lambda out, x: [dist.all_gather_into_tensor(out, x, **later)],
        "reduce_scatter": lambda out, x: [dist.reduce_scatter(out[:2], [x, x], **later)],
        "reduce_scatter_tensor": lambda out, x: [dist.reduce_scatter_tensor(out[:1], x, **later)],
        "all_to_all_single": lambda out, x: [dist.all_to_all_single(out[:2], x, **later)],
        "gather": gather,
        "scatter": scatter,
        "isend and irecv": exchange,
        "batch_isend_irecv": batch,
    }


def each_collective(folder):
    side = torch.pinion.Stream()

    def races_with(start, early=lambda out, x: None, waiter=None):
        def program():
            out, x = torch.zeros(4, device="pinion"), torch.ones(2, device="pinion")
            works = start(out, x)
            early(out, x)
            with torch.pinion.stream(waiter):
                for work in works:
                    work.wait()
            out.sum(), x.zero_()

        return races(program)

    for name, start in start_each_collective().items():
        assert not races_with(start), name
        for early in (lambda out, x: out.sum(), lambda out, x: x.zero_()):
            assert "wait() on the collective's work" in races_with(start, early), name
        assert races_with(start, waiter=side), name
        is_in_place = name in ("all_reduce", "reduce")
        assert bool(races_with(start, lambda out, x: x.sum())) == is_in_place, name


def ways_to_wait(folder):
    def poll(work):
        while not work.is_completed():
            pass

    def later_collective(work):
        dist.all_reduce(torch.ones(1, device="pinion"))

    def program(wait):
        x = torch.ones(1 << 16, device="pinion")
        works = [dist.all_reduce(x, async_op=True) for _ in range(2)]
        wait(works.pop())
        works.clear()
        results.append(x.mean().item())

    for wait in (
        poll,
        later_collective,
        lambda work: work.get_future().wait(),
        lambda work: work.get_future().then(lambda done: done.value()[0].mul_(1)).wait(),
        lambda work: torch.pinion.synchronize(),
        lambda work: dist.barrier(device_ids=[0]),
    ):
        results = []
        assert not races(functools.partial(program, wait))
        program(wait)
        assert results == [4, 4]
    for wait in (lambda work: work.is_completed(), lambda work: work.get_future()):
        assert races(functools.partial(program, wait))
    assert races(lambda: program(lambda work: torch.pinion.current_stream().synchronize()))


def what_a_collective_follows(folder):
    side, other = torch.pinion.Stream(), dist.new_group()
    x = torch.ones(4, device="pinion")
    torch.pinion.synchronize()

    def written_on_another_stream():
        with side:
            x.add_(1)
        dist.all_reduce(x)

    def in_two_groups():
        for work in [dist.all_reduce(x, group=group, async_op=True) for group in (None, other)]:
            work.wait()

    def dropped_with_its_tensor():
        dist.all_reduce(torch.ones(4, device="pinion"), async_op=True)
        dist.all_reduce(torch.ones(4, device="pinion"), group=other)
        torch.ones(4, device="pinion")

    assert races(written_on_another_stream)
    assert races(in_two_groups)
    assert not races(dropped_with_its_tensor)


def functional_collectives(folder):
    import torch.distributed._functional_collectives as functional

    group, ops = dist.group.WORLD, torch.ops._c10d_functional

    def program(start, waits):
        result = start(torch.ones(4, device="pinion"))
        (ops.wait_tensor(result) if waits else result).sum()
        ops.wait_tensor(result)

    for start in (
        lambda x: ops.all_reduce(x, "sum", group.group_name),
        lambda x: ops.all_reduce_(x, "sum", group.group_name),
        lambda x: ops.all_gather_into_tensor(x, 2, group.group_name),
        lambda x: ops.reduce_scatter_tensor(x, "sum", 2, group.group_name),
        lambda x: ops.all_to_all_single(x, [2, 2], [2, 2], group.group_name),
    ):
        assert races(functools.partial(program, start, False))
        assert not races(functools.partial(program, start, True))
    x = torch.ones(4, device="pinion")
    assert not races(lambda: assert_same(functional.all_reduce(x, "sum", group) + 1, x * 3))


def strided_tensors(folder):
    def program():
        matrix = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device="pinion") * (dist.get_rank() + 1)
        dist.broadcast(matrix[:, 0], 0)
        (column,) = dist.all_reduce(matrix[:, 1], async_op=True).get_future().wait()
        assert column.data_ptr() == matrix[:, 1].data_ptr()
        assert matrix.tolist() == [[1, 6], [3, 12]]

    assert races(program) == ""


def layers():
    return nn.Sequential(*[nn.Linear(8, 8) for _ in range(3)])


def ddp(hook=None):
    model = nn.parallel.DistributedDataParallel(layers().to("pinion"), bucket_cap_mb=0.0002)
    if hook:
        model.register_comm_hook(None, hook)
    return model


def fsdp(offloads):
    from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel, wrap

    options = {"device_id": torch.device("pinion", 0), "cpu_offload": CPUOffload(offloads)}
    policy = wrap.ModuleWrapPolicy([nn.Linear])
    return FullyShardedDataParallel(layers(), auto_wrap_policy=policy, **options)


def fsdp2(offloads):
    from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

    mesh, model = dist.device_mesh.init_device_mesh("pinion", (2,)), layers()
    for part in [*model, model]:
        fully_shard(part, mesh=mesh, offload_policy=(OffloadPolicy, CPUOffloadPolicy)[offloads]())
    return model


def train(wrap):
    model = wrap()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        model(torch.randn(4, 8).pin_memory().to("pinion", non_blocking=True)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


@contextlib.contextmanager
def without_waits_in(function):
    """Takes out the waits that a function of this name makes. Gives a list of all that do wait."""
    kinds = [(torch.Stream, "wait_stream"), (torch.Stream, "wait_event"), (torch.Event, "wait")]
    kinds += [(torch.Stream, "synchronize"), (torch.Event, "synchronize")]
    usual, callers = [getattr(*kind) for kind in kinds], []

    def replacement(wait):
        def call(*args):
            callers.append(sys._getframe(1).f_code.co_name)
            return None if callers[-1] == function else wait(*args)

        return call

    for kind, wait in zip(kinds, usual, strict=True):
        pinion._C.set_type_attribute(*kind, replacement(wait))
    try:
        yield callers
    finally:
        for kind, wait in zip(kinds, usual, strict=True):
            pinion._C.set_type_attribute(*kind, wait)


def fsdp_and_its_waits(folder):
    for wrapper, offloads in itertools.product((fsdp, fsdp2), (False, True)):
        program = functools.partial(train, functools.partial(wrapper, offloads))
        with without_waits_in(None) as callers:
            assert races(program) == ""
        unnoticed = set()
        for name in dict.fromkeys(callers):
            with without_waits_in(name):
                unnoticed |= set() if "torch/distributed/fsdp" in races(program) else {name}
        # Some are needless: one only limits memory, and others repeat a wait or follow the host's.
        assert len(unnoticed) <= 2 + offloads, (wrapper, offloads, unnoticed)
        assert len({*callers} - unnoticed) >= 5, (wrapper, offloads, unnoticed)


def ddp_and_its_wait(folder):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    def hook(waits, _, bucket):
        works.append(dist.all_reduce(bucket.buffer(), async_op=True))
        if waits:
            works[-1].wait()
        (future := torch.futures.Future()).set_result(bucket.buffer())
        return future

    works = []
    for each in (None, default_hooks.fp16_compress_hook, lambda _, bucket: hook(True, _, bucket)):
        assert races(functools.partial(train, functools.partial(ddp, each))) == ""
    assert "c10d::allreduce_" in races(
        lambda: train(lambda: ddp(lambda _, bucket: hook(False, _, bucket)))
    )


@pytest.mark.parametrize("driver", ["host", "sim"])
def test_collectives_are_ordered_as_nccls_are(driver, tmp_path):
    checks = each_collective, ways_to_wait, what_a_collective_follows, functional_collectives
    run_ranks(2, tmp_path, driver, *checks, strided_tensors)


@pytest.mark.parametrize("driver", ["host", "sim"])
def test_ddp_and_fsdp_are_clean_until_a_wait_is_taken_out(driver, tmp_path):
    run_ranks(2, tmp_path, driver, ddp_and_its_wait, fsdp_and_its_waits)


def test_the_host_waits_for_the_stream_in_nccls_barrier_and_not_in_gloos():
    run_python(
        """
        import os, torch.distributed as dist
        os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
        pinion.as_cuda()
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)

        def read_after_barrier(group):
            with pinion.check_races():
                copy = torch.ones(2, device="cuda").to("cpu", non_blocking=True)
                dist.barrier(group)
                copy.sum()

        read_after_barrier(None), read_after_barrier(dist.new_group())
        with pytest.raises(pinion.RaceError):
            read_after_barrier(dist.new_group(backend="gloo"))
        """
    )


def test_an_nccl_group_carries_shards_and_names_what_it_cannot_stand_in_for():
    run_python(
        """
        import os, torch.distributed as dist
        os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
        pinion.as_cuda()
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        ids = torch.tensor([5, 9, 5], device="cuda")
        with pinion.check_races():
            shard = pinion.distributed.ShardedHashEmbedding(2, device="cuda")
            shard(ids).sum().backward()
            assert shard.weight.grad.sum().item() == 6

        with pytest.raises(RuntimeError, match="cannot stand in for a send to the same rank"):
            dist.isend(ids, 0)
        with pytest.raises(RuntimeError, match="cannot stand in for _coalescing_manager"):
            dist._coalescing_manager(device=ids.device).__enter__()
        """
    )
