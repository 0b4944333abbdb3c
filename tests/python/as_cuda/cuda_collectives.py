"""torch.distributed with NCCL, written for GPUs. The tests of one rank run in this process."""

import copy
import datetime
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ReduceOp
from torch.testing import assert_close

ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def cuda(values, dtype=torch.float32):
    return torch.tensor(values, device="cuda").to(dtype)


@pytest.fixture
def start(monkeypatch):
    for name, value in ON_LOOPBACK.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # init_process_group replaces it
    yield lambda *args, **kwargs: dist.init_process_group(
        *args, store=dist.HashStore(), rank=0, world_size=1, **kwargs
    )
    dist.destroy_process_group()


@pytest.fixture
def nccl(start):
    start("nccl", device_id=torch.device("cuda", 0))


def takes_cpu_tensors(group):
    try:
        dist.all_reduce(torch.ones(1), group=group)
    except RuntimeError as error:
        if "No backend type associated with device type cpu" not in str(error):
            raise
        return False
    return True


@pytest.mark.parametrize(
    ("asked", "name", "config"),
    [
        ("nccl", "nccl", "cuda:nccl"),
        (None, "undefined", "cuda:nccl"),
        ("cpu:gloo,cuda:nccl", "cpu:gloo,cuda:nccl", "cpu:gloo,cuda:nccl"),
        ("gloo", "gloo", "cpu:gloo,cuda:gloo"),
    ],
)
def test_a_group_has_the_backends_that_were_asked_for(start, asked, name, config):
    start(asked)
    for group in (dist.group.WORLD, dist.new_group()):
        assert (dist.get_backend(group), dist.get_backend_config(group)) == (name, config)
        assert takes_cpu_tensors(group) == ("cpu" in config)
        dist.all_reduce(x := cuda([2]), group=group)
        dist.all_gather_object(objects := [None], "word", group)
        group.barrier().wait()
        assert (x.item(), objects) == (2, ["word"])


def test_nccl_is_cudas_backend_and_takes_its_options(nccl):
    assert dist.is_nccl_available()
    assert dist.get_default_backend_for_device("cuda") == "nccl"
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas = 4
    assert not takes_cpu_tensors(dist.new_group(pg_options=options))
    assert takes_cpu_tensors(dist.new_group(backend="gloo"))


def test_sparse_tensors_are_refused(nccl):
    with pytest.raises(RuntimeError, match="NCCL does not support all_reduce with sparse tensors"):
        dist.all_reduce(torch.eye(2, device="cuda").to_sparse())


def test_strided_tensors_are_refused_but_channels_last_is_not(nccl):
    matrix = cuda([[1, 2], [3, 4]])
    for call in (
        lambda: dist.broadcast(matrix[:, 0], 0),
        lambda: dist.all_reduce(matrix.t()),
        lambda: dist.all_gather_into_tensor(cuda([0, 0]), matrix[:, 0]),
    ):
        with pytest.raises(ValueError, match="Tensors must be contiguous"):
            call()
    images = torch.rand(2, 3, 2, 2).cuda().to(memory_format=torch.channels_last)
    dist.all_reduce(total := images.clone())
    assert_close(total, images)


@pytest.mark.parametrize(
    ("dtype", "op", "error", "message"),
    [
        (torch.int32, ReduceOp.BOR, ValueError, "Cannot use ReduceOp.BOR with NCCL"),
        (torch.bool, ReduceOp.AVG, TypeError, "Cannot use ReduceOp.AVG with boolean inputs"),
        (torch.int16, ReduceOp.SUM, (TypeError, RuntimeError), "data type .*for NCCL"),
        (torch.float8_e5m2fnuz, ReduceOp.SUM, RuntimeError, "Unsupported Float8 type"),
    ],
)
def test_reductions_that_nccl_lacks_are_refused(nccl, dtype, op, error, message):
    with pytest.raises(error, match=message):
        dist.all_reduce(cuda([1], dtype), op)


