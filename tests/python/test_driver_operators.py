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
            ("aten::linear",): "'aten::linear', but it is not a structured operator, nor one of",
            ("aten::narrow_copy",): "not a structured operator",
            ("aten::copy_",): "not a structured operator",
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


def test_exactly_the_structured_and_the_published_operators_can_be_listed(run):
    run("""
        from operator_lists import all_plain_forms, published, structured
        accepted = set(structured() + published())
        assert len(accepted) > 250
        for name in sorted(set(all_plain_forms()) - accepted)[::25]:
            with pytest.raises(RuntimeError, match="not a structured") as refusal:
                register(operator(name, print))
        assert str(refusal.value).partition("one of ")[2].split(", ") == sorted(published())
        register(*[operator(name, print) for name in accepted])
        assert {each.plain or each.out for each in pinion._C.listed_operators()} == accepted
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
