"""Wrong kernels for the scripted driver. A fault is kernel(name, call), as on_cpu() is."""

import collections
import ctypes
import re
import warnings

import torch
import torch_pinion as pinion
from operator_lists import published
from scripted_driver import ERROR, STRIDED, UNSUPPORTED, driver_with, on_cpu, operator
from torch_pinion._check import calls, compare, finder, randomness
from torch_pinion._compat import op_db

ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
# One or two of each kind, and the layers.
OPERATORS = [
    *(
        "add.Tensor",
        "neg",
        "gelu",
        "gelu_backward",
        "lt.Tensor",
        "clamp",
        "sum.dim_IntList",
        "amax",
    ),
    *("_softmax", "_log_softmax", "_softmax_backward_data", "mm", "addmm", "cumsum", "cat"),
    *("nll_loss_forward", "nll_loss_backward", "embedding_dense_backward", "gather", "index_add"),
    *("max_pool2d_with_indices", "avg_pool2d_backward", "_index_put_impl_", "var_mean.correction"),
    *(name[6:] for name in published() if "norm" in name and "normal" not in name),
    *(
        "convolution",
        "convolution_backward",
        "im2col",
        "col2im",
        ATTENTION,
        f"{ATTENTION}_backward",
    ),
    *("_fused_adam_", "_fused_adamw_.tensor_lr", "_amp_foreach_non_finite_check_and_unscale_"),
]
RANDOM = [name[6:] for name in published() if calls.base_name(name) in randomness.PARAMETERS]
WITH_RESULTS = OPERATORS[:-3]


def right(name, call, change=None):
    if name == "aten::native_dropout":
        torch.default_generator.manual_seed(hash((call.seed, call.offset)))
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return on_cpu(name, STRIDED, change)(call)


def written(call):
    """The first tensor that the kernel writes."""
    results = [each for each in call.results if each is not None]
    return results[0] if results else call.arguments[0][0]


def after(spoil):
    def fault(name, call):
        before = written(call).clone()
        return right(name, call) or spoil(call, before)

    return fault


def beyond(direction):
    def spoil(call, _):
        tensor = written(call)
        address = tensor.data_ptr() + (tensor.nbytes if direction > 0 else -1)
        if tensor.is_contiguous():
            ctypes.memset(address, 0, 1)

    return after(spoil)


def unwritten_from(start):
    def spoil(call, before):
        tensor = written(call)
        if tensor.is_contiguous():
            tensor.view(-1)[start:] = before.reshape(-1)[start:]

    return after(spoil)


def reads_its_result(call, before):
    written(call).add_((before * 0).to(before.dtype))


def writes_its_input(call, _):
    first = call.arguments[0]
    first = first[0] if isinstance(first, list) else first
    if first.is_contiguous():
        first.add_(1)


def rounds_to_half(call, _):
    if written(call).is_floating_point():
        written(call).copy_(written(call).bfloat16())


def loses_nan(call, _):
    if written(call).is_floating_point():
        written(call).nan_to_num_(0, torch.inf, -torch.inf)


def with_inputs(change):
    return lambda name, call: right(name, call, change)


def each_tensor(change):
    def replace(inputs):
        for key, value in inputs.items():
            if torch.is_tensor(value) and key not in ("index", "indices", "target"):
                inputs[key] = change(value)

    return with_inputs(replace)


def as_if_contiguous(x):
    return x.as_strided(x.shape, [min(1, step) for step in x.stride()]) if x.dim() == 1 else x


def one_work_group(x):
    for dim, size in enumerate(x.shape):
        x = x.index_fill(dim, torch.arange(min(size, 1024), size), 0)
    return x


def overflows(name, call):
    x, dim, _ = call.arguments
    shares = x.exp() / x.exp().sum(dim, keepdim=True)
    call.results[0].copy_(shares.log() if "log" in name else shares)


def cancels(name, call):
    x = call.arguments[0]
    if not (status := right(name, call)):
        dims = [dim for dim, size in enumerate(call.results[0].shape) if size != x.size(dim)]
        if dims:
            exact, mean = x.var(dims, correction=0, keepdim=True), x.mean(dims, keepdim=True)
            call.results[0].add_((x * x).mean(dims, keepdim=True) - mean * mean - exact)
    return status


def reads_self_at_beta_zero(name, call):
    unread = call.arguments[0] * 0
    if not (status := right(name, call)):
        call.results[0].add_(unread)
    return status


def wraps_indices(inputs):
    key = "target" if "target" in inputs else "index"
    size = inputs["self"].shape[inputs.get("dim", -1)] if inputs["self"].dim() else 1
    inputs[key] = inputs[key].where(inputs[key] != -1, size - 1)


def drawn(stream):
    """`stream(seed, offset)` stands for the two."""

    def fault(name, call):
        call.seed, call.offset = stream(call.seed, call.offset)
        return right(name, call)

    return fault


def repeats_each_work_group(call, _):
    for result in call.results:
        result.copy_(result[torch.arange(len(result)) % 256])


def is_biased(call, _):
    for result in call.results:
        result[::20] = result.max()