def test_an_output_must_fit_its_input(nccl):
    with pytest.raises(TypeError, match="output tensor must have the same type as input"):
        dist.all_gather_into_tensor(cuda([0]), cuda([1], torch.int32))
    with pytest.raises(ValueError, match="same size as output size times world size"):
        dist.reduce_scatter_tensor(cuda([0]), cuda([1, 2]))


def test_a_compiled_collective_stays_on_the_gpu(nccl):
    from torch.distributed._functional_collectives import all_reduce

    total = torch.compile(lambda x: all_reduce(x * 2, "sum", dist.group.WORLD) + 1, fullgraph=True)
    assert total(cuda([1, 2])).tolist() == [3, 5]


def test_a_graph_holds_a_step_of_ddp_with_its_hook(nccl):
    def doubled(_, bucket):
        work = dist.all_reduce(bucket.buffer(), async_op=True)
        return work.get_future().then(lambda done: done.value()[0].mul_(2))

    x, side, graph = cuda([[1]]), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).cuda(), device_ids=[0])
        model.register_comm_hook(None, doubled)
        for _ in range(11):
            model(x).sum().backward()
            model.zero_grad()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side):
        model(x).sum().backward()
    x.fill_(3)
    graph.replay()
    assert model.module.weight.grad.item() == 6


def test_a_receive_must_name_its_source(nccl):
    with pytest.raises(RuntimeError, match="does not support recvAnysource"):
        dist.irecv(cuda([0]))


