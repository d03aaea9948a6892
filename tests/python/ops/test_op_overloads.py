"""The ops that PyTorch's op database does not reach, or whose values it cannot compare."""

import math
import operator

import pytest
import torch

from support import weft
from support.replay import Comparing, run_node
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


def attention_weights():
    return 8, 2, floats(24, 8) / 3, floats(24), floats(8, 8) / 3, floats(8)


def hidden(*sizes):
    """A mask that leaves each query its first key."""
    return (torch.rand(sizes) < 0.4) & (torch.arange(sizes[-1]) > 0)


def encoder_operands(use_gelu, norm_first, *mask):
    feed_forward = floats(6, 8), floats(6), floats(8, 6), floats(8)
    return floats(3, 5, 8), *attention_weights(), use_gelu, norm_first, 1e-3, *floats(4, 8), *feed_forward, *mask


def optimizer_operands(lists, counts_steps=True):
    steps = [[torch.tensor(3.0), torch.tensor(1.0)]] if counts_steps else []
    return *([floats().exp(), floats(40).exp()] for _ in range(lists)), *steps


def weight_norm_operands():
    direction, lengths = floats(3, 4, 5), floats(1, 1, 5)
    return floats(3, 4, 5), direction, lengths, aten._weight_norm_interface(direction, lengths, 2)[1], 2


def shrinking(name):
    return [
        (name, lambda: (floats(2, 3, 41, 9), [5, 20], False), {}),
        (name, lambda: (floats(2, 3, 41, 9), [1, 4], True), {}),
        (f"{name}_backward", lambda: (floats(2, 3, 5, 20), [5, 20], [2, 3, 41, 9], False), {}),
    ]


ARGUMENTS = {
    "special_xlog1py.other_scalar special_zeta.other_scalar": lambda: (floats().exp() + 1, 0.7),
    "special_xlog1py.self_scalar special_zeta.self_scalar": lambda: (2.5, floats().exp()),
    "isin.Tensor_Scalar": lambda: (integers(), 3),
    "isin.Scalar_Tensor": lambda: (3, integers()),
    "bucketize.Scalar": lambda: (0.2, floats(9).sort().values),
    "searchsorted.Scalar": lambda: (floats(9).sort().values, 0.2),
    "_logcumsumexp": lambda: (floats(3, 37), 1),
    "_addmm_activation": lambda: (floats(4), floats(3, 5), floats(5, 4)),
    "_weight_norm_interface": lambda: (floats(3, 4, 5), floats(3, 1, 1)),
    "_weight_norm_interface_backward": weight_norm_operands,
    "embedding_renorm": lambda: (floats(), torch.tensor([[2, -1], [0, 2]]), 1.5, 2.0),
    "affine_grid_generator": lambda: (floats(2, 3, 4), [2, 1, 3, 1, 5], False),
    "_embedding_bag_forward_only": lambda: (floats(), torch.tensor([2, 0, 0, 1]), torch.tensor([0, 3, 3]), False, 1),
    "_amp_foreach_non_finite_check_and_unscale": lambda: ([floats(), floats(9)], torch.zeros(1), torch.tensor(0.25)),
    "__lshift__.Scalar __rshift__.Scalar bitwise_left_shift.Tensor_Scalar bitwise_right_shift.Tensor_Scalar "
    "bitwise_and.Scalar bitwise_or.Scalar bitwise_xor.Scalar": lambda: (integers(), 3),
    "__lshift__.Tensor __rshift__.Tensor true_divide.Tensor": lambda: (integers(), integers()),
    "bitwise_and.Scalar_Tensor bitwise_or.Scalar_Tensor bitwise_xor.Scalar_Tensor": lambda: (6, integers()),
    "clamp_max copysign.Scalar floor_divide.Scalar fmod.Scalar xlogy.Scalar_Other norm.Scalar": lambda: (floats(), 0.7),
    "remainder.Scalar_Tensor xlogy.Scalar_Self": lambda: (0.7, floats()),
    "all lift_fresh_copy zero": lambda: (floats(),),
    "copy": lambda: (floats(), integers()[0]),
    "fill.Tensor": lambda: (floats(), torch.tensor(3)),
    "narrow": lambda: (floats(), 1, -4, 3),
    "_is_any_true _is_all_true": lambda: (floats() > 0,),
    "_int_mm": lambda: (integers().to(torch.int8) * 15, integers().to(torch.int8).t() * -15),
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
ADAM = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-3}
SGD = {"momentum": 0.9, "dampening": 0.2}
CALLS = [
    *((name, draw, {}) for names, draw in ARGUMENTS.items() for name in names.split()),
    *(call for kind in ("bilinear", "bicubic", "lanczos") for call in shrinking(f"_upsample_{kind}2d_aa")),
    *(
        ("_native_multi_head_attention", lambda rest=rest: (*floats(3, 3, 5, 8), *attention_weights(), *rest), {})
        for rest in [(None, False), (hidden(3, 5), True, True, 1), (hidden(5, 5), True, False, 0)]
    ),
    ("_transformer_encoder_layer_fwd", lambda: encoder_operands(False, False), {}),
    ("_transformer_encoder_layer_fwd", lambda: encoder_operands(True, True, hidden(3, 2, 5, 5), 2), {}),
    *(
        ("_amp_update_scale", lambda n=n, found=found: (floats(1), torch.tensor([n]).int(), found, 2.0, 0.5, 3), {})
        for n, found in [(0, torch.zeros(1)), (2, torch.zeros(1)), (2, torch.ones(1))]
    ),
    *(
        (name + form, draw, {**settings, **rate, "weight_decay": 0.1, **scaling})
        for form, rate in [
            ("", {"lr": 0.1, "maximize": False}),
            (".tensor_lr", {"lr": torch.tensor(0.1), "maximize": True}),
        ]
        for scaling in [{}, *({"grad_scale": torch.tensor(4.0), "found_inf": torch.tensor(n)} for n in (0.0, 1.0))]
        for name, draw, settings in [
            (
                "_fused_adam",
                lambda: (*optimizer_operands(4, False), [], *optimizer_operands(0)),
                {**ADAM, "amsgrad": False},
            ),
            ("_fused_adamw", lambda: optimizer_operands(5), {**ADAM, "amsgrad": True}),
            ("_fused_adagrad", lambda: optimizer_operands(3), {"lr_decay": 0.1, "eps": 1e-3}),
            ("_fused_sgd", lambda: optimizer_operands(3, False), {**SGD, "nesterov": True, "is_first_step": False}),
        ]
    ),
    ("div.Scalar_mode", lambda: (floats(), 0.3), {"rounding_mode": "floor"}),
    ("norm.ScalarOpt_dim_dtype", lambda: (floats(), 3, [1], True), {"dtype": torch.float64}),
    ("scatter.reduce", lambda: (*scatter_operands(), floats()), {"reduce": "multiply"}),
    ("scatter.value_reduce", lambda: (*scatter_operands(), 2.5), {"reduce": "add"}),
]


