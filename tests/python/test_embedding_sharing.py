"""Threads, processes, ranks, and memory that runs out."""

import contextlib
import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import pytest
import sim_control
import torch
import torch.distributed as dist
import torch_pinion as pinion
from ranks import run_ranks
from support import IN_CHILD, assert_same, run_python
from test_driver_failures import settle
from torch.nn.parallel import DistributedDataParallel
from torch_pinion.nn import HashEmbedding, HashEmbeddingBag

pytestmark = pytest.mark.tables

T = torch.tensor


@pytest.mark.parametrize("sparse", [False, True])
def test_threads_lose_no_gradient(device, sparse):
    module = HashEmbedding(2, sparse=sparse, device=device)

    def work(first):
        for step in range(60):
            (
                module(T([0, first + step])) * T([[1.0], [first + step]], device=device)
            ).sum().backward()
            module.erase([first + step - 5])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1000, 5000, 1000)))
    assert module.num_embeddings == 21
    assert module.weight.grad.cpu().to_dense()[:, 0].tolist() == [
        key or 240 for key in module.keys().tolist()
    ]


@pytest.mark.setups("unregistered")
@pytest.mark.parametrize("optimizer_type", [pinion.optim.Adagrad, torch.optim.Adam])
def test_lookups_and_steps_beside_eviction_see_whole_rows(optimizer_type):
    module = HashEmbedding(8, seed=1, max_rows=300)
    reader, first = copy.copy(module).eval(), HashEmbedding(8, seed=1)(torch.arange(2000)).detach()
    optimizer, done = optimizer_type(module.parameters(), lr=0), threading.Event()

    def train():
        try:
            for _ in range(200):
                module(torch.randint(2000, (20,))).sum().backward()
        finally:
            done.set()

    def step():
        while not done.is_set():
            optimizer.step()

    def read():
        while not done.is_set():
            rows = reader(torch.arange(2000)).detach()
            assert ((rows == first).all(1) | (rows == 0).all(1)).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda work: work(), [read, step, read, train]))
    assert module.stats()["evicted"] > 2000


@pytest.mark.setups("unregistered")
def test_a_failed_backward_pass_or_step_holds_back_no_thread():
    module = HashEmbedding(1)
    optimizer = torch.optim.SGD(module.parameters())
    out = module([1])
    handle = module.weight.register_hook(lambda _: 1 / 0)
    kept = []  # a traceback keeps the arguments of its frames
    for action in (out.sum().backward, lambda: optimizer.step(lambda: 1 / 0)):
        try:
            action()
        except ZeroDivisionError as error:
            kept.append(error)
    handle.remove()
    thread = threading.Thread(target=module, args=([2],), daemon=True)
    thread.start()
    thread.join(60)
    assert module.keys().tolist() == [1, 2]


@pytest.mark.setups("unregistered")
def test_processes_train_shared_rows_and_never_give_two_ids_one():
    run_python(
        IN_CHILD,
        """
        torch.set_num_threads(1)
        module = pinion.nn.HashEmbedding(1, init_std=0, sparse=True)
        module([500, 600])
        module.share_memory()

        def train(ids):
            module(ids).sum().backward()
            pinion.optim.SGD(module.parameters(), 1).step()

        assert succeeds_in_child(lambda: train([500]))
        for change in (module, module.erase, lambda ids: module.update(ids, [[1.0], [1.0]])):
            with pytest.raises(RuntimeError, match="shared memory"):
                change([500, 700])
        assert module([500, 600]).tolist() == [[-1], [0]]
        module.load_state_dict(pinion.nn.HashEmbedding.from_pretrained([1], [[1.0]]).state_dict())
        assert module.weight.is_shared()
        """,
    )


@pytest.mark.setups("unregistered")
@pytest.mark.parametrize("sent", [lambda module: module, HashEmbedding.state_dict])
def test_rows_that_were_only_sent_to_another_process_are_left_to_it(sent):
    module = HashEmbedding(1, max_rows=2)
    rows = module([1, 2]).detach()
    received = ForkingPickler.loads(ForkingPickler.dumps(sent(module)))
    assert module.weight.is_shared()
    module([3, 4])
    assert_same(received["weight"] if isinstance(received, dict) else received([1, 2]), rows)


def refuses_to_change_and_trains_known_ids(folder):
    rank = dist.get_rank()
    for sparse in (False, True):
        module = HashEmbeddingBag(1, "sum", sparse=sparse, init_std=0, max_rows=2)
        module([["a", "b"]])
        model = DistributedDataParallel(module)
        for change in (lambda m=model: m([[f"new{rank}"]]), lambda m=module: m.erase(["a"])):
            with pytest.raises(RuntimeError, match="growing = False"):
                change()
        module.load_state_dict(copy.deepcopy(module.state_dict()))
        other = HashEmbedding.from_pretrained(["b", "a"], torch.ones(2, 1))
        with pytest.raises(RuntimeError, match="load other ids"):
            module.load_state_dict(other.state_dict())
        module.growing = False
        optimizer = pinion.optim.SGD(model.parameters(), 1)
        for _ in range(2):
            optimizer.zero_grad()
            model([["a", "new"] + ["b"] * rank]).sum().backward()
            optimizer.step()
        assert module.weight.tolist() == [[-2], [-1]]


