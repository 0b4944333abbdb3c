"""What a capture refuses. These stand apart, as a failed capture can spoil a GPU's later calls."""

import contextlib
import gc
import weakref

import pytest
import torch


def fork(x):
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.add_(1)


NOT_PERMITTED = "not permitted when stream is capturing|unless the CPU tensor is pinned"
REFUSED = {
    "x.item()": NOT_PERMITTED,
    "x.nonzero()": NOT_PERMITTED,
    "x[x > 0]": NOT_PERMITTED,
    "x.cpu()": NOT_PERMITTED,
    "torch.ones(1).cuda(non_blocking=True)": NOT_PERMITTED,
    "torch.tensor([1.0], device='cuda')": NOT_PERMITTED,
    "torch.cuda.synchronize()": NOT_PERMITTED,
    "torch.cuda.current_stream().synchronize()": NOT_PERMITTED,
    "torch.cuda.current_stream().record_event().query()": "event last recorded in a capturing",
    "fork(x)": "unjoined work",
}


@pytest.mark.parametrize("code", REFUSED)
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_capture_refuses(code):
    x = torch.ones(1, device="cuda")
    with pytest.raises(RuntimeError) as caught, torch.cuda.graph(torch.cuda.CUDAGraph()):
        eval(code, globals() | {"x": x.add_(1)})
    assert any(
        each in f"{caught.value} {caught.value.__context__}" for each in REFUSED[code].split("|")
    )
    torch.cuda.set_stream(torch.cuda.default_stream())
    assert x.item() == 1


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_an_optimizer_must_be_capturable():
    (weight := torch.ones(1, device="cuda", requires_grad=True)).grad = torch.ones(1, device="cuda")
    optimizer = torch.optim.Adam([weight])
    with (
        pytest.raises(RuntimeError, match=r"CUDA.*capturable"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        optimizer.step()


def test_a_failed_capture_keeps_no_frame_alive():
    """Printing holds a guard of thread-local state, whose late release would break `vmap`."""

    def capture():
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            local = torch.ones(1, device="cuda")
            alive.append(weakref.ref(local))
            print(local)

    alive = []
    gc.disable()
    try:
        with contextlib.suppress(RuntimeError):
            capture()
        assert alive[0]() is None
    finally:
        gc.enable()
