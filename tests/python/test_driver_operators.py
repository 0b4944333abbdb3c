"""What Pinion does for the operators that a driver lists. Each test registers its own."""

import pytest
from support import ROOT, built_library, path_with, run_python

pytestmark = pytest.mark.setups("unregistered")

PRELUDE = """
from scripted_driver import *
from support import assert_same

def register(*operators):
    pinion.register(driver_with(*operators))

def runs():
    return sum(operator.calls for operator in pinion._C.listed_operators())

def spy(name, seen, flags=STRIDED | NUMBERS, **options):
    def kernel(call):
        seen.append((call.arguments, call.results, call.dtype))
        return on_cpu(name, flags)(call)
    return operator(name, kernel, flags, **options)

def like_cpu(function, *tensors, staged=False):
    before, counts = runs(), pinion.fallback_counts()
    theirs, ours = [t.clone() for t in tensors], [t.to("pinion") for t in tensors]
    actual, expected = function(*ours), function(*theirs)
    assert_same((actual, ours), (expected, theirs))
    assert not torch.is_tensor(actual) or actual.stride() == expected.stride()
    new = {name for name, n in pinion.fallback_counts().items() if n != counts.get(name)}
    assert (runs() == before, bool(new - {"aten::copy_"})) == (staged, staged), new
"""


@pytest.fixture
def run(monkeypatch):
    built_library("test_driver_scripted")
    monkeypatch.setenv("PYTHONPATH", path_with(ROOT / "tests/python"))
    return lambda code: run_python(PRELUDE, code)


def test_the_example_adds_an_operator_in_under_40_lines(run):
    assert len((ROOT / "examples/minimal_driver/with_relu.c").read_text().splitlines()) < 40
    run(f"""
        pinion.register({built_library("test_driver_relu")!r})
        x = torch.randn(3, 4)
        like_cpu(torch.relu, x)
        like_cpu(lambda x: x[:, ::2].relu_(), x)
        like_cpu(lambda x: torch.ops.aten.relu.out(x, out=x.new_empty(0)), x)
        like_cpu(torch.relu, x.double(), staged=True)
    """)


@pytest.mark.parametrize("listed", ["add.Tensor", "add_.Tensor", "add.out"])
def test_one_kernel_serves_every_form_whichever_is_listed(run, listed):
    run(f"""
        register(operator("aten::{listed}", on_cpu("aten::add.Tensor")))
        a, b = torch.randn(2, 3), torch.randn(3)
        like_cpu(lambda a, b: a + b, a, b)
        like_cpu(lambda a, b: a.add_(b, alpha=2), a, b)
        like_cpu(lambda a, b: torch.add(a, b, out=a), a, b)
        like_cpu(lambda a, b: torch.add(a.t(), 1, out=a.new_empty(0)), a, b)
        assert runs() == 4
    """)


@pytest.mark.parametrize("flags", ["0", "STRIDED", "STRIDED | NUMBERS"])
def test_random_layouts_and_dtypes_give_the_cpus_results(run, flags):
    run(f"""
        import random
        names = "mul.Tensor", "div.Tensor", "lt.Tensor", "lt.Scalar", "maximum", "logical_and"
        register(*[operator(f"aten::{{name}}", flags={flags}) for name in names])
        draw = random.Random(0)

        def operand(shape):
            own = [size if draw.random() < 0.8 else 1 for size in shape[draw.randint(0, 1):]]
            order = draw.sample(range(len(own)), len(own))
            dtype = draw.choice([torch.bool, torch.uint8, torch.int32, torch.float, torch.double])
            values = torch.randint(1, 5, [own[dim] for dim in order]).to(dtype)
            return values.permute([order.index(dim) for dim in range(len(own))])

        def outcome(method, a, b, device):
            a, b = (x.to(device, copy=True) if torch.is_tensor(x) else x for x in (a, b))
            try:
                return getattr(a, method)(b), a
            except (RuntimeError, TypeError) as error:
                return str(error)

        for _ in range(400):
            shape = [draw.randint(1, 3) for _ in range(draw.randint(0, 4))]
            a, b = operand(shape), draw.choice([operand(shape)] * 3 + [2, 1.5, True])
            method = draw.choice(["mul", "div", "lt", "maximum", "logical_and"])
            method += draw.choice(["", "_"])
            if method != "maximum_":
                ours, theirs = (outcome(method, a, b, device) for device in ("pinion", "cpu"))
                if isinstance(theirs, str):
                    assert ours == theirs
                else:
                    assert_same(ours, theirs)
        assert runs() > 200
    """)


