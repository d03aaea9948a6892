"""The ops that PyTorch's op database does not reach, or whose values it cannot compare."""

import math
import operator

import pytest
import torch

from replay import Comparing, run_node
from support import weft
from torch_weft import _native

aten = torch.ops.aten
DRAWS = 20000


def floats(*sizes):
    return torch.randn(sizes or (3, 5))


def integers():
    return torch.randint(1, 9, (3, 5), dtype=torch.int32)


def batch_norm_operands():
    return floats(4, 3, 5), floats(3), floats(3), floats(3), floats(3).exp()


def scatter_operands():
    return floats(), 1, torch.randint(5, (3, 4))


def index_put_operands():
    return floats(), [None, torch.tensor([4, -1, 0])], floats(3, 3), True


ARGUMENTS = {
    "__lshift__.Scalar __rshift__.Scalar bitwise_left_shift.Tensor_Scalar bitwise_right_shift.Tensor_Scalar "
    "bitwise_and.Scalar bitwise_or.Scalar bitwise_xor.Scalar": lambda: (integers(), 3),
    "__lshift__.Tensor __rshift__.Tensor true_divide.Tensor": lambda: (integers(), integers()),
    "bitwise_and.Scalar_Tensor bitwise_or.Scalar_Tensor bitwise_xor.Scalar_Tensor": lambda: (6, integers()),
    "clamp_max copysign.Scalar floor_divide.Scalar fmod.Scalar xlogy.Scalar_Other norm.Scalar": lambda: (floats(), 0.7),
    "remainder.Scalar_Tensor xlogy.Scalar_Self": lambda: (0.7, floats()),
    "all lift_fresh_copy zero": lambda: (floats(),),
    "copy": lambda: (floats(), integers()[0]),
    "fill.Tensor": lambda: (floats(), torch.tensor(3)),
    "eye": lambda: (4,),
    "_reshape_alias": lambda: (floats(), [5, 3], [3, 1]),
    "unsafe_split_with_sizes": lambda: (floats(), [2, 3], 1),
    "_unsafe_index.Tensor": lambda: index_put_operands()[:2],
    "_unsafe_index_put _index_put_impl": index_put_operands,
    "_native_batch_norm_legit_functional": lambda: (*batch_norm_operands(), True, 0.3, 1e-3),
    "_native_batch_norm_legit_no_training _batch_norm_no_update _batch_norm_with_update_functional": lambda: (
        *batch_norm_operands(),
        0.3,
        1e-3,
    ),
}
CALLS = [
    *((name, draw, {}) for names, draw in ARGUMENTS.items() for name in names.split()),
    ("div.Scalar_mode", lambda: (floats(), 0.3), {"rounding_mode": "floor"}),
    ("norm.ScalarOpt_dim_dtype", lambda: (floats(), 3, [1], True), {"dtype": torch.float64}),
    ("scatter.reduce", lambda: (*scatter_operands(), floats()), {"reduce": "multiply"}),
    ("scatter.value_reduce", lambda: (*scatter_operands(), 2.5), {"reduce": "add"}),
]


def overload(name):
    packet, _, form = name.partition(".")
    return getattr(getattr(aten, packet), form or "default")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "draw", "kwargs"), CALLS, ids=[call[0] for call in CALLS])
def test_overload_agrees_with_pytorch(name, draw, kwargs):
    mode = Comparing()
    mode.__torch_dispatch__(overload(name), (), draw(), kwargs)
    assert mode.compared
    assert not mode.faults


def test_updates_that_dynamo_writes_with_fma():
    def update(x, y, z):
        return x.addcmul_(y, z, value=0.5)

    x, y, z = floats(3, 4, 5)
    torch.testing.assert_close(weft(update)(x.clone(), y, z), update(x, y, z))


def filled(value, dtype=torch.float32):
    return torch.full((DRAWS,), value, dtype=dtype)


RANDOM_CALLS = [
    ("rand", [DRAWS]),
    ("rand_like", filled(0, torch.bfloat16)),
    ("randn", [DRAWS]),
    ("randn_like", filled(0, torch.float64)),
    ("uniform", filled(0), -2, 5),
    ("exponential", filled(0), 3),
    ("normal_functional", filled(0), 1, 3),
    ("normal.Tensor_Tensor", filled(1), filled(3)),
    ("normal.Tensor_float", filled(1), 3),
    ("normal.float_Tensor", 1, filled(3)),
    ("bernoulli", filled(0.2)),
    ("bernoulli.p", filled(0, torch.bool), 0.2),
    ("bernoulli.Tensor", filled(0), filled(0.2)),
    ("native_dropout", filled(2), 0.2, True),
    ("randint", 7, [DRAWS]),
    ("randint.low", -(2**40), 2**41, [DRAWS]),
    ("randint_like", filled(0), 7),
    ("randint_like.low_dtype", filled(0, torch.int8), -3, 4),
]


@pytest.mark.parametrize("call", RANDOM_CALLS, ids=lambda call: call[0])
def test_random_op_has_pytorchs_distribution(call):
    func, args = overload(call[0]), call[1:]
    expected = func(*args)
    got = run_node(func, args, {}, expected)[0]
    want = expected[0] if isinstance(expected, tuple) else expected
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    # Kolmogorov and Smirnov's test. Two samples of one distribution lie this far apart once in 4000 times.
    got, want = got.double().sort().values, want.double().sort().values
    points = torch.cat([got, want])
    gap = torch.searchsorted(got, points, right=True) - torch.searchsorted(want, points, right=True)
    assert gap.abs().max() / DRAWS < 3 / math.sqrt(DRAWS)


def test_randperm_shuffles():
    (got,) = run_node(aten.randperm.default, (DRAWS,), {})
    assert torch.equal(got.sort().values, torch.arange(DRAWS))
    assert torch.corrcoef(torch.stack([got, torch.arange(DRAWS)]).double())[0, 1].abs() < 4 / math.sqrt(DRAWS)


NUMBERS = (-7, -2, 0, 1, 3, 2.5, -0.5)
ON_PAIRS = ("add", "sub", "mul", "floordiv", "mod", "truediv", "pow", "and_", "or_", "eq", "ne", "lt", "le", "gt", "ge")
PYTHON_ARITHMETIC = [
    *((name.rstrip("_"), getattr(operator, name), 2) for name in ON_PAIRS),
    *((function.__name__, function, 2) for function in (max, min)),
    *(
        (f.__name__.rstrip("_"), f, 1)
        for f in (operator.neg, operator.not_, math.sqrt, math.floor, math.ceil, int, float)
    ),
]


@pytest.mark.parametrize(("name", "function", "arity"), PYTHON_ARITHMETIC, ids=[row[0] for row in PYTHON_ARITHMETIC])
def test_arithmetic_on_sizes_is_pythons(name, function, arity):
    def run(numbers):
        graph, slots = _native.Graph(), [None]
        graph.add_output(graph.add_node(f"sym.{name}", list(numbers)))
        _native.Segment(graph, [], [0], torch.empty).run(slots, _native.Slots([]), 0, None)
        return slots[0]

    for numbers in {(a, b)[:arity] for a in NUMBERS for b in NUMBERS}:
        try:
            want = function(*numbers)
        except (ZeroDivisionError, ValueError, TypeError):
            with pytest.raises(RuntimeError, match=f"sym.{name}"):
                run(numbers)
        else:
            if not isinstance(want, complex):
                assert run(numbers) == pytest.approx(want), numbers
