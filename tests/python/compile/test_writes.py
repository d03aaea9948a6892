"""Compiled writes to inputs: what they cost, and those that tracing gets wrong."""

import pytest
import torch
import torch.nn.functional as F

import torch_weft
from support import assert_close, check, moved, weft
from torch_weft import _native

CACHE = (2, 4, 512, 16)


def bytes_written(compiled, *inputs):
    graphs = torch_weft.explain(compiled, *inputs).graphs
    return sum(step.bytes for graph in graphs for step in graph.steps)


def assign(cache, at, new):
    cache[:, :, 3:4] = new


def assign_nested(cache, at, new):
    cache[:1, 1:, 5] = new[:1, 1:, 0].double()
    before = cache[1, :, 7] * 2
    cache[1, :, 7] += new[0, :, 0]
    cache[0].index_copy_(1, at, new[1] * 3)
    return before, cache[:, :, :9].sum(2), cache[1]


def assign_indexed(cache, at, new):
    cache[:, :, at] = new
    cache.index_add_(2, at + 1, new)
    cache.scatter_(2, at.expand_as(new) + 2, new.exp())
    cache.index_fill_(2, at + 3, 7)


def assign_through_views(cache, at, new):
    cache.view(-1, 16).index_copy_(0, at, new[0, 0])
    cache.transpose(1, 2)[:, 9] = new[:, :, 0]
    cache[0, 0].diagonal().zero_()
    return cache[:, :, :10] @ new.mT


def assign_to_parts(cache, at, new):
    keys, values = cache.unbind(0)
    keys.index_copy_(1, at, new[0])
    values[1:, 2] = new[1, 1:, 0]
    cache.split(3, 1)[1][:, :, 8] = 5


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("write", [assign, assign_nested, assign_indexed, assign_through_views, assign_to_parts])
def test_a_partial_write_touches_only_its_part(write, dynamic):
    inputs = torch.randn(CACHE), torch.tensor([3]), torch.randn(2, 4, 1, 16)
    compiled = weft(write, dynamic=dynamic)
    check(write, *inputs, compiled=compiled)
    assert moved("layout_copies", lambda: compiled(*inputs)) == 0
    assert bytes_written(compiled, *inputs) < inputs[0].nbytes / 8


@pytest.mark.parametrize("training", [False, True])
def test_a_loop_that_fills_a_tensor_does_not_copy_it_each_time(training):
    def function(x):
        states = x.new_ones(16, *x.shape)
        for step in range(1, 16):
            states[step, 1:] = states[step - 1, :-1] / 2 + x[1:]
        return states[3:].mT, states.sum(0)

    x, compiled = torch.randn(128, 128, requires_grad=training), weft(function)
    check(function, x, compiled=compiled)
    assert training or bytes_written(compiled, x) < 8 * 16 * x.nbytes


def test_a_filled_tensor_keeps_each_value_that_is_read_later():
    def function(x):
        versions = [x.exp()]
        for row in range(5):
            versions.append(versions[-1].select_scatter(x[row], 0, row))
        return versions[-1] - versions[2]

    check(function, torch.randn(512, 512))


def test_partial_writes_keep_the_old_values_that_are_read():
    def function(cache, w):
        old, shifted = cache.clone(), torch.slice_scatter(cache, cache[:, :, :-1], 2, 1)
        cache.copy_(shifted)
        cache[0] = old[1]
        return (cache * w).sum(), old

    check(function, torch.randn(CACHE), torch.randn(16))
    check(function, torch.randn(CACHE).transpose(0, 2), torch.randn(16, requires_grad=True))


def test_a_scatter_that_is_copied_back_later_is_not_made_early():
    def function(cache, new):
        updated = cache.select_scatter(new, 0, 1)
        total = cache.sum(2)
        cache.copy_(updated)
        return total

    check(function, torch.randn(CACHE), torch.randn(CACHE[1:]))


def test_a_cache_that_the_backward_pass_reads():
    def function(cache, w):
        cache[:, :, 1] = 2
        return (cache * w).sum((0, 1, 2))

    check(function, torch.randn(CACHE), torch.randn(16, requires_grad=True))


def test_check_sees_the_ops_around_a_partial_write():
    inputs = torch.randn(CACHE), torch.tensor([3]), torch.randn(2, 4, 1, 16)
    comparison = torch_weft.check(assign_nested, *inputs)
    assert comparison and not comparison.unchecked


def test_a_write_to_a_view_has_a_gradient_with_dynamic_sizes():
    check(lambda x, w: x[:, 0].add_(w), torch.randn(5, 4, 3), torch.randn(5, 1, requires_grad=True), dynamic=True)


IRREGULAR_WRITES = {
    "masked_fill_": lambda x: x.expand(3, 12).masked_fill_(x > 0, 7),
    "a row of an expansion": lambda x: x.expand(3, 12)[1].mul_(2),
    "windows with gaps": lambda x: x.unfold(0, 2, 5).mul_(3),
    "one of overlapping windows": lambda x: F.relu(x.unfold(0, 4, 2)[1], True),
    "out": lambda x: torch.ones(2, out=x.unfold(0, 2, 5)[0]),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", IRREGULAR_WRITES)
def test_a_write_through_an_irregular_view_is_eagers(allow_fallbacks, name):
    def function(x):
        IRREGULAR_WRITES[name](x)
        return x + 1

    check(function, torch.randn(12))
    assert torch_weft.stats()["fallbacks"] == 1


def test_reading_an_irregular_view_of_a_written_input_is_compiled():
    check(lambda x: x.add_(x.flip(0)).expand(3, 12).float().unfold(1, 2, 5).relu().mul_(2), torch.randn(12))


def add_then_multiply(a, b):
    a.add_(10)
    return a * b


CUTS = {
    "apart": lambda x: (x[:4], x[6:10]),
    "overlapping": lambda x: (x[:4], x[2:6]),
    "overlapping further on": lambda x: (x[5:9], x[4:8]),
    "in two tensors": lambda x: (x[:4], x.flip(0)[2:6]),
}


@pytest.mark.filterwarnings("ignore:Weft cannot run")
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("first", ["apart", "overlapping"])
def test_inputs_may_overlap_otherwise_on_each_call(allow_fallbacks, first, training):
    compiled, x = weft(add_then_multiply), torch.randn(12, requires_grad=training)
    for name in (first, *CUTS):

        def through(route, x, name=name):
            whole = x * 1
            return route(*CUTS[name](whole)), whole

        check(lambda x: through(add_then_multiply, x), x, compiled=lambda x: through(compiled, x))
        assert name != first or moved("fallbacks", lambda: through(compiled, x)) == 0


def test_an_overlap_is_named_where_fallbacks_are_errors():
    compiled, x = weft(add_then_multiply), torch.zeros(12)
    compiled(*CUTS["apart"](x))
    before = x.clone()
    with pytest.raises(NotImplementedError, match="overlap"):
        compiled(*CUTS["overlapping"](x))
    assert_close(x, before)


def test_no_overlap_is_missed_and_columns_are_told_apart():
    def overlap(a, b):
        return bool(_native.overlapping_pairs((a, b), _native.Slots([0, 1]), _native.Slots([0])))

    x = torch.arange(120).view(4, 5, 6)
    views = [x, x[1], x[:, 1], x[:, 2], x[..., 0], x[..., 1:3], x[..., 2::3], x.permute(2, 0, 1)[5], x[1:, :2], x[:0]]
    for a in views:
        for b in views:
            assert overlap(a, b) or not torch.isin(a, b).any()
    assert not overlap(x[:, 1], x[:, 2]) and not overlap(x[..., 1:3], x[..., 0])
