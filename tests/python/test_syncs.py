"""Hidden waits of the host, and a stream that sleeps. A GPU checks the lists."""

import inspect
import threading
import time
import types

import pytest
import torch
import torch_pinion as pinion
from support import assert_same, run_python
from torch.nn import functional


def save_on_cpu(x, non_blocking):
    def mover(device):
        return lambda tensor: tensor.to(device, non_blocking=non_blocking)

    with torch.autograd.graph.saved_tensors_hooks(mover("cpu"), mover(x.device)):
        return x.detach().requires_grad_().exp()


WAITS = {
    "item": lambda t: t.x[0, 0].item(),
    "condition": lambda t: bool(t.x.any()),
    "tolist": lambda t: t.x.tolist(),
    "print": lambda t: repr(t.x),
    "equal": lambda t: t.x.equal(t.x + 1),
    "nonzero": lambda t: t.x.nonzero(),
    "where": lambda t: torch.where(t.mask),
    "mask": lambda t: t.x[t.mask],
    "masked_select": lambda t: t.x.masked_select(t.mask),
    "assignment by mask": lambda t: t.x.__setitem__(t.mask, t.x[0, :1] * 2),
    "masked_fill with a tensor": lambda t: t.x.masked_fill(t.mask, t.x.sum()),
    "list of indices": lambda t: t.x[[0, 1]],
    "indices on the cpu": lambda t: t.x[torch.arange(2)],
    "slice by a tensor": lambda t: t.x[: t.rows[0]],
    "unique": lambda t: t.rows.unique(),
    "bincount": lambda t: t.rows.bincount(minlength=9),
    "repeat_interleave": lambda t: t.rows.repeat_interleave(t.rows),
    "one_hot without a size": lambda t: functional.one_hot(t.rows),
    "inverse": lambda t: torch.linalg.inv(t.x),
    "svd": lambda t: torch.linalg.svd(t.x),
    "to_sparse": lambda t: t.x.to_sparse(),
    "blocking download": lambda t: t.pinned.copy_(t.x),
    "blocking upload": lambda t: t.x.copy_(t.pinned),
    "saving on the cpu": lambda t: save_on_cpu(t.x, non_blocking=False),
    "constant": lambda t: torch.tensor([1.0], device=t.x.device),
}

# CUDA's own mode misses these.
SLOW_COPIES = {
    "upload of memory that is not pinned": lambda t: t.x.copy_(torch.ones(4, 4), non_blocking=True),
    "download to such memory": lambda t: torch.ones(4, 4).copy_(t.x, non_blocking=True),
    "download with gaps": lambda t: t.pinned[:, 0].copy_(t.x[0], non_blocking=True),
}

NO_WAITS = {
    "arithmetic": lambda t: (t.x * torch.tensor(2.0) + 1).softmax(0) @ t.x,
    "indices": lambda t: t.x.index_put_((t.rows,), t.x[t.rows], accumulate=True),
    "number by mask": lambda t: t.x.__setitem__(t.mask, 0),
    "masked_fill": lambda t: t.x.masked_fill(t.mask, 0).where(t.mask, t.x),
    "nonzero_static": lambda t: t.x.nonzero_static(size=2),
    "repeat_interleave": lambda t: t.rows.repeat_interleave(t.rows, output_size=3),
    "one_hot": lambda t: functional.one_hot(t.rows, 4),
    "inv_ex": lambda t: torch.linalg.inv_ex(t.x),
    "embedding": lambda t: functional.embedding(t.rows, t.x.requires_grad_()).sum().backward(),
    "gradient of a maximum": lambda t: (t.x.requires_grad_().max() + t.x.median()).backward(),
    "loss": lambda t: functional.cross_entropy(t.x[:2], t.rows),
    "saving in pinned memory": lambda t: save_on_cpu(t.x, non_blocking=True).sum().backward(),
    "sampling": lambda t: t.x.multinomial(1),
    "pinned upload": lambda t: t.pinned.to(t.x.device, torch.half, non_blocking=True),
    "pinned download": lambda t: t.x.to("cpu", non_blocking=True),
    "the cpu's own values": lambda t: t.pinned.nonzero().sum().item(),
    "nothing": lambda t: t.x[:0].cpu(),
}


