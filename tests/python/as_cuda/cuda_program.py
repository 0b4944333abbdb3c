"""Tests that are written for a GPU, and know nothing of Pinion. They run under --pinion-as-cuda."""

import concurrent.futures
import copy
import io
import pickle
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.cuda import _memory_viz
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
X = torch.ones(2)

MAKERS = """
torch.ones(2, device="cuda"); torch.zeros_like(X, device="cuda:0"); torch.tensor([1], device=0)
torch.as_tensor(X, device=DEVICE); torch.arange(2, device="cuda"); torch.randperm(3, device="cuda")
torch.hann_window(4, device="cuda"); torch.fft.fftfreq(4, device="cuda")
X.new_ones(2, device="cuda")
X.new_tensor([1], device="cuda"); X.cuda(); X.cuda(0, True); X.cuda(device="cuda:0"); X.to("cuda")
X.to(device="cuda", dtype=torch.half); X.to(0); X.type(torch.cuda.LongTensor)
X.type(X.cuda().type())
X.pin_memory().to(DEVICE, non_blocking=True); torch.cuda.FloatTensor([1])
X.to(X.cuda().device.type)
torch.sparse_coo_tensor([[0]], [1.0], (2,), device="cuda", check_invariants=True)
nn.Linear(1, 1, device="cuda").weight; nn.Linear(1, 1).cuda().bias; nn.Linear(1, 1).to("cuda").bias
nn.LazyLinear(1).cuda()(X.cuda()); nn.LazyLinear(1).to("cuda")(X.cuda()); copy.deepcopy(X.cuda())
pickle.loads(pickle.dumps(X.cuda())); X.untyped_storage().cuda()
torch.UntypedStorage(4, device="cuda")
nn.utils.rnn.pack_sequence([X]).cuda().data; torch.normal(0, 1, (2,), device="cuda")
"""


@pytest.mark.parametrize("code", MAKERS.strip().replace("\n", ";").split(";"))
def test_a_tensor_is_made_on_the_gpu(code):
    made = eval(code, globals() | {"copy": copy, "pickle": pickle})
    assert made.is_cuda
    assert made.device == torch.device("cuda", 0) == torch.device("cuda:0")
    assert (made.device.type, str(made.device), f"{made.device!r}") == (
        "cuda",
        "cuda:0",
        "device(type='cuda', index=0)",
    )


def test_cpu_tensors_and_moves_that_do_nothing():
    there = X.cuda()
    assert there.cuda() is there.to("cuda") is there
    assert not X.is_cuda
    assert (X.device.type, X.type(), there.type()) == (
        "cpu",
        "torch.FloatTensor",
        "torch.cuda.FloatTensor",
    )
    assert isinstance(there, torch.cuda.FloatTensor)
    with torch.device("cuda"):
        assert torch.ones(1).is_cuda
    with pytest.raises(RuntimeError):
        X.cuda("cpu")


def test_devices_and_memory():
    torch.cuda.set_device(DEVICE.index or "cuda:0")
    with torch.cuda.device(0), torch.cuda.device_of(X), torch.cuda.nvtx.range("a"):
        assert torch.cuda.current_device() == 0 < torch.cuda.device_count()
    properties = torch.cuda.get_device_properties("cuda")
    assert properties.name == torch.cuda.get_device_name()
    assert (properties.major, properties.minor) == torch.cuda.get_device_capability()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.empty(1 << 20, device="cuda")
    assert torch.cuda.max_memory_allocated(DEVICE) == before + (4 << 20)
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info()[1] == properties.total_memory


def test_streams_and_events_in_another_thread():
    def work():
        side, start, end = (
            torch.cuda.Stream(device="cuda"),
            torch.cuda.Event(True),
            torch.cuda.Event(enable_timing=True),
        )
        assert isinstance(side, torch.cuda.Stream)
        with torch.cuda.stream(side):
            assert torch.cuda.current_stream() == side != torch.cuda.default_stream()
            start.record()
            there = X.pin_memory().cuda(non_blocking=True)
            end.record()
        torch.cuda.current_stream().wait_event(end)
        there.record_stream(torch.cuda.current_stream())
        torch.cuda.synchronize()
        return there.sum().item(), start.elapsed_time(end) >= 0

    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert pool.submit(work).result() == (2, True)


