import copy

import pytest
import torch
from support import assert_same, run_python
from torch.nn import functional


def draw():
    noise = torch.randn(20, device="pinion")
    return functional.dropout(noise) + torch.randperm(20, device="pinion")


def test_seeding_repeats_the_numbers():
    first, second = draw(), draw()
    torch.manual_seed(0)
    assert_same(draw(), first)
    assert not first.equal(second)
    assert torch.pinion.initial_seed() == 0


def test_a_device_leaves_other_generators_alone():
    states = torch.get_rng_state(), torch.pinion.get_rng_state(1)
    draw()
    assert_same((torch.get_rng_state(), torch.pinion.get_rng_state(1)), states)


def test_a_saved_state_resumes():
    draw()
    state = torch.pinion.get_rng_state()
    expected = draw()
    torch.pinion.set_rng_state(state)
    assert_same(draw(), expected)


def test_a_generator_of_ones_own_is_independent_and_can_be_copied():
    generator = torch.Generator("pinion").manual_seed(5)
    copied = copy.deepcopy(generator)
    first = torch.rand(5, device="pinion", generator=generator)
    draw()
    assert_same(torch.rand(5, device="pinion", generator=copied), first)


def test_a_cpu_generator_is_refused():
    with pytest.raises(RuntimeError, match="expected a generator of pinion"):
        torch.rand(2, device="pinion", generator=torch.Generator())


@pytest.mark.setups("host")
def test_a_seed_set_before_registration_counts():
    run_python("torch.manual_seed(77); pinion.register(); assert torch.pinion.initial_seed() == 77")
