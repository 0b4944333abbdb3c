import pytest
import torch
import torch_pinion as pinion

# Registration is for the life of a process. Tests of other set-ups use `support.run_python`.
pinion.register(devices=2)


@pytest.fixture(autouse=True)
def _seeded_and_quiet():
    torch.manual_seed(0)
    yield
    for index in range(torch.pinion.device_count()):
        torch.pinion.synchronize(index)


@pytest.fixture(params=["cpu", "pinion"])
def device(request):
    return torch.empty(0, device=request.param).device


@pytest.fixture(scope="session")
def keep_busy():
    """Gives the current stream far more copying than it can do while the test goes on."""
    source = torch.zeros(32 << 20, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(source, device="pinion")

    def queue_copies():
        for _ in range(80):
            target.copy_(source, non_blocking=True)

    return queue_copies