def refuses_ranks_with_different_ids(folder):
    module = HashEmbedding(1)
    module([dist.get_rank(), 1 - dist.get_rank()])
    with pytest.raises(RuntimeError, match="different ids"):
        DistributedDataParallel(module)


def grows_again_without_the_wrapper(folder):
    module = HashEmbedding.from_pretrained([1], T([[1.0]]), freeze=False)
    DistributedDataParallel(module)([1]).sum().backward()
    assert len(module([2, 3])) == 2


@pytest.mark.setups("unregistered")
def test_under_ddp(tmp_path):
    functions = refuses_to_change_and_trains_known_ids, refuses_ranks_with_different_ids
    run_ranks(2, tmp_path, "", *functions, grows_again_without_the_wrapper)


def test_a_stand_in_for_the_weight_cannot_grow():
    module = HashEmbedding(1)
    module([1])
    with pytest.raises(RuntimeError, match="functional_call"):
        torch.func.functional_call(module, {"weight": torch.ones(1, 1, requires_grad=True)}, ([2],))
    out = torch.func.functional_call(module, {"weight": torch.ones(1, 1)}, ([2, 1],))
    assert out.tolist() == [[0], [1]]


@pytest.mark.setups("sim")
@pytest.mark.parametrize("extensions", [False, True])
@pytest.mark.parametrize("options", [{}, {"max_rows": 40, "min_count": 2}])
def test_a_call_that_finds_no_memory_changes_nothing(options, extensions):
    run_python(
        f"""
        flags = dict(embedding_extension={extensions}, hash_extension={extensions})
        pinion.register("sim", device_memory_limit=48 << 20, **flags)
        module = pinion.nn.HashEmbedding(1 << 14, device="pinion", seed=1, **{options})
        optimizer = pinion.optim.Adagrad(module.parameters(), 0.1)
        module(list(range(30)) * 2).sum().backward()
        optimizer.step()

        def snapshot():
            state = optimizer.state[module.weight]["sum"], module.weight.grad
            return [each.cpu().clone() for each in (*module.state_dict().values(), *state)]

        def megabyte():
            return torch.empty(1 << 20, dtype=torch.uint8, device="pinion")

        before, ballast, failures = snapshot(), [], 0
        with pytest.raises(torch.OutOfMemoryError):
            while True:
                ballast.append(megabyte())
        while True:
            try:
                module(list(range(100, 130)) * 2)
                break
            except torch.OutOfMemoryError:
                failures += 1
                count = len(ballast) - 1
                ballast.clear()
                torch.testing.assert_close(snapshot(), before, rtol=0, atol=0)
                ballast = [megabyte() for _ in range(count)]
        assert failures > 3
        """
    )


@pytest.mark.setups("sim")
def test_a_driver_failure_never_gives_an_id_another_ones_row():
    first = HashEmbedding(3, seed=1)(range(10)).detach()
    for call in range(1, 200):
        module = HashEmbedding(3, seed=1, max_rows=5, device="pinion")
        module([0, 1, 2, 3])
        failures = sim_control.counts().injected_failures
        with contextlib.suppress(RuntimeError), sim_control.failing(call):
            module([0, 7, 8, 9])
        if sim_control.counts().injected_failures == failures:
            break
        for _ in range(3):  # a failure to free something is reported later
            with contextlib.suppress(RuntimeError):
                settle()
        assert module.keys().tolist() in ([0, 1, 2, 3], [0, 8, 9, 3, 7])
        assert_same(module.eval()(module.keys()), first[module.keys().cpu()])
    assert 10 < call < 199


@pytest.mark.setups("unregistered")
def test_growth_neither_copies_a_large_weight_nor_leaves_it_half_grown():
    run_python(
        """
        import resource

        def status(name):
            with open("/proc/self/status") as lines:
                return next(int(line.split()[1]) << 10 for line in lines if line.startswith(name))

        module = pinion.nn.HashEmbedding(1024, sparse=True)
        module(torch.arange(1024))
        start, view = module.weight.data_ptr(), module.weight.detach().numpy()
        for step in range(1, 8):
            module(torch.arange(1024) + 1024 * step)
        assert module.weight.data_ptr() == start
        assert (module.weight[:1024].detach().numpy() == view).all()

        module = pinion.nn.HashEmbedding(1 << 20, max_rows=5000)
        module([1])
        resource.setrlimit(resource.RLIMIT_DATA, (status("VmData") + (1 << 30), -1))
        with pytest.raises(torch.OutOfMemoryError):
            module(torch.arange(4000))
        assert module([2]).equal(module.weight[1:]) and module.keys().tolist() == [1, 2]
        """
    )


@pytest.mark.registered
def test_training_has_no_race_and_a_side_stream_that_does_not_wait_has_one(device):
    module = HashEmbeddingBag(4, sparse=True, max_rows=6, device=device)
    optimizer = pinion.optim.Adam(module.parameters(), 0.1)
    with pinion.check_races():
        for step in range(5):
            module([[step, step + 10], [3]]).sum().backward()
            optimizer.step()
    assert_same(module.stats()["evicted"], 4)
    if device.type != "cpu":
        with pytest.raises(pinion.RaceError), pinion.check_races():  # noqa: PT012
            optimizer.step()
            with torch.Stream(device):
                module.eval()([[3]])
