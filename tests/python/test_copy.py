import random

import pytest
import torch
from support import assert_same

DIRECTIONS = [
    ("cpu", "pinion"),
    ("pinned", "pinion"),
    ("pinion", "cpu"),
    ("pinion", "pinned"),
    ("pinion", "pinion"),
    ("pinion:0", "pinion:1"),
]
DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int16,
    torch.int64,
    torch.uint64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.complex64,
]


def place(tensor, where):
    return tensor.pin_memory() if where == "pinned" else tensor.to(where, copy=True)


def random_layout(rng, shape, dtype):
    """A buffer, and a function that views it in `shape` with random order, gaps and offset."""
    strides, span = [0] * len(shape), 1
    for dim in rng.sample(range(len(shape)), len(shape)):
        strides[dim] = span * rng.choice([1, 1, 1, 2])
        span = strides[dim] * max(shape[dim], 1)
    offset = rng.choice([0, 3])
    buffer = torch.randint(0, 100, (span + offset + 2,)).to(dtype)
    return buffer, lambda tensor: tensor.as_strided(shape, strides, offset)


@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
def test_random_copies_change_the_same_bytes_as_on_the_cpu(source, target, non_blocking):
    rng = random.Random(0)
    for _ in range(300):
        shape = [rng.choice([0, 1, 2, 3, 3, 5, 5]) for _ in range(rng.randrange(4))]
        broadcast = [rng.choice([1, n]) for n in shape[1:]] if rng.random() < 0.2 else shape
        dtype = rng.choice(DTYPES)
        read, view_read = random_layout(rng, broadcast, dtype)
        written, view_written = random_layout(rng, shape, rng.choice([dtype, rng.choice(DTYPES)]))

        actual = place(written, target)
        view_written(actual).copy_(view_read(place(read, source)), non_blocking=non_blocking)
        torch.pinion.synchronize()
        view_written(written).copy_(view_read(read))
        assert actual.tolist() == written.tolist()


@pytest.mark.parametrize(("source", "target"), DIRECTIONS)
@pytest.mark.parametrize("flip", [torch.conj, torch._neg_view])
def test_lazy_conjugates_and_negations_are_honoured(source, target, flip):
    x = torch.randn(5, dtype=torch.complex64)
    out = place(torch.zeros_like(x), target)
    assert_same(out.copy_(flip(place(x, source))), flip(x))
    flip(out).copy_(place(x, source))
    assert_same(out, flip(x))
    flip(out).copy_(flip(place(x, source)))
    assert_same(out, x)


def test_overlap_is_reported_as_on_the_cpu():
    for view in (lambda x: x, lambda x: x[:1].expand(3), lambda x: x[::2]):
        x = torch.ones(6)
        expected = torch._debug_has_internal_overlap(view(x))
        assert torch._debug_has_internal_overlap(view(x.to("pinion"))) == expected


@pytest.mark.parametrize("source", ["cpu", "pinned", "pinion"])
def test_a_copy_into_overlapping_memory_is_refused(source):
    target = torch.zeros(1, device="pinion")
    with pytest.raises(RuntimeError, match="more than one element of the written-to tensor"):
        target.expand(3).copy_(place(torch.ones(3), source), non_blocking=True)
    assert target.item() == 0


def test_a_copy_between_partly_overlapping_views_is_refused():
    x = torch.arange(4.0, device="pinion")
    for target, source in ((x[1:], x[:-1]), (x[1:].view(torch.int32), x[:-1])):
        with pytest.raises(RuntimeError, match="refer to a single memory location"):
            target.copy_(source)
    assert x.copy_(x[:]).tolist() == [0, 1, 2, 3]


def test_shapes_that_do_not_broadcast_are_refused():
    with pytest.raises(RuntimeError, match="must match"):
        torch.zeros(3, device="pinion").copy_(torch.ones(2))


def test_a_non_blocking_copy_has_read_pageable_memory_when_it_returns(keep_busy):
    source = torch.ones(100)
    keep_busy()
    copy = source.to("pinion", non_blocking=True)
    source.zero_()
    assert copy.sum().item() == 100


def test_a_non_blocking_download_arrives_in_pinned_memory():
    copy = torch.arange(5, device="pinion").to("cpu", non_blocking=True)
    torch.pinion.synchronize()
    assert copy.is_pinned()
    assert copy.tolist() == [0, 1, 2, 3, 4]
