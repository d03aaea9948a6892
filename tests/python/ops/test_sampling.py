"""Ops that read images at points: grid_sample, and torchvision's for detection."""

import pytest
import torch
import torch.nn.functional as F
from torchvision import ops

from support import channels_last, check_both_routes, sliced

pytestmark = pytest.mark.usefixtures("device")
layouts = pytest.mark.parametrize("layout", [torch.clone, channels_last, sliced])


@layouts
@pytest.mark.parametrize("channels", [1, 3, 21])
@pytest.mark.parametrize(("mode", "padding"), [("bilinear", "zeros"), ("bicubic", "reflection"), ("nearest", "border")])
def test_grid_sample(layout, channels, mode, padding):
    x, grid = layout(torch.randn(2, channels, 13, 17)), torch.randn(2, 11, 15, 2)
    check_both_routes(
        lambda x, grid: F.grid_sample(x, grid, mode, padding, False), x.requires_grad_(), grid.requires_grad_()
    )


def test_grid_sample_of_a_volume():
    x, grid = torch.randn(2, 2, 5, 6, 7, requires_grad=True), torch.randn(2, 4, 5, 6, 3, requires_grad=True)
    check_both_routes(lambda x, grid: F.grid_sample(x, grid, align_corners=True), x, grid)


def boxes(count):
    corners = torch.rand(count, 2) * 30 - 3
    return torch.cat([corners, corners + torch.rand(count, 2) * 20], 1)


@pytest.mark.parametrize("count", [0, 1, 20, 300])
def test_nms(count):
    check_both_routes(lambda boxes, scores: ops.nms(boxes, scores, 0.3), boxes(count), torch.rand(count))


@layouts
@pytest.mark.parametrize(("ratio", "aligned"), [(2, False), (-1, True)])
def test_roi_align(layout, ratio, aligned):
    x, regions = layout(torch.randn(2, 19, 14, 16)), torch.cat([torch.randint(2, (9, 1)), boxes(9)], 1)
    check_both_routes(
        lambda x, regions: ops.roi_align(x, regions, (3, 4), 0.5, ratio, aligned), x.requires_grad_(), regions
    )


@layouts
def test_deform_conv2d(layout):
    def convolve(x, offsets, weight, bias, mask):
        return ops.deform_conv2d(x, offsets, weight, bias, (2, 1), (1, 0), (1, 2), mask)

    sizes = (2, 8, 9, 10), (2, 24, 5, 8), (6, 4, 3, 2), (6,), (2, 12, 5, 8)
    tensors = [layout(torch.randn(each)) if len(each) == 4 else torch.randn(each) for each in sizes]
    check_both_routes(convolve, *(x.requires_grad_() for x in tensors))
