"""Where as_cuda() is not like a GPU on purpose, and how it meets the rest of Pinion."""

import enum
import importlib
import inspect
import pkgutil
from pathlib import Path

import pytest
import torch
import torch_pinion as pinion


def graph_of(work):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = work()
    return graph, result


def public_names():
    parts = [each.name for each in pkgutil.iter_modules(torch.cuda.__path__) if each.name[0] != "_"]
    for home in [torch.cuda, *(importlib.import_module(f"torch.cuda.{each}") for each in parts)]:
        for name, value in vars(home).items():
            origin = str(getattr(value, "__module__", ""))
            is_own = origin.startswith(("torch.cuda", "torch_pinion")) and callable(value)
            is_data = isinstance(value, type) and issubclass(value, BaseException | enum.Enum)
            if is_own and name[0] != "_" and not is_data:
                yield f"{home.__name__}.{name}"


X = "torch.ones(2, device='cuda')"
ARGUMENTS = {
    "can_device_access_peer": "0, 0",
    "classproperty": "len",
    "custom_bwd": "len",
    "device": "0",
    "device_of": X,
    "execute_on_streams": "[torch.cuda.Stream()], abs, [1]",
    "ExternalStream": "0",
    "get_stream_from_external": "0",
    "graph": "torch.cuda.CUDAGraph()",
    "make_graphed_callables": f"torch.neg, ({X},)",
    "manual_seed": "0",
    "manual_seed_all": "0",
    "range": "'a'",
    "set_device": "0",
    "set_per_process_memory_fraction": "1.0",
    "set_rng_state": "torch.cuda.get_rng_state()",
    "set_rng_state_all": "torch.cuda.get_rng_state_all()",
    "set_stream": "torch.cuda.default_stream()",
    "set_sync_debug_mode": "0",
    "stream": "None",
    "StreamContext": "None",
}


@pytest.mark.parametrize("path", list(public_names()))
@pytest.mark.filterwarnings("ignore")
def test_a_public_name_works_or_is_refused_by_name(path):
    name, _in_use = path.rpartition(".")[2], torch.ones(1, device="cuda")
    try:
        result = eval(f"{path}({ARGUMENTS.get(name, '')})")
    except RuntimeError as error:
        assert "as_cuda() cannot stand in for" in str(error)  # noqa: PT017
        assert name in str(error)  # noqa: PT017
    else:
        assert not isinstance(result, dict | list | tuple | str) or len(result) > 0


@pytest.mark.parametrize("kind", ["Stream", "Event", "CUDAGraph", "_CudaDeviceProperties"])
def test_a_class_has_each_member_of_pytorchs(kind):
    ours = {"_CudaDeviceProperties": torch.cuda.get_device_properties}.get(kind)
    made = (ours or getattr(torch.cuda, kind))()
    base = {"Stream": "_CudaStreamBase", "Event": "_CudaEventBase", "CUDAGraph": "_CUDAGraph"}
    for name in dir(getattr(torch._C, base.get(kind, kind))):
        assert name[0] == "_" or inspect.getattr_static(made, name, None) is not None, name


def test_what_needs_a_real_gpu_is_named():
    from torch.utils import cpp_extension

    for call, name in [
        (lambda: cpp_extension.load("a", ["a.cu"]), "the CUDA extension a"),
        (lambda: torch.cuda.Event(interprocess=True), "torch.cuda.Event with interprocess"),
        (lambda: torch.cuda.CUDAGraph().debug_dump("a"), "torch.cuda.CUDAGraph.debug_dump"),
        (torch.Generator("cuda").graphsafe_get_state, "Generator.graphsafe_get_state"),
        (lambda: torch._cslt_compress(torch.ones(2, 2).cuda()), "aten::_cslt_compress"),
    ]:
        with pytest.raises(RuntimeError, match=rf"as_cuda\(\) cannot stand in for {name}"):
            call()


def test_a_random_state_of_a_release_goes_on_with_its_numbers():
    saved = torch.load(Path(__file__).parents[2] / "fixtures/random_state_1.pt")
    torch.cuda.set_rng_state(saved["state"])
    assert torch.rand(4, device="cuda").cpu().equal(saved["next"][0])
    torch.cuda.set_rng_state(torch.cuda.get_rng_state())
    assert torch.randn(3, device="cuda").cpu().equal(saved["next"][1])
    torch.cuda.manual_seed(1)
    assert len(torch.cuda.get_rng_state()) == 16


@pytest.mark.parametrize("how", ["x = x + 1", "x.data = x + 1", "x.untyped_storage().resize_(0)"])
def test_a_replay_names_a_tensor_that_has_been_freed_and_runs_nothing(how):
    names = {"x": torch.ones(2, 3, device="cuda"), "count": torch.zeros(1, device="cuda")}
    graph, _ = graph_of(lambda: names["count"].add_(1) * names["x"])
    exec(how, names)
    with pytest.raises(RuntimeError, match=r"shape \[2, 3\] that aten::mul.*check_stand_in.py:\d+"):
        graph.replay()
    assert names["count"].item() == 0


def test_a_replay_holds_no_more_temporaries_than_a_run():
    def chain(x):
        for _ in range(20):
            x = x + 1
        return x

    x = torch.zeros(1 << 16, device="cuda")
    graph, y = graph_of(lambda: chain(x))
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    graph.replay()
    assert torch.cuda.max_memory_allocated() - before <= 3 * x.nbytes
    assert y[0].item() == 20


def test_a_replay_on_a_stream_that_has_not_waited_is_a_race():
    x = torch.ones(2, device="cuda")
    graph, _ = graph_of(lambda: x * 2)
    with pytest.raises(pinion.RaceError), pinion.check_races():  # noqa: PT012
        x.fill_(3)
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
        torch.cuda.synchronize()


def test_lookups_in_tables_are_replayed():
    keys = torch.arange(4, device="cuda") * 7
    table, rows, ids = pinion.HashMap(keys), pinion.HashTensor(keys, keys + 1), keys[:2].clone()
    graph, results = graph_of(lambda: (table.find(ids), rows[ids]))
    ids.copy_(keys[2:])
    graph.replay()
    assert [each.tolist() for each in results] == [[2, 3], [15, 22]]


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("code", ["table.erase(ids)", "module(ids)", "module.find(ids)", "step()"])
def test_pinions_other_calls_are_refused_in_a_capture(code):
    ids = torch.arange(4, device="cuda")
    table, module = pinion.HashMap(ids), pinion.nn.HashEmbedding(2, sparse=True, device="cuda")
    step = pinion.optim.SGD(module.parameters(), 0.5, fused=True).step
    module(ids).sum().backward()
    before, names = module.weight.detach().cpu(), locals()
    with pytest.raises(RuntimeError, match="captur"):
        graph_of(lambda: eval(code, names))
    assert (len(table), module.weight.detach().cpu().equal(before)) == (4, True)


def test_a_compiled_graph_refuses_what_eager_code_does():
    counts = torch.ones(2, 2, dtype=torch.long, device="cuda")
    with pytest.raises(RuntimeError, match="not implemented for 'Long'"):
        torch.compile(lambda x: x @ x)(counts)