FAULTS = {
    "writes past the end": (beyond(1), OPERATORS + RANDOM),
    "writes before the start": (beyond(-1), OPERATORS),
    "leaves the last element": (unwritten_from(-1), OPERATORS),
    "writes one work-group": (unwritten_from(1024), OPERATORS),
    "reads one work-group": (each_tensor(one_work_group), ["sum.dim_IntList", "mm", "_softmax"]),
    "reads its result": (
        after(reads_its_result),
        set(WITH_RESULTS) - {"lt.Tensor", "_index_put_impl_"},
    ),
    "writes its input": (after(writes_its_input), OPERATORS),
    "writes, then declines": (after(lambda *_: UNSUPPORTED), OPERATORS),
    "rounds too much": (after(rounds_to_half), set(OPERATORS) - {"lt.Tensor"}),
    "loses NaN": (after(loses_nan), ["neg", "clamp", "amax", "mm", "max_pool2d_with_indices"]),
    "ignores strides": (each_tensor(as_if_contiguous), ["neg", "sum.dim_IntList", "convolution"]),
    "keeps 32 bits": (
        each_tensor(lambda x: x.int().long() if x.dtype == torch.int64 else x),
        ["add.Tensor", "sum.dim_IntList", "gather", "mm"],
    ),
    "overflows": (overflows, ["_softmax", "_log_softmax"]),
    "cancels": (cancels, ["var_mean.correction"]),
    "reads self at beta=0": (reads_self_at_beta_zero, ["addmm"]),
    "wraps an index": (with_inputs(wraps_indices), ["gather", "index_add", "nll_loss_forward"]),
    **{
        f"writes gradient {place}, which is not asked for": (
            after(lambda call, _, place=place: ERROR if call.results[place] is None else None),
            [name for name in OPERATORS if re.search("(norm|convolution)_backward", name)],
        )
        for place in range(2)
    },
    "keeps the statistics": (each_tensor(torch.clone), ["native_batch_norm"]),
    "ignores the offset": (drawn(lambda seed, offset: (seed, 0)), RANDOM),
    "ignores half the seed": (drawn(lambda seed, offset: (seed % 2**32, offset)), RANDOM),
    "has a state": (drawn(lambda *_: (torch.seed(), 0)), RANDOM),
    "repeats numbers": (after(repeats_each_work_group), RANDOM),
    "is biased": (after(is_biased), RANDOM),
}
# A kernel that ignores an option acts as if it had this value, unless its schema has a default.
USUAL = {"padding_idx": -1, "ignore_index": -100, "eps": 1e-5, "momentum": 0.1, "reduction": 1}
USUAL |= {"scale_grad_by_freq": False, "maximize": False, "weight_decay": 0.0, "is_causal": False}
USUAL |= {"count_include_pad": True, "divisor_override": None, "bias": None}
# These only shape the results, or are the same in every call that reaches a kernel.
NOT_OPTIONS = (
    "dim",
    "keepdim",
    "dtype",
    "dropout_p",
    "unsafe",
    "ceil_mode",
    "stride",
    "sparse_grad",
)


def ignored_options():
    for name in OPERATORS:
        op = op_db.operator(name)
        names = op_db.argument_names(op)
        usual = {key: USUAL[key] for key in USUAL if key in names} | op_db.defaults(op)
        for key, value in usual.items():
            is_unused = name.endswith("_backward") and key in ("bias", "eps")
            if key not in NOT_OPTIONS and not is_unused:
                change = lambda inputs, given={key: value}: inputs.update(given)  # noqa: E731
                yield f"ignores {key}", with_inputs(change), name


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    planted = [right]

    def listed(name):
        def kernel(call):
            try:
                return planted[0](f"aten::{name}", call)
            except AssertionError:  # the fault has changed a result's shape
                return None if planted[0] is not right else right(f"aten::{name}", call)

        dtypes = [torch.int64] if name == "random_.from" else [torch.float32]
        dtypes += [torch.int64] * (name in FAULTS["keeps 32 bits"][1])
        dtypes += [torch.bfloat16] * (name.endswith("batch_norm") or name == ATTENTION)
        return operator(
            f"aten::{name}", kernel, STRIDED * (name in FAULTS["ignores strides"][1]), dtypes
        )

    pinion.register(driver_with(*map(listed, OPERATORS + RANDOM)))
    pinion._C.guard_kernels()
    device = torch.device("pinion")
    operators = {each.name[6:]: each for each in calls.calls_run(pinion._C.listed_operators())}
    cases = collections.defaultdict(list)
    torch.manual_seed(0)
    for each, call in finder.Finder(operators[name] for name in OPERATORS).calls():
        cases[each.name[6:]] += compare.cases_of(each, call)

    def first_difference(name, fault):
        planted[0] = fault
        if name in RANDOM:
            found = randomness.differences(operators[name], device)
        else:
            found = ((case, compare.difference(case, device)) for case in reversed(cases[name]))
        return next((f"{case}: {why}" for case, why in found if why), None)

    wrong = {name: why for name in operators if (why := first_difference(name, right))}
    assert not wrong, wrong
    trials = [(kind, fault, name) for kind, (fault, names) in FAULTS.items() for name in names]
    missed = [
        f"{name} {kind}"
        for kind, fault, name in [*trials, *ignored_options()]
        if not first_difference(name, fault)
    ]
    assert not missed, missed
    print(len(trials), "faults")