def test_the_operators_of_sync_batch_norm_join_batches_without_a_wait():
    x, running = torch.randn(4, 3, 5).cuda(), [torch.zeros(3).cuda(), torch.ones(3).cuda()]
    expected = copy.deepcopy(running)
    torch.cuda.set_sync_debug_mode("error")
    try:
        halves = [torch.batch_norm_stats(half, 1e-5) for half in x.chunk(2)]
        rows = map(torch.stack, zip(*halves, strict=True))
        stats = torch.batch_norm_gather_stats(x, *rows, *running, 0.1, 1e-5, 10)
        y = torch.batch_norm_elemt(x, None, None, *stats, 1e-5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close([y, running], [nn.functional.batch_norm(x, *expected, training=True), expected])


def reductions(rank, folder):
    def reduced(values, op, dtype):
        work = dist.all_reduce(x := cuda(values[rank], dtype), op, async_op=True)
        (result,) = work.get_future().wait()
        assert result.data_ptr() == x.data_ptr()
        return x.float().tolist()

    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        assert reduced([[1, 40960], [2, 40960]], ReduceOp.AVG, dtype) == [1.5, 40960]
        assert reduced([[1], [2]], dist._make_nccl_premul_sum(4.0), dtype) == [12]
    assert reduced([[1], [2]], dist._make_nccl_premul_sum(cuda([3])), torch.float32) == [9]
    assert reduced([[1, 3], [2, 3]], ReduceOp.AVG, torch.int64) == [1, 3]
    assert reduced([[2, 5], [3, 1]], ReduceOp.PRODUCT, torch.int8) == [6, 5]
    dist.all_reduce(flags := cuda([1, rank, 0], torch.bool))
    assert flags.view(torch.uint8).tolist() == [1, 1, 0]
    dist.reduce(x := cuda([1 + rank]), 1)
    assert x.item() == [1, 3][rank]
    dist.reduce_scatter(x := cuda([0] * (1 + rank)), [cuda([rank]), cuda([2, 3 + rank])])
    assert x.tolist() == [[1], [4, 7]][rank]
    outputs = [cuda([0]), cuda([0, 0])]
    with dist._coalescing_manager():
        for x in outputs:
            dist.reduce_scatter_tensor(x, torch.arange(2.0 * len(x)).cuda() + rank, ReduceOp.AVG)
    assert torch.cat(outputs).tolist() == [[0.5, 0.5, 1.5], [1.5, 2.5, 3.5]][rank]


def exchanges(rank, folder):
    for dtype in (torch.bool, torch.bfloat16, torch.float8_e4m3fn, torch.complex64):
        dist.broadcast(x := cuda([rank, 1 - rank], dtype), 1)
        dist.all_gather([y := cuda([1], dtype), z := cuda([0], dtype)], cuda([rank], dtype))
        assert [value for each in (x, y, z) for value in each.tolist()] == [1, 0, 0, 1]
    dist.all_gather(parts := [cuda([0]), cuda([0, 0])], cuda([[1], [2, 3]][rank]))
    assert torch.cat(parts).tolist() == [1, 2, 3]
    dist.all_gather_into_tensor(x := cuda([[0, 0], [0, 0]]), cuda([rank, 5]))
    assert x.tolist() == [[0, 5], [1, 5]]
    parts = [cuda([0] * (1 + rank)) for _ in range(2)]
    dist.all_to_all(parts, [cuda([rank]), cuda([2, 3 + rank])])
    assert torch.cat(parts).tolist() == [[0, 1], [2, 3, 2, 4]][rank]
    x = torch.zeros(4 * rank, 2, device="cuda")
    dist.all_to_all_single(x, cuda([[rank, 1], [2, 3]]), [2 * rank] * 2, [0, 2])
    assert x.tolist() == [[0, 1], [2, 3], [1, 1], [2, 3]] * rank
    dist.scatter(x := cuda([0]), [cuda([7]), cuda([8])] if rank else None, 1)
    dist.gather(x, parts := None if rank else [cuda([0]), cuda([0])], 0)
    assert x.item() == 7 + rank
    assert rank or torch.cat(parts).tolist() == [7, 8]
    # NCCL pays no heed to tags.
    pair = [(dist.isend, cuda([rank]), 1 - rank, None, 1), (dist.irecv, x, 1 - rank, None, 2)]
    for work in dist.batch_isend_irecv([dist.P2POp(*each) for each in pair]):
        work.wait()
    assert x.item() == 1 - rank
    work = dist.irecv(x, 0) if rank else dist.isend(cuda([9]), 1)
    while not work.is_completed():
        time.sleep(0.001)
    work.wait()
    assert x.item() == [1, 9][rank]
    if rank:
        dist.isend(cuda([4]), 0)  # nobody waits for it
    else:
        dist.irecv(x, 1).get_future().wait()
    assert x.item() == [4, 9][rank]


def subgroups(rank, folder):
    first, own = dist.new_group([0]), dist.split_group(split_ranks=[[0], [1]])
    mesh = dist.device_mesh.init_device_mesh("cuda", (1, 2))
    groups = [(own, 1), (mesh.get_group(0), 1), (mesh.get_group(1), 2), (first, 1)]
    for group, size in groups[: 4 - rank]:
        dist.all_reduce(x := cuda([1]), group=group)
        assert (x.item(), dist.get_backend(group)) == (size, "nccl")
        assert not takes_cpu_tensors(group)
    with pytest.raises(RuntimeError, match=f"(bound to device|constrained to) cuda:{rank}"):
        dist.all_reduce(torch.ones(1, device=f"cuda:{1 - rank}"))


def sync_batch_norm(rank, folder):
    for sizes, dtype, layout, options in (
        ([1, 4], torch.float32, torch.contiguous_format, {"momentum": None}),
        ([0, 3], torch.float32, torch.contiguous_format, {"affine": False}),
        ([2, 3], torch.float16, torch.channels_last, {}),
        ([2, 2], torch.bfloat16, torch.contiguous_format, {"track_running_stats": False}),
    ):
        joined = nn.BatchNorm2d(3, **options).cuda()
        for parameter in joined.parameters():
            nn.init.normal_(parameter)
        model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(joined))
        wrapped = nn.parallel.DistributedDataParallel(model) if model.affine else model
        x, grad = (torch.randn(2, sum(sizes), 3, 2, 2) * 2 + 1).to("cuda", dtype)
        own = x.split(sizes)[rank].clone(memory_format=layout).requires_grad_()
        (y := wrapped(own)).backward(grad.split(sizes)[rank])
        (expected := joined(x.requires_grad_())).backward(grad)
        assert y.is_contiguous(memory_format=layout)
        close = {"atol": max(1e-4, 4 * torch.finfo(dtype).eps), "rtol": 2 * torch.finfo(dtype).eps}
        assert_close(y, expected.split(sizes)[rank], **close)
        if sizes[rank]:
            assert_close(own.grad, x.grad.split(sizes)[rank], **close)
        assert_close(model.state_dict(), joined.state_dict(), **close)
        for ours, theirs in zip(model.parameters(), joined.parameters(), strict=True):
            assert_close(ours.grad * 2, theirs.grad, **close)


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def step(model, x):
    model(x).square().mean().backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= parameter.grad


