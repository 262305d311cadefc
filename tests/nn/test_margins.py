import math

import pytest
import torch

from commlayer import nn
from commlayer.nn.margins import closed_form
from tests.support import reference

MARGINS = [nn.CosFace(), nn.ArcFace(), nn.ArcFace(straight_through=True), nn.CombinedMargin(64, 1.2, 0.2, 0.1)]
MARGINS += [nn.CombinedMargin(64, 1, 0.5, 0.1, straight_through=True)]


def value_and_slope(function, cosines):
    cosines = cosines.clone().requires_grad_()
    value = function(cosines)
    return value.detach(), torch.autograd.grad(value.sum(), cosines)[0]


@pytest.mark.parametrize("margin", MARGINS, ids=repr)
def test_value_and_derivative_follow_the_formula(margin):
    cosines = torch.linspace(-0.999, 0.999, 101, dtype=torch.float64)
    expected = value_and_slope(lambda c: reference.with_margin(c, margin), cosines)
    torch.testing.assert_close(value_and_slope(margin, cosines), expected, rtol=0, atol=1e-10)
    value, slope = closed_form(margin, cosines)
    torch.testing.assert_close((value, torch.ones_like(value) * slope), expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize("margin", MARGINS, ids=repr)
def test_the_poles_are_finite(margin):
    value, slope = value_and_slope(margin, poles := torch.tensor([-1.0000001, -1, 1, 1.0000001]))
    assert torch.cat([value, slope]).isfinite().all()
    torch.testing.assert_close(torch.ones(4) * closed_form(margin, poles)[1], slope)


def test_a_subclass_with_a_formula_of_its_own_and_a_tensor_field_go_through_autograd():
    class Doubled(nn.ArcFace):
        def __call__(self, cosine):
            return 2 * super().__call__(cosine)

    for margin in (Doubled(), nn.CosFace(margin=torch.tensor(0.3, requires_grad=True)), nn.AdaFace()):
        assert closed_form(margin, torch.zeros(1)) is None


def test_arcface_by_hand():
    cosines = torch.tensor([1.0, 0.0, -1.0], dtype=torch.float64)
    assert nn.ArcFace()(cosines).tolist() == pytest.approx([math.cos(0.5), -math.sin(0.5), -1 - 0.5 * math.sin(0.5)])
    value, slope = value_and_slope(nn.ArcFace(straight_through=True), cosines)
    assert (value[2].item(), slope.tolist()) == (pytest.approx(-math.cos(0.5)), [1, 1, 1])


def test_arguments_that_make_no_sense_are_named():
    with pytest.raises(ValueError, match="radians"):
        nn.ArcFace(margin=28.6)
    with pytest.raises(ValueError, match="scale"):
        nn.CosFace(scale=0)