def test_a_repeated_call_is_checked_again_if_anything_that_matters_differs(run):
    run("""
        register(*[operator(f"aten::{name}") for name in ("add.Tensor", "sin")])
        x, whole = torch.ones(4), torch.ones(4, dtype=torch.int32)
        for default in (torch.float32, torch.float32, torch.float64):
            torch.set_default_dtype(default)
            like_cpu(lambda x: x.add_(x.clone(), alpha=2), whole)
            like_cpu(torch.sin, whole)
            like_cpu(torch.add, whole, x)
            like_cpu(torch.add, whole[0], x.half()[0])
            like_cpu(lambda x: x + 0.5, whole)
            like_cpu(lambda x: x[:2].add_(x[2:]), x)
            y, z = whole.to("pinion"), x.to("pinion")
            for message, call in {
                "alpha must not be": lambda: y.add_(y, alpha=2.0),
                "can't be cast": lambda: y.add_(y.float()),
                "single memory location": lambda: z[1:].add_(z[:3]),
            }.items():
                with pytest.raises(RuntimeError, match=message):
                    call()
    """)


def test_a_kernel_gets_merged_dimensions_promoted_types_and_kept_dimensions(run):
    run("""
        seen = []
        names = "mul.Tensor", "sum.dim_IntList", "addmm"
        register(*[spy(f"aten::{name}", seen) for name in names])
        x = torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last)
        like_cpu(lambda x: x * x, x)
        like_cpu(lambda x, y: x * y, torch.ones(2, 3, 4, dtype=torch.int32), torch.ones(4))
        like_cpu(lambda x: x * 2, x)
        like_cpu(lambda x: x.sum((-1, 1)), torch.ones(2, 3, 4, dtype=torch.bool))
        like_cpu(torch.addmm, torch.ones(3), torch.ones(2, 4), torch.ones(4, 3))
        dense, promoted, number, reduced, product = seen
        assert [(t.shape, t.stride()) for t in dense[0] + dense[1]] == [((120,), (1,))] * 3
        assert [(t.shape, t.stride()) for t in promoted[0]] == [((6, 4), (4, 1)), ((6, 4), (0, 1))]
        assert promoted[2] == torch.float32
        assert repr(number[0][1]) == "2.0"
        assert (reduced[0][1], reduced[1][0].shape, reduced[2]) == ([2, 1], (2, 1, 1), torch.int64)
        assert (product[0][0].shape, product[0][0].stride()) == ((2, 3), (0, 1))
    """)


def test_calls_that_a_kernel_could_get_wrong_are_staged_or_refused(run):
    run("""
        names = "add.Tensor", "mm", "sum.dim_IntList", "index_add", "masked_fill.Scalar", "cumsum"
        register(*[operator(f"aten::{name}", lambda call: ERROR, STRIDED) for name in names])
        x = torch.arange(4.0).view(2, 2)
        like_cpu(lambda x: x + x, x.cfloat(), staged=True)
        like_cpu(lambda x: x[:0] + 1, x, staged=True)
        like_cpu(lambda x: x.view([1] * 8 + [4]) + 1, x, staged=True)
        like_cpu(lambda x: x + 300, x.byte(), staged=True)
        like_cpu(lambda x: x + 1e-9, x.half(), staged=True)
        like_cpu(lambda x: torch.sum(x, 0, out=x.new_empty(2, dtype=torch.float64)), x, staged=True)
        y = x.to("pinion")
        for message, call in {
            "same device": lambda: y + x,
            "same dtype": lambda: y @ y.long(),
            "must match the size": lambda: y + y.view(4),
            "single memory location": lambda: torch.add(y.view(4)[1:], 1, out=y.view(4)[:3]),
            "more than one element": lambda: y[0].expand(2, 2).add_(1),
            "boolean masks": lambda: y.masked_fill(y, 1),
            "without overflow": lambda: y.byte().masked_fill(y.bool(), 1000),
        }.items():
            with pytest.raises(RuntimeError, match=message):
                call()
        assert_same(y, x)
    """)