def random_shards(rank, folder):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, randn

    mesh = dist.device_mesh.init_device_mesh("cuda", (2,))
    with torch.device("meta"):
        model = nn.Linear(4, 4)
    fully_shard(model, mesh=mesh).to_empty(device="cuda").reset_parameters()
    drawn = [randn(4, 4, device_mesh=mesh, placements=[how]) for how in (Shard(0), Replicate())]
    for tensor, is_same in zip([model.weight, *drawn], [False, False, True], strict=True):
        local = tensor.to_local().detach()
        dist.all_gather(both := [torch.empty_like(local) for _ in range(2)], local)
        assert local.std() > 0
        assert torch.eq(*both).unique().tolist() == [is_same]


def parallel_models(rank, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from torch.distributed.tensor import parallel

    mesh = dist.device_mesh.init_device_mesh("cuda", (2,))
    model, x = layers().cuda(), torch.randn(2, 4).cuda()
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    split = parallel.parallelize_module(copy.deepcopy(model), mesh, plan)
    first = FullyShardedDataParallel(copy.deepcopy(model))
    second = fully_shard(copy.deepcopy(model), mesh=mesh)
    for each, batch in ((model, x), (split, x), (first, x[rank]), (second, x[rank])):
        step(each, batch)
    for each in (split, first, second):
        assert_close(each(x), model(x))
    dcp.save(split.state_dict(), checkpoint_id=f"{folder}/checkpoint")
    loaded = fully_shard(layers().cuda(), mesh=mesh)
    dcp.load(loaded.state_dict(), checkpoint_id=f"{folder}/checkpoint")
    assert_close(loaded(x), model(x))
    with pytest.raises(AssertionError, match="A CPU backend must be enabled for async save"):
        dcp.async_save(split.state_dict(), checkpoint_id=f"{folder}/later")


def main(rank, folder):
    torch.set_num_threads(1)
    torch.cuda.set_device(rank)
    timeout, device = datetime.timedelta(seconds=60), torch.device("cuda", rank)
    dist.init_process_group("nccl", f"file://{folder}/store", timeout, 2, rank, device_id=device)
    checks = reductions, exchanges, subgroups, sync_batch_norm, random_shards, parallel_models
    for check in checks:
        torch.manual_seed(0)
        check(rank, folder)
    dist.barrier()
    dist.destroy_process_group()


def without_set_device(rank, folder):
    dist.init_process_group(
        "nccl", f"file://{folder}/store", datetime.timedelta(seconds=60), 2, rank
    )
    dist.all_reduce(cuda([1]))


def on_two_ranks(function, folder):
    """Their exit statuses, and their errors."""

    def run(rank):
        command = [sys.executable, __file__, function.__name__, rank, folder]
        environment = os.environ | ON_LOOPBACK
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)

    with ThreadPoolExecutor(2) as pool:
        ranks = list(pool.map(run, "01"))
    return [each.returncode for each in ranks], "\n".join(each.stderr for each in ranks)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_ranks(tmp_path):
    statuses, errors = on_two_ranks(main, tmp_path)
    assert statuses == [0, 0], errors


def test_two_ranks_cannot_share_a_gpu(tmp_path):
    statuses, errors = on_two_ranks(without_set_device, tmp_path)
    assert 0 not in statuses
    assert "Duplicate GPU detected" in errors


if __name__ == "__main__":
    globals()[sys.argv[1]](int(sys.argv[2]), sys.argv[3])