def tensors(device="pinion", pin=torch.Tensor.pin_memory):
    x = torch.eye(4, device=device)
    rows = torch.tensor([1, 2], device=device)
    return types.SimpleNamespace(x=x, mask=x > 0, rows=rows, pinned=pin(torch.ones(4, 4)))


@pytest.mark.parametrize("name", WAITS | SLOW_COPIES)
def test_a_hidden_wait_is_refused_with_its_line_before_it_changes_anything(name):
    call, t = (WAITS | SLOW_COPIES)[name], tensors()
    message = f"(?s)called a sync.*py:{call.__code__.co_firstlineno} in <lambda>"
    with pytest.raises(pinion.SyncError, match=message), pinion.check_syncs():
        call(t)
    assert_same(vars(t), vars(tensors()))
    call(t)


@pytest.mark.parametrize("name", NO_WAITS)
def test_what_does_not_wait_on_cuda_is_allowed_whatever_the_driver_does(name):
    t = tensors()
    with pinion.check_syncs():
        NO_WAITS[name](t)
        with pytest.raises(pinion.SyncError):
            t.x.sum().item()


@pytest.mark.setups("unregistered")
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cudas_own_mode_agrees():
    def waits(call):
        t = tensors("cuda")
        torch.cuda.set_sync_debug_mode("error")
        try:
            call(t)
        except RuntimeError as error:
            return "synchronizing" in str(error)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return False

    assert [name for name, call in WAITS.items() if not waits(call)] == []
    assert [name for name, call in NO_WAITS.items() if waits(call)] == []


def test_a_training_step_and_explicit_waits_are_allowed():
    model = torch.nn.TransformerEncoderLayer(8, 2, 8).to("pinion")
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.ones(3, 2, 8).pin_memory()
    with pinion.check_syncs():
        model(batch.to("pinion", non_blocking=True)).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        torch.pinion.current_stream().record_event().synchronize()
        torch.pinion.current_stream().synchronize()
        torch.pinion.synchronize()
    assert len(optimizer.state) == len([*model.parameters()])


def test_a_wait_in_a_backward_pass_or_another_thread_is_refused_too():
    t, errors = tensors(), []
    loss = t.x.requires_grad_().masked_select(t.mask).prod()

    def work():
        try:
            t.x.sum().item()
        except pinion.SyncError as error:
            errors.append(error)

    with pinion.check_syncs():
        with pytest.raises(pinion.SyncError, match=f"py:{inspect.currentframe().f_lineno + 1}:"):
            loss.backward()
        (thread := threading.Thread(target=work)).start()
        thread.join()
    assert len(errors) == 1


def test_a_wait_that_was_refused_orders_nothing():
    t = tensors()

    def program(call):
        t.pinned.copy_(t.x, non_blocking=True)
        with pytest.raises(pinion.SyncError), pinion.check_syncs():
            call(t)
        t.pinned.sum()

    for name in ("item", "nonzero", "tolist"):
        with pytest.raises(pinion.RaceError), pinion.check_races():
            program(WAITS[name])


def test_a_prefetchers_own_thread_may_wait():
    with pinion.check_syncs():
        (batch,) = pinion.data.Prefetcher([torch.ones(4, 4).pin_memory()[:, :2]], "pinion")
    assert batch.sum().item() == 8