def test_an_in_place_kernel_never_writes_what_it_has_yet_to_read(run):
    run("""
        seen = []
        register(spy("aten::add.Tensor", seen))
        like_cpu(lambda x: x[:, 0].add_(x[:, 1]), torch.randn(3, 2))
        like_cpu(lambda x: x[0].add_(x[1]), torch.randn(2, 3))
        in_place = [given[0].data_ptr() == results[0].data_ptr() for given, results, _ in seen]
        assert in_place == [False, True]
    """)


def test_a_single_number_is_not_rounded_to_a_half_tensors_dtype(run):
    run("""
        register(operator("aten::mul.Tensor"))
        like_cpu(torch.mul, torch.tensor([1e-3, 0.5]).half(), torch.tensor(65536.0))
    """)


def test_a_declined_call_is_staged_under_its_own_name(run):
    run("""
        names = "aten::mul.out", "aten::index_select"
        register(*[operator(name, lambda call: UNSUPPORTED) for name in names])
        x = torch.randn(3)
        like_cpu(lambda x: x * x, x, staged=True)
        like_cpu(lambda x: x.mul_(2), x, staged=True)
        like_cpu(lambda x: torch.mul(x, x, out=x.new_empty(0)), x, staged=True)
        assert x.to("pinion").index_select(0, torch.tensor([2], device="pinion")).item() == x[2]
        forms = "aten::mul.Tensor", "aten::mul_.Tensor", "aten::mul.out"
        assert pinion.fallback_counts() == dict.fromkeys(forms, 1)
    """)


def test_a_failing_kernel_is_an_error_that_names_the_operator(run):
    run("""
        register(operator("aten::neg", lambda call: ERROR))
        x = torch.ones(2, device="pinion")
        with pytest.raises(RuntimeError, match="driver 'minimal': aten::neg failed"):
            x.neg_()
        assert (x + 1).tolist() == [2, 2]
    """)


def test_scratch_comes_from_the_pool_and_the_deterministic_flag_follows_pytorchs(run):
    run("""
        seen = []
        def kernel(call):
            small, huge = call.scratch(1 << 20), call.scratch(1 << 60)
            seen.append((call.flags, bool(small), huge, torch.pinion.memory_allocated()))
        register(operator("aten::neg", kernel))
        x = torch.ones(2, device="pinion")
        before = torch.pinion.memory_allocated()
        x.neg_()
        torch.use_deterministic_algorithms(True)
        x.neg_()
        assert seen == [(flags, True, None, before + (1 << 20)) for flags in (0, 1)]
        assert torch.pinion.memory_allocated() == before
    """)


def test_other_names_are_refused_at_load_and_nothing_is_registered(run):
    run("""
        for names, message in {
            ("aten::linear",): "'aten::linear', but that cannot be listed: it is made of other",
            ("aten::view",): "does not make new tensors",
            ("aten::copy_",): "cannot be listed",
            ("aten::resize_",): "cannot be listed",
            ("aten::eye",): "cannot be listed",
            ("aten::equal",): "cannot be listed",
            ("aten::_unique2",): "depend on the data",
            ("aten::poisson",): "it is random",
            ("aten::_amp_update_scale_",): "writes to more than",
            ("add",): "no such operator. Names look like",
            ("aten::neg", "aten::neg_"): "'aten::neg_', but a form of it is listed already",
        }.items():
            with pytest.raises(RuntimeError, match=message):
                register(*[operator(name, print) for name in names])
        with pytest.raises(RuntimeError, match="no types"):
            register(operator("aten::neg", dtypes=[]))
        assert not hasattr(torch, "pinion")
        register(operator("aten::neg"))
        like_cpu(torch.neg, torch.ones(2))
    """)


def test_the_structured_and_the_published_operators_can_be_listed(run):
    run("""
        from operator_lists import published, short_list, structured
        accepted = set(structured() + published())
        assert len(accepted) > 250 and accepted >= set(short_list())
        register(*[operator(name, print) for name in accepted])
        listed = pinion._C.listed_operators()
        assert {each.plain or each.in_place or each.out for each in listed} == accepted
    """)


