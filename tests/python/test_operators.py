import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_same
from torch import nn
from torch.nn import functional

CASES = {
    "scalar": lambda x: x * 2 + torch.tensor(1.5, dtype=torch.float64),
    "matmul": lambda x: x @ x.t(),
    "several results": lambda x: x.sort(dim=1),
    "mode": lambda x: x.round().mode(),
    "list argument": lambda x: torch.cat([x, x[:1]]),
    "list result": lambda x: torch._foreach_mul([x, x[0]], 2),
    "cpu indices": lambda x: x[torch.tensor([2, 0]), 1:],
    "mask": lambda x: x[x > 0],
    "in place on a view": lambda x: (x[1].mul_(3), x),
    "index_put": lambda x: x.index_put_((x > 0,), x.new_tensor(9)),
    "views": lambda x: torch.view_as_complex(x.view(6, 2)).conj().unfold(0, 2, 2) * 1j,
    "empty": lambda x: x[:0].exp(),
    "factory": lambda x: torch.tril_indices(3, 3, device=x.device),
    "zero tensor": lambda x: torch._efficientzerotensor(3, 4, device=x.device) + x,
    "linear algebra": lambda x: torch.linalg.svd(x),
}

# CUDA's kernels round differently, and may choose other signs for a decomposition.
on_cpu_kernels = pytest.mark.setups("host", "sim", "bare-sim", "cuda-stand-in")


@pytest.mark.setups("cuda", "cuda-stand-in")
@pytest.mark.parametrize("name", [name for name in CASES if name not in ("linear algebra", "mode")])
def test_operators_on_a_gpu_are_close_to_the_cpus(name):
    x = torch.randn(3, 4)
    torch.testing.assert_close(CASES[name](x.to("pinion")), CASES[name](x), check_device=False)


@on_cpu_kernels
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("where", ["pinion:0", "pinion:1"])
def test_operators_match_the_cpu_and_stay_on_the_device(name, where):
    x = torch.randn(3, 4)
    actual = CASES[name](x.to(where))
    assert_same(actual, CASES[name](x))
    for result in [actual] if isinstance(actual, torch.Tensor) else actual:
        assert result.device == result.untyped_storage().device == torch.device(where)


@pytest.mark.setups("host")
def test_an_output_is_allocated_once_in_the_devices_pool():
    x = torch.ones(1 << 20, device="pinion")
    torch.pinion.reset_accumulated_memory_stats()
    live = torch.pinion.memory_allocated()
    with torch.profiler.profile(profile_memory=True) as profile:
        y = x + x
    assert torch.pinion.memory_stats()["allocated_bytes.all.allocated"] == y.nbytes
    assert not any(event.cpu_memory_usage for event in profile.events())
    del y
    assert torch.pinion.memory_allocated() == live


def test_out_grows_in_its_own_storage():
    out = torch.empty(0, device="pinion")
    storage = out.untyped_storage()
    assert torch.add(torch.ones(50, device="pinion"), 1, out=out) is out
    assert out.tolist() == [2] * 50
    assert storage.data_ptr() == out.data_ptr()


def test_in_place_operators_check_overlap_and_count_one_version():
    x = torch.zeros(4, device="pinion")
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].add_(x[:-1])
    version = x._version
    x.add_(x)
    assert x._version == version + 1


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(2),
        lambda x: torch.ones(2) * x,
        lambda x: torch.cat([x, torch.ones(2)]),
        lambda x: torch.add(x, x, out=torch.ones(2)),
        lambda x: torch.tensor(1.0).add_(x[0]),
        lambda x: torch.ones(2)[x.long()],
        pytest.param(lambda x: x + x.to("pinion:1"), marks=pytest.mark.two_devices),
    ],
)
def test_tensors_on_mixed_devices_are_refused(mix):
    x = torch.ones(2, device="pinion")
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        mix(x)
    assert (x + x).tolist() == [2, 2]


@on_cpu_kernels
def test_what_cannot_run_says_why():
    x = torch.ones(2, 2, device="pinion")
    with pytest.raises(NotImplementedError, match="no quantized or oneDNN"):
        x.to_mkldnn()
    with pytest.raises(NotImplementedError, match="no CPU kernel"):
        torch._masked_scale(x, x.byte(), 1.0)


def test_training_matches_the_cpu():
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3),
        nn.BatchNorm2d(4),
        nn.GELU(),
        nn.Flatten(),
        nn.LayerNorm(144),
        nn.Linear(144, 3),
    )
    inputs, labels = torch.randn(8, 2, 8, 8), torch.randint(3, (8,))

    def train(device):
        trained = copy.deepcopy(model).to(device)
        optimizer = torch.optim.SGD(trained.parameters(), lr=0.1, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            functional.cross_entropy(trained(inputs.to(device)), labels.to(device)).backward()
            optimizer.step()
        return trained.state_dict()

    torch.testing.assert_close(train("pinion"), train("cpu"), check_device=False)


def test_gradients_cross_devices_and_streams():
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    with torch.pinion.stream(torch.pinion.Stream()):
        loss = x.to("pinion").square().to("pinion:1").sum()
    loss.backward()
    assert x.grad.tolist() == [2, 4]


def test_other_threads_run_backward_too():
    x = torch.tensor([1.0, 2.0], device="pinion:1", requires_grad=True)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: x.square().sum().backward()).result()
    assert x.grad.tolist() == [2, 4]