def test_random_state():
    torch.cuda.manual_seed(1)
    state, first = torch.cuda.get_rng_state("cuda"), torch.rand(2, device="cuda")
    torch.cuda.set_rng_state(state)
    with torch.random.fork_rng():
        assert torch.rand(2, device="cuda").equal(first)
    assert torch.rand(2, device="cuda").equal(first)
    assert torch.rand(2, device="cuda", generator=torch.Generator("cuda").manual_seed(1)).equal(
        first
    )


@pytest.mark.parametrize(
    "location", [None, "cuda", DEVICE, {"cuda:0": "cpu"}, "cpu", lambda storage, _: storage.cuda()]
)
def test_map_location(location):
    torch.save([X.cuda(), DEVICE], file := io.BytesIO())
    assert b"cuda:0" in file.getvalue()
    tensor, device = torch.load(io.BytesIO(file.getvalue()), map_location=location)
    assert (tensor.is_cuda, device) == (location not in ("cpu", {"cuda:0": "cpu"}), DEVICE)


@pytest.mark.parametrize("amp", [torch.amp, torch.cuda.amp])
def test_mixed_precision_training(amp):
    class InFloat(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            assert x.dtype == torch.float32
            return x + 1

        @staticmethod
        @torch.amp.custom_bwd(device_type="cuda")
        def backward(ctx, gradient):
            return gradient

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        scaler, autocast = (
            amp.GradScaler(init_scale=8.0),
            amp.autocast(*["cuda"] * (amp is torch.amp)),
        )
    model = nn.Linear(2, 1).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for factor in (1, torch.inf):
        with autocast:
            assert torch.is_autocast_enabled()
            assert torch.get_autocast_dtype("cuda") == torch.float16
            out = checkpoint(model, X.cuda(), use_reentrant=False)
            assert out.dtype == torch.float16
            loss = InFloat.apply(out).sum() * factor
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 4
    assert model.weight.isfinite().all()


def test_layers_with_cuda_kernels_of_their_own():
    for layer, shape in [
        (nn.LSTM(3, 2), (4, 2, 3)),
        (nn.Sequential(nn.Conv1d(3, 2, 2), nn.BatchNorm1d(2)), (2, 3, 4)),
        (nn.TransformerEncoderLayer(4, 2, 8, 0), (3, 2, 4)),
    ]:
        x = torch.randn(shape)
        assert_close(
            copy.deepcopy(layer).cuda()(x.cuda()),
            layer(x),
            check_device=False,
            atol=1e-4,
            rtol=1e-4,
        )


def test_a_devices_type_is_plain_text(tmp_path):
    torch.save({"device": X.cuda().device.type}, tmp_path / "file")
    assert torch.load(tmp_path / "file") == {"device": "cuda"}
    assert type(X.cuda().device.type) is str


def test_dlpack_leaves_a_tensor_on_the_gpu():
    there = X.cuda()
    shared = torch.from_dlpack(there)
    assert (shared.device, shared.data_ptr()) == (there.device, there.data_ptr())
    with pytest.raises((BufferError, RuntimeError), match="device"):
        np.from_dlpack(there)


def test_time_is_known_only_between_completed_events():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record(), torch.cuda._sleep(500_000_000), end.record()
    with pytest.raises(RuntimeError, match=r"must be completed|not ready"):
        start.elapsed_time(end)
    end.synchronize()
    assert start.elapsed_time(end) > 0


def test_a_loader_with_workers_pins():
    (batch,) = torch.utils.data.DataLoader([X], num_workers=1, pin_memory=True)
    assert batch.is_pinned()


def test_a_forked_worker_may_seed_cuda_but_not_use_it():
    state = torch.cuda.get_rng_state()

    def in_worker(_):
        torch.cuda.manual_seed(1), torch.cuda.manual_seed_all(1), torch.cuda.seed_all()
        torch.cuda.set_rng_state(state), torch.cuda.empty_cache()
        with pytest.raises(RuntimeError, match="forked"):
            X.cuda()
        return torch.cuda.is_initialized(), torch.cuda.memory_allocated()

    X.cuda()
    options = {"num_workers": 1, "multiprocessing_context": "fork", "collate_fn": in_worker}
    assert list(torch.utils.data.DataLoader([0], **options)) == [(False, 0)]


def test_compile_takes_the_branches_of_eager_code():
    def function(x):
        with torch.autocast("cuda", torch.bfloat16):
            product = x @ torch.ones(2, 2, device="cuda") + X.to("cuda") + X.cuda()
        is_there = x.is_cuda and x.device.type == "cuda" and torch.cuda.is_available()
        return product.to(torch.device("cuda")) + (1 if is_there else 0)

    x = torch.ones(1, 2, device="cuda", requires_grad=True)
    out = torch.compile(function, fullgraph=True)(x)
    out.sum().backward()
    assert (out.tolist(), x.grad.tolist()) == ([[5, 5]], [[2, 2]])


def test_compiled_code_gets_the_answers_that_eager_code_does():
    def answers(x):
        gpu = torch.cuda
        return (
            x + 1,
            (gpu.is_available(), gpu.is_initialized(), gpu.device_count(), gpu.current_device()),
            (gpu.get_device_name(), gpu.get_device_capability(x.device), gpu.is_bf16_supported()),
            (gpu.get_device_properties(0).total_memory, gpu.is_current_stream_capturing()),
            (torch.is_autocast_enabled(), torch.is_autocast_enabled(x.device.type)),
            (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cuda")),
        )

    compiled, x = torch.compile(answers, backend="eager", fullgraph=True), X.cuda()
    for enabled, dtype in [(False, torch.half), (True, torch.half), (True, torch.bfloat16)]:
        with torch.autocast("cuda", dtype, enabled):
            assert compiled(x)[1:] == answers(x)[1:]


def test_code_that_breaks_the_graph_still_sees_the_gpu():
    @torch.compile(backend="eager")
    def function(x):
        with torch.cuda.device(x.device):
            made = torch.ones(2, device="cuda") + x.type(torch.cuda.LongTensor)
            return made.tolist(), made.is_cuda, made.device.type, torch.cuda.device_count()

    assert function(X.cuda()) == ([2, 2], True, "cuda", torch.cuda.device_count())


def test_functions_keep_their_identities():
    class Counted(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return {torch.zeros_like: "known"}[function]

    assert torch.zeros_like(X.as_subclass(Counted), device="cuda") == "known"
    with forward_ad.dual_level():
        x = forward_ad.make_dual(X.cuda(), X.cuda())
        assert forward_ad.unpack_dual(x * 3).tangent.tolist() == [3, 3]


def test_tensors_storages_and_errors_say_cuda():
    x = X.cuda()
    assert repr(nn.Parameter(x)).endswith("tensor([1., 1.], device='cuda:0', requires_grad=True)")
    assert "device=cuda:0" in repr(x.untyped_storage())
    for call, text in [
        (lambda: x + X, "cuda:0"),
        (x.numpy, "can't convert cuda:0 device type tensor"),
        (lambda: assert_close(x, X), "cuda:0 != cpu"),
        (lambda: torch.empty(1 << 50, device="cuda"), "CUDA out of memory. Tried to allocate"),
        (lambda: x.normal_(generator=torch.Generator()), "Expected a 'cuda' device type"),
        (lambda: torch.cuda.get_device_properties(99), "Invalid device id"),
        (lambda: torch.cuda.set_device(99), "invalid device ordinal"),
    ]:
        with pytest.raises((RuntimeError, TypeError, AssertionError), match=text):
            call()


def test_autocast_refuses_binary_cross_entropy():
    x = X.cuda() / 2
    with torch.autocast("cuda"):
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            nn.BCELoss()(x, x)
        assert nn.BCEWithLogitsLoss()(x.half(), x).dtype == torch.float32


@pytest.mark.filterwarnings("ignore:.*set_default_tensor_type")
def test_the_default_tensor_type():
    torch.set_default_tensor_type(torch.cuda.DoubleTensor)
    try:
        made = torch.ones(1)
    finally:
        torch.set_default_tensor_type("torch.FloatTensor")
    assert (made.type(), torch.ones(1).type()) == ("torch.cuda.DoubleTensor", "torch.FloatTensor")


def test_the_members_of_streams_and_events():
    class Named(torch.cuda.Stream):
        name = "copies"

    urgent, default = Named(priority=-1), torch.cuda.default_stream()
    assert (urgent.name, urgent.priority, default.priority) == ("copies", -1, 0)
    assert urgent.cuda_stream != default.cuda_stream == 0
    assert torch.cuda.ExternalStream(urgent.cuda_stream).cuda_stream == urgent.cuda_stream
    assert repr(default) == "<torch.cuda.Stream device=cuda:0 cuda_stream=0x0>"
    with torch.cuda.StreamContext(urgent):
        assert torch.cuda.current_stream().priority == -1
    event = torch.cuda.Event()
    assert (event.device, event.cuda_event) == (None, 0)
    assert urgent.record_event(event) is event
    assert event.device == urgent.device
    with pytest.raises(ValueError, match="enable_timing=True"):
        event.elapsed_time(event)


def test_a_random_state_is_a_seed_and_an_offset():
    generator = torch.Generator("cuda").manual_seed(42)

    def draw():
        return torch.rand(8, device="cuda", generator=generator).tolist()

    first, offset, second = draw(), generator.get_offset(), draw()
    assert first != second
    assert first != torch.rand(8, generator=torch.Generator().manual_seed(42)).tolist()
    generator.set_offset(offset)
    assert generator.get_state().view(torch.long).tolist() == [42, offset]
    assert copy.deepcopy(generator).get_offset() == offset
    generator.set_state(torch.tensor([42, 0]).view(torch.uint8))
    assert (draw(), draw()) == (first, second)
    with pytest.raises(RuntimeError, match="multiple of 4"):
        generator.set_offset(3)
    with pytest.raises(TypeError):
        torch.cuda.set_rng_state(generator.get_state().cuda())


def test_a_memory_fraction_limits_allocations():
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (64 << 20)) / total)
    try:
        torch.empty(32 << 20, dtype=torch.uint8, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(128 << 20, dtype=torch.uint8, device="cuda")
        assert torch.cuda.get_device_properties().total_memory == total
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_snapshot_agrees_with_the_statistics_and_opens_in_the_viewer(tmp_path):
    torch.cuda.empty_cache()
    torch.cuda.memory._record_memory_history(max_entries=100)
    try:
        kept = torch.empty(1000, device="cuda")
        gone = torch.empty(24 << 20, dtype=torch.uint8, device="cuda").data_ptr()
        torch.cuda.empty_cache()
        torch.cuda.memory._dump_snapshot(tmp_path / "snapshot")
    finally:
        torch.cuda.memory._record_memory_history(None)
    snapshot, stats = pickle.loads((tmp_path / "snapshot").read_bytes()), torch.cuda.memory_stats()
    for kind in ("small", "large"):
        own = [s for s in snapshot["segments"] if (s["device"], s["segment_type"]) == (0, kind)]
        for field, name in [("allocated_size", "allocated"), ("total_size", "reserved")]:
            assert sum(s[field] for s in own) == stats[f"{name}_bytes.{kind}_pool.current"]
    blocks = {block["address"]: block for each in snapshot["segments"] for block in each["blocks"]}
    assert blocks[kept.data_ptr()]["requested_size"] == kept.nbytes
    assert __file__ in [frame["filename"] for frame in blocks[kept.data_ptr()]["frames"]]
    actions = [each["action"] for each in snapshot["device_traces"][0] if each.get("addr") == gone]
    assert actions == ["segment_alloc", "alloc", "free_requested", "free_completed", "segment_free"]
    assert "cudaMalloc" in _memory_viz.trace(snapshot)
    assert "total_reserved" in _memory_viz.segsum(snapshot)
    assert "<html>" in _memory_viz.trace_plot(snapshot)
    assert "Allocated memory" in torch.cuda.memory_summary()


def test_a_profile_has_times_on_the_gpu():
    x, kinds = torch.ones(64, 64, device="cuda"), torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA]) as profile:
        x @ x
        torch.cuda.synchronize()
    averages = profile.key_averages()
    assert next(each for each in averages if each.key == "aten::mm").device_time_total > 0
    assert "aten::mm" in averages.table(sort_by="cuda_time_total")