def test_another_staged_operator_gets_its_shapes_from_the_meta_device(run):
    run("""
        loss = "multi_margin_loss"  # whose target has a dtype of its own
        register(*[operator(f"aten::{name}") for name in ("flip", "roll", "trace", "take", loss)])
        x = torch.randn(3, 4)
        like_cpu(lambda x: x.T.flip(0), x)
        like_cpu(lambda x: x.roll(2, 1), x)
        like_cpu(torch.trace, x)
        like_cpu(torch.nn.functional.multi_margin_loss, x, torch.tensor([1, 0, 3]))
        like_cpu(lambda x, i: torch.take(x, i, out=x.new_empty(0)), x, torch.tensor([7, 0]))
        with pytest.raises(IndexError, match="Dimension out of range"):
            x.to("pinion").flip(2)
    """)


def test_an_operator_of_a_later_pytorch_is_left_out_with_a_warning(run):
    run("""
        with pytest.warns(UserWarning, match="lists aten::later, which this PyTorch does not have"):
            register(operator("aten::later", print), operator("aten::neg"))
        like_cpu(torch.neg, torch.ones(2))
    """)


def test_a_newer_driver_loads_silently_without_what_cannot_be_listed_here(run):
    run("""
        import warnings
        warnings.simplefilter("error")
        path = driver_with(*[operator(f"aten::{name}", print) for name in ("later", "poisson")],
                           operator("aten::neg"))
        ctypes.c_uint32.in_dll(ctypes.CDLL(path), "scripted_versions_ahead").value = 1
        pinion.register(path)
        like_cpu(torch.neg, torch.ones(2))
        assert [each.plain for each in pinion._C.listed_operators()] == ["aten::neg"]
    """)


def test_a_random_kernel_gets_counters_that_the_generators_state_restores(run):
    run("""
        import copy
        seen = []
        register(operator("aten::uniform_", lambda call: seen.append((call.seed, call.offset))))

        def draw(count, **options):
            torch.rand(count, device="pinion", **options)
            return seen[-1]

        torch.manual_seed(2**63 + 5)
        state = torch.pinion.get_rng_state()
        assert state.equal(torch.get_rng_state())  # so that older states are read as offset 0
        assert [draw(7), draw(3)] == [(2**63 + 5, 0), (2**63 + 5, 7)]
        assert_same(torch.randn(3, device="pinion"), torch.randn(3))  # which is not listed
        later = torch.pinion.get_rng_state()
        with torch.random.fork_rng(device_type="pinion"):
            torch.manual_seed(1)
            assert draw(1) == (1, 0)
        assert draw(1) == (2**63 + 5, 10)
        for saved, offset in ((state, 0), (later, 10)):
            torch.pinion.set_rng_state(saved)
            assert draw(1) == (2**63 + 5, offset)

        own = torch.Generator("pinion").manual_seed(4)
        assert draw(6, generator=own) == (4, 0)
        for twin in (copy.deepcopy(own), own.clone_state()):
            assert draw(1, generator=twin) == (4, 6)
        with pytest.raises(RuntimeError, match="expected a generator of pinion"):
            draw(1, generator=torch.Generator())
        with pytest.raises(RuntimeError, match="from=2 > to=1"):
            torch.ones(2, device="pinion").uniform_(2, 1, generator=own)
        assert draw(1, generator=own) == (4, 6)
    """)


def test_declined_dropout_still_draws_from_the_devices_generator(run):
    run("""
        register(operator("aten::native_dropout", lambda call: UNSUPPORTED))
        state, x = torch.get_rng_state(), torch.ones(99, device="pinion")
        assert not torch.dropout(x, 0.5, True).equal(torch.dropout(x, 0.5, True))
        assert torch.get_rng_state().equal(state)
    """)