def test_tables_and_embeddings_wait_where_they_would_on_a_gpu():
    t = tensors()
    table, ids = pinion.HashTensor([1, 2, 3, 4], t.x), pinion.HashMap([1]).to("pinion")
    bag = pinion.nn.HashEmbeddingBag(4, sparse=True, device="pinion")
    plain, fused = (pinion.optim.SGD(bag.parameters(), 0.1, fused=each) for each in (False, True))
    loss = bag(t.rows[None]).sum()
    with pinion.check_syncs():
        table[t.rows], ids.find(t.rows), bag.eval()(t.rows[None])
        loss.backward()
        fused.step()
        for call in (
            lambda: table[[1]],
            lambda: len(ids),
            lambda: ids.insert(t.rows),
            lambda: bag(t.rows, t.rows[:1] * 0),
            lambda: bag.train()(t.rows[None] + 7),
        ):
            with pytest.raises(pinion.SyncError):
                call()
    assert (len(ids), bag.keys().tolist()) == (1, [1, 2])
    bag.weight.grad = torch.ones_like(bag.weight).to_sparse(1)
    with pytest.raises(pinion.SyncError, match="not fused"), pinion.check_syncs():
        plain.step()


@pytest.mark.setups("host", "sim")
def test_a_compiled_graph_waits_if_one_of_its_operators_would():
    t = tensors()
    functions = [lambda x: (x + 1).cpu() * 2, lambda x: torch.linalg.svdvals(x)]
    if torch.__version__ >= "2.16":  # older compilers drop the check for errors
        functions.append(lambda x: torch.linalg.inv(x))
    clean = torch.compile(lambda x, rows: x[rows] + 1, backend="pinion", fullgraph=True)
    with pinion.check_syncs():
        clean(t.x, t.rows)
        for waiting in functions:
            with pytest.raises(pinion.SyncError):
                torch.compile(waiting, backend="pinion", fullgraph=True)(t.x)


@pytest.mark.setups("unregistered")
def test_it_serves_cudas_debug_mode():
    run_python(
        """
        import os
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        with pytest.raises(RuntimeError, match="register"), pinion.check_syncs():
            pass
        pinion.as_cuda()
        x = torch.ones(1, device="cuda")
        torch.cuda.set_sync_debug_mode("warn")
        with pytest.warns(UserWarning, match="called a synchronizing CUDA operation") as warned:
            assert x.item() == 1
        assert len(warned) == 1 and torch.cuda.get_sync_debug_mode() == 1
        with pytest.raises(RuntimeError, match="invalid value"):
            torch.cuda.set_sync_debug_mode(3)
        torch.cuda.set_sync_debug_mode(2)
        with pytest.raises(RuntimeError, match="synchronizing"):
            x.item()
        torch.cuda.set_sync_debug_mode("default")
        assert torch.autograd.graph.save_on_cpu(pin_memory=True).pack_hook(x)[1].is_pinned()
        assert x.item() == 1 and torch.cuda._sleep(1) is None
        """
    )


def test_a_sleep_keeps_busy_its_stream_and_those_that_wait_for_it_but_not_the_host():
    sleeper, follower, other = (torch.pinion.Stream() for _ in range(3))
    x = torch.ones(4, device="pinion")
    torch.pinion.synchronize()
    for wait in (torch.pinion.synchronize, follower.synchronize, x.cpu, lambda: x[0].item()):
        start = time.monotonic()
        with sleeper:
            torch.pinion._sleep(200_000_000)
            x.add_(1)
        follower.wait_event(event := sleeper.record_event())
        is_busy = [not each.query() for each in (sleeper, event, follower, other)]
        assert is_busy == [True, True, True, False] or time.monotonic() - start > 0.2
        with follower:
            wait()
        assert time.monotonic() - start >= 0.2
        assert [sleeper.query(), event.query()] == [True, True]


@pytest.mark.setups("host", "sim")
def test_events_time_a_sleep_and_memory_that_it_holds_up_is_not_reused():
    start, end = (torch.pinion.Event(enable_timing=True) for _ in range(2))
    source, began = torch.ones(9).pin_memory(), time.monotonic()
    start.record()
    start.synchronize()
    torch.pinion._sleep(200_000_000)
    end.record()
    source.to("pinion", non_blocking=True)
    address = source.data_ptr()
    del source
    assert torch.ones(9).pin_memory().data_ptr() != address or time.monotonic() - began > 0.2
    end.synchronize()
    assert start.elapsed_time(end) >= 199
