"""Tensor subclasses, nested, with inner tensors in different layouts."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from support import TANGENTS, assert_close, channels_last, copies_made, weft

SHAPE = (2, 3, 4, 5)


class Bundle(torch.Tensor):
    """Applies each op to all its parts. PyTorch's own TwoTensor insists that they have the same strides."""

    def __new__(cls, *parts):
        first = parts[0]
        bundle = cls._make_wrapper_subclass(cls, first.shape, first.stride(), first.storage_offset(), dtype=first.dtype)
        bundle.part_names = [f"part{index}" for index in range(len(parts))]
        vars(bundle).update(zip(bundle.part_names, parts, strict=True))
        return bundle

    def __repr__(self):
        return f"Bundle({leaves(self)})"

    def __tensor_flatten__(self):
        return self.part_names, None

    @staticmethod
    def __tensor_unflatten__(parts, context, sizes, strides):
        return Bundle(*parts.values())

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        def apply(name):
            plain_args, plain_kwargs = tree_map_only(Bundle, lambda bundle: getattr(bundle, name), (args, kwargs or {}))
            return op(*plain_args, **plain_kwargs)

        names = next(argument.part_names for argument in args if isinstance(argument, Bundle))
        return return_and_correct_aliasing(op, args, kwargs or {}, Bundle(*map(apply, names)))


def leaves(tensor):
    if not isinstance(tensor, Bundle):
        return [tensor]
    return [leaf for name in tensor.part_names for leaf in leaves(getattr(tensor, name))]


def nest(a, b, c, d):
    return Bundle(Bundle(a, b), Bundle(c, d))


def mixed_input():
    return nest(*(TANGENTS[layout](SHAPE) for layout in ("contiguous", "channels_last", "channels_last", "contiguous")))


@pytest.mark.parametrize("dynamic", [False, True])
def test_nested_subclasses_take_tangents_in_any_layout(dynamic):
    x, plain = mixed_input().requires_grad_(), torch.randn(SHAPE, requires_grad=True)
    outputs = weft(lambda x, plain: (x.sin(), plain.sin()), dynamic=dynamic)(x, plain)
    assert [leaf.stride() for leaf in leaves(outputs[0])] == [leaf.stride() for leaf in leaves(x)]

    tangents = nest(*(make(SHAPE) for make in reversed(TANGENTS.values()))), channels_last(torch.randn(SHAPE))
    got = []
    assert copies_made(lambda: got.extend(torch.autograd.grad(outputs, (x, plain), tangents))) == 0
    for gradient, primal, tangent in zip(got, (x, plain), tangents, strict=True):
        assert_close(leaves(gradient), [a.cos() * b for a, b in zip(leaves(primal), leaves(tangent), strict=True)])


def test_a_subclass_is_written():
    x = mixed_input()
    want = [leaf * 2 for leaf in leaves(x)]
    weft(lambda x: x.mul_(2))(x)
    assert_close(leaves(x), want)


def test_a_subclass_weight_is_frozen():
    x, weight = torch.randn(2, 3, 6, 6), torch.nn.Parameter(mixed_input())
    run = weft(lambda x, weight: F.conv2d(x, weight), options={"freeze": True})
    with torch.no_grad():
        for is_changed, packs in ((False, True), (False, False), (True, True)):
            if is_changed:
                leaves(weight)[1].data.zero_()
            with torch.profiler.profile() as profile:
                assert_close(leaves(run(x, weight)), [F.conv2d(x, leaf) for leaf in leaves(weight)])
            assert any(event.name.startswith("weft::") and "pack" in event.name for event in profile.events()) == packs


def test_a_jagged_tensor():
    rows = torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)], layout=torch.jagged)
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.ReLU())
    got, want = weft(model)(rows).values(), model(rows).values()
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(y.square().sum(), model[0].weight) for y in (got, want)))