LAYERS = """
import re
from torch import nn
from torch.nn import functional as F
from operator_lists import published

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.GroupNorm(2, 4))
        self.rows = nn.Sequential(nn.LayerNorm(6), nn.RMSNorm(6))
        self.empty = nn.Parameter(torch.ones(0))

    def forward(self, x):
        x = self.rows(self.image(x))
        x = F.scaled_dot_product_attention(x, x * 2, x + 1, is_causal=True)
        return F.fold(F.unfold(x, 2), 6, 2)[:, [0, 2]].std() + self.empty.sum()

def train(device):
    torch.manual_seed(0)
    model, x = Model().to(device), torch.randn(2, 3, 8, 8).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-2, fused=True)
    scaler = torch.amp.GradScaler(device)
    for training in (True, True, False):
        scaler.scale(model.train(training)(x)).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model.state_dict()

words = "conv|_norm($|_)|attention|2|adamw_$|amp|put|var"
names = [name for name in published() if re.search(words, name)]
"""


@pytest.mark.parametrize("chosen", ["names", "names[::2]", "names[1::2]"])
def test_whole_layers_train_as_on_the_cpu_whichever_passes_are_listed(run, chosen):
    run(
        LAYERS
        + f"""
register(*map(operator, {chosen}))
torch.testing.assert_close(train("pinion"), train("cpu"), check_device=False, atol=1e-4, rtol=1e-4)
unused = [each.plain or each.in_place for each in pinion._C.listed_operators() if not each.calls]
# Without its forward kernel, RMS norm is differentiated through its parts.
assert unused == ["aten::_fused_rms_norm_backward"] * ("aten::_fused_rms_norm" not in {chosen})
assert not set({chosen}) & set(pinion.fallback_counts())
"""
    )


def test_a_missing_part_stages_the_whole_call_once_and_changes_nothing_twice(run):
    run("""
        names = "mean.dim", "sub.Tensor", "mul.Tensor", "sum.dim_IntList", "div.Tensor", "rsqrt"
        tried, right = [], on_cpu("aten::add.Tensor", STRIDED)
        def add(call):  # batch norm adds its bias after it has updated its statistics
            tried.append(call)
            return UNSUPPORTED if call.results[0].numel() > 3 else right(call)
        others = [operator(f"aten::{name}", flags=STRIDED) for name in names]
        register(operator("aten::add.Tensor", add, STRIDED), *others)
        ours, theirs = torch.nn.BatchNorm1d(3).to("pinion"), torch.nn.BatchNorm1d(3)
        ours.num_batches_tracked = theirs.num_batches_tracked = None
        x = torch.randn(5, 3)
        for calls in (1, 2):
            tried.clear()
            assert_same(ours(x.to("pinion")), theirs(x))
            assert_same(ours.state_dict(), theirs.state_dict())
            assert pinion.fallback_counts().get("aten::native_batch_norm") == calls
            assert "aten::add.Tensor" not in pinion.fallback_counts()
            assert bool(tried) == (calls == 1)
    """)


def test_a_failing_part_is_an_error_and_not_a_staged_call(run):
    run("""
        register(operator("aten::sigmoid", lambda call: ERROR), operator("aten::mul.Tensor"))
        with pytest.raises(RuntimeError, match="driver 'minimal': aten::sigmoid failed"):
            torch.nn.functional.silu(torch.ones(2, device="pinion"))
        assert not pinion.fallback_counts()
    """)


def test_the_profiler_sees_each_call_once_with_its_kernel(run):
    run("""
        register(operator("aten::add.Tensor", lambda call: OK))
        x = torch.ones(2, device="pinion")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            x + x
        events = [(e.name, e.cpu_parent and e.cpu_parent.name) for e in profile.events()]
        assert events == [("aten::add", None), ("minimal kernel: aten::add.Tensor", "aten::add")]
    """)


def test_autograd_and_torch_library_kernels_work_with_them(run):
    run("""
        register(operator("aten::mul.Tensor"), operator("aten::exp"))
        x = torch.full((2,), 3.0, device="pinion", requires_grad=True)
        (x * x).sum().backward()
        assert x.grad.tolist() == [6, 6]
        y = x.exp()
        y.detach().mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("mul.out", lambda a, b, out: out.fill_(42), "PrivateUse1")
            assert (x * x).tolist() == [42, 42]
        with torch.inference_mode():
            assert (x * x).tolist() == [9, 9]
    """)
