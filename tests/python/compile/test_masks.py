"""Weft's own drawing of PyTorch's masks."""

import random

import pytest
import torch

from torch_weft._compile import masks


def after(draw, seed, skipped, p, blank):
    torch.manual_seed(seed)
    torch.rand(skipped)
    torch.randn(1)  # which keeps a second number for later
    return draw(blank.clone(), p), torch.get_rng_state(), torch.randn(3)


@pytest.mark.parametrize("seed", range(30))
def test_masks_and_the_generator_end_as_in_eager(seed):
    rng = random.Random(seed)
    blank = torch.zeros(rng.randint(3, 9), rng.randint(60, 99), rng.randint(50, 70), dtype=torch.bool)
    case = (
        seed,
        rng.randrange(700),
        rng.choice([0, 1, 0.5, 0.9, rng.random()]),
        blank.permute(rng.sample(range(3), 3)),
    )
    assert all(map(torch.equal, after(masks.bernoulli_, *case), after(torch.Tensor.bernoulli_, *case)))


def test_a_draw_that_its_first_word_does_not_decide():
    torch.manual_seed(0)
    for p in torch.rand(8, dtype=torch.float64).tolist():
        for bound in (p, p + 2**-53):
            drawn = []
            for draw in (masks.bernoulli_, torch.Tensor.bernoulli_):
                torch.manual_seed(0)
                drawn.append(draw(torch.empty(masks.FEWEST_ELEMENTS, dtype=torch.bool), bound))
            assert torch.equal(*drawn)


def test_they_are_drawn_by_weft_wherever_pytorch_takes_a_double_for_each():
    torch.manual_seed(0)
    wanted = torch.rand(masks.FEWEST_ELEMENTS, dtype=torch.float64) < 0.5
    torch.manual_seed(0)
    assert masks.draws_as_pytorch() == torch.empty_like(wanted).bernoulli_(0.5).equal(wanted)


def test_a_bad_probability_raises_as_in_eager():
    with pytest.raises(RuntimeError, match="expects p to be in"):
        masks.bernoulli_(torch.empty(masks.FEWEST_ELEMENTS, dtype=torch.bool), 1.5)