def overload(name):
    packet, _, form = name.partition(".")
    if not hasattr(aten, packet):
        pytest.skip("this version of PyTorch lacks it")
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


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW, torch.optim.RMSprop])
def test_compiled_foreach_step_is_native(optimizer):
    def trained(wrap):
        torch.manual_seed(0)
        weights = [floats().requires_grad_(), floats(7).requires_grad_()]
        steps = optimizer(weights, lr=0.1, weight_decay=0.1, foreach=True)

        def step():
            torch.nn.utils.clip_grad_norm_(weights, 0.5, foreach=True)
            steps.step()

        step = wrap(step)
        for _ in range(2):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            step()
        return weights

    torch.testing.assert_close(trained(torch.compile(backend="weft")), trained(lambda step: step))


def test_compiled_copies_of_views_are_native_and_fresh():
    def copies(x):
        return torch.view_copy(x, [-1]), torch.t_copy(x), torch.diag(x), *torch.split_copy(x, 2)

    x = floats()
    got, want = weft(copies)(x), copies(x)
    x.zero_()
    torch.testing.assert_close(got, want)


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
    ("normal.float_float", 1, 3, [DRAWS]),
    ("cauchy", filled(0), 1, 3),
    ("log_normal", filled(0), 1, 0.5),
    ("geometric", filled(0, torch.int32), 0.2),
    *(("poisson", filled(rate)) for rate in (0, 0.3, 9.9, 10, 1e4)),
    *(("binomial", filled(n), filled(p)) for n, p in [(0, 0.5), (7, 1), (19, 0.5), (21, 0.5), (90, 0.95), (1e5, 0.8)]),
    *(("_standard_gamma", filled(shape)) for shape in (0.1, 1, 30)),
    ("rrelu_with_noise_functional", filled(-2), filled(0), 0.1, 0.4, True),
    *(("multinomial", torch.tensor([0, 1, 5, 0, 2.0]).repeat(DRAWS, 1), 1, again) for again in (False, True)),
    *(("random", filled(0, dtype)) for dtype in (torch.bool, torch.int8, torch.int64, torch.float16, torch.float32)),
    ("random.to", filled(0), 7),
    ("random.from", filled(0, torch.int16), -5, None),
    ("random.from", filled(0, torch.int64), -(2**63), None),
    ("randint.low", -(2**55), 2**56 + 12345, [DRAWS]),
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
    got, want = got.double().flatten().sort().values, want.double().flatten().sort().values
    points = torch.cat([got, want])
    gap = torch.searchsorted(got, points, right=True) - torch.searchsorted(want, points, right=True)
    assert gap.abs().max() / DRAWS < 3 / math.sqrt(DRAWS)


def test_multinomial_without_replacement_draws_each_category_once():
    weights = torch.tensor([1, 0, 3, 6.0]).repeat(DRAWS, 1)
    (got,) = run_node(aten.multinomial.default, (weights, 3), {})
    assert (got.sort().values == torch.tensor([0, 2, 3])).all()
    assert (got[:, :2] == torch.tensor([3, 2])).all(1).float().mean() == pytest.approx(0.6 * 0.75, abs=0.015)


def test_dirichlet_has_its_means():
    concentration = torch.tensor([0.5, 1.5, 8])
    (got,) = run_node(aten._sample_dirichlet.default, (concentration.repeat(DRAWS, 1),), {})
    torch.testing.assert_close(got.sum(1), torch.ones(DRAWS))
    torch.testing.assert_close(got.mean(0), concentration / 10, rtol=0, atol=0.004)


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
