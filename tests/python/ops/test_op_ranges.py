"""Ops over more of their range than PyTorch's samples reach, and ops that have no CPU kernel to be compared with."""

import math

import pytest
import torch
import torch.nn.functional as F

from support.replay import disagreement, run_node

aten = torch.ops.aten


def run(func, *args, results=None):
    return run_node(func, args, {}, results and [True] * results)


def agrees(func, *args, **kwargs):
    assert disagreement(func, args, kwargs, func(*args, **kwargs)) is None


def magnitudes(lowest, highest):
    return torch.logspace(lowest, highest, 1001, dtype=torch.float64)


def both_signs(x):
    return torch.cat([-x, x])


SPECIAL = {
    "digamma": torch.cat([magnitudes(-30, 0), magnitudes(0.3, 30)]),
    "erfinv": both_signs(torch.cat([magnitudes(-30, -0.1), 1 - magnitudes(-7, -0.1)])),
    "special_ndtri": torch.cat([magnitudes(-37, -0.4), 1 - magnitudes(-7, -0.4)]),
    "special_erfcx": torch.cat([-magnitudes(-5, 0.9), magnitudes(-5, 30)]),
    "special_log_ndtr": torch.cat([-magnitudes(-5, 15), magnitudes(-5, 0.5)]),
    "special_i0e": both_signs(magnitudes(-20, 20)),
    "special_i1e": both_signs(magnitudes(-20, 20)),
    "i0": both_signs(magnitudes(-5, 1.9)),
    "special_i1": both_signs(magnitudes(-5, 1.9)),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-6), (torch.float64, 2e-14)])
@pytest.mark.parametrize("name", SPECIAL)
def test_special_function_has_a_small_relative_error(name, dtype, tolerance):
    func, x = getattr(aten, name).default, SPECIAL[name].to(dtype)
    torch.testing.assert_close(run(func, x)[0].double(), func(x.double()), rtol=tolerance, atol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-6), (torch.float64, 1e-13)])
def test_zeta_of_whole_and_other_exponents_side_by_side(dtype, tolerance):
    q = magnitudes(-12, 12).to(dtype)[:, None]
    s = torch.cat([torch.arange(2, 12), 1 + torch.logspace(-3, 1.7, 23)]).to(dtype)
    want = torch.special.zeta(s.double(), q.double()).to(dtype)
    got = run(aten.special_zeta.default, s, q)[0]
    torch.testing.assert_close(got, want, rtol=tolerance, atol=torch.finfo(dtype).tiny)


@pytest.mark.parametrize("n", [1, 2, 5])
def test_polygamma_is_the_zeta_function(n):
    x = torch.cat([magnitudes(-3, 9), -torch.arange(20) - 0.375])
    want = (-1) ** (n + 1) * math.factorial(n) * torch.special.zeta(n + 1, x)
    torch.testing.assert_close(run(aten.polygamma.default, n, x)[0], want, rtol=1e-13, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_parts_of_every_short_float(dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    for target in (-math.inf, 0, math.inf):
        towards = torch.full_like(x, target)
        got = run(aten.nextafter.default, x, towards)[0]
        torch.testing.assert_close(got, x.nextafter(towards), rtol=0, atol=0, equal_nan=True)
    x = x[x.isfinite()]
    torch.testing.assert_close(run(aten.frexp.Tensor, x, results=2), list(x.frexp()), rtol=0, atol=0)


@pytest.mark.parametrize(("dtype", "lowest", "highest"), [(torch.float32, -149, 127), (torch.float64, -1074, 1023)])
def test_frexp_and_ldexp_at_every_power_of_two(dtype, lowest, highest):
    powers = torch.tensor([math.ldexp(1, n) for n in range(lowest, highest + 1)], dtype=dtype)
    x = torch.cat([powers, powers.nextafter(powers * 0), -powers.nextafter(powers * 2)])
    parts = run(aten.frexp.Tensor, x, results=2)
    torch.testing.assert_close(parts, list(x.frexp()), rtol=0, atol=0)
    assert torch.equal(run(aten.ldexp.Tensor, *parts)[0], x)


@pytest.mark.parametrize("length", [1, 2, 3, 4, 7, 8, 9, 1000, 4097])
def test_scans_and_searches_at_any_length(length):
    ties = torch.randint(-9, 9, (2, length)) + torch.arange(length) // 7 + 2**60
    for func in (aten.cummax.default, aten.cummin.default, aten.median.dim):
        agrees(func, ties, 1)
    assert torch.equal(run(aten.mode.default, ties, results=2)[0], ties.mode().values)
    agrees(aten.logcumsumexp.default, torch.randn(length, 2) * 30, 0)
    for right in (False, True):
        agrees(aten.searchsorted.Tensor, ties.sort().values, ties + 1, right=right)
    agrees(aten.isin.Tensor_Tensor, ties[0], ties[1, ::3])


def test_triangle_indices_at_every_offset():
    for rows, columns in [(0, 3), (3, 0), (2, 5), (5, 2)]:
        for offset in range(-7, 8):
            agrees(aten.tril_indices.default, rows, columns, offset)
            agrees(aten.triu_indices.default, rows, columns, offset)


@pytest.mark.parametrize(
    ("func", "args", "message"),
    [
        (aten.binary_cross_entropy.default, ([0.5, 1.5], [0.0, 1.0]), "between 0 and 1"),
        (aten.binary_cross_entropy.default, ([0.5, 0.5], [math.nan, 1.0]), "between 0 and 1"),
        (aten.bernoulli.default, ([0.5, -0.1],), "between 0 and 1"),
        (aten.normal.float_Tensor, (0, [1.0, -1.0]), "negative"),
        (aten.poisson.default, ([-1.0],), "negative"),
        (aten.multinomial.default, ([[1.0, 2.0], [0.0, 0.0]], 1), "all zero"),
        (aten.multinomial.default, ([1.0, math.inf], 1, True), "not finite"),
        (aten.histc.default, ([1.0, math.inf],), "finite"),
        (aten.masked_scatter.default, ([1, 2], [True, True], [3]), "more elements than the source"),
        (aten.repeat_interleave.Tensor, ([1, 2], 4), "whose sum"),
        (aten.repeat_interleave.Tensor, ([3, -1], 2), "negative"),
        (aten._embedding_bag.default, ([[1.0]], [0, 0], [0, 3]), "offsets"),
        (aten._embedding_bag.default, ([[1.0]], [0, 0], [1]), "offsets"),
    ],
)
def test_refuses_values_as_it_runs(func, args, message):
    args = [torch.tensor(x) if isinstance(x, list) else x for x in args]
    with pytest.raises(RuntimeError, match=f"{func.overloadpacket.__name__}.*{message}"):
        run(func, *args, results=1 if len(func._schema.returns) > 1 else None)


def leaves(*all_sizes):
    return [torch.randn(sizes, dtype=torch.float64, requires_grad=True) for sizes in all_sizes]


def test_lstm_cell_is_pytorchs_layer():
    gates, hidden, state, weight, *biases = leaves((3, 20), (3, 5), (3, 5), (20, 5), 20, 20)
    want = torch.lstm_cell(gates, (hidden, state), torch.eye(20).double(), weight, *biases)
    *got, saved = run(aten._thnn_fused_lstm_cell.default, gates, hidden @ weight.T, state, *biases, results=3)
    torch.testing.assert_close(got, list(want))
    tangents = leaves((3, 5), (3, 5))
    gradients = run(aten._thnn_fused_lstm_cell_backward_impl.default, *tangents, state, got[1], saved, True, results=3)
    torch.testing.assert_close(gradients, list(torch.autograd.grad(want, (gates, state, biases[0]), tangents)))


def test_gru_cell_is_pytorchs_layer():
    gates, state, weight, *biases, tangent = leaves((3, 15), (3, 5), (15, 5), 15, 15, (3, 5))
    want = torch.gru_cell(gates, state, torch.eye(15).double(), weight, *biases)
    got, saved = run(aten._thnn_fused_gru_cell.default, gates, state @ weight.T, state, *biases, results=2)
    torch.testing.assert_close(got, want)
    dgates, dhidden, dstate, *dbiases = run(aten._thnn_fused_gru_cell_backward.default, tangent, saved, True, results=5)
    torch.testing.assert_close(
        (dgates, dstate + dhidden @ weight, *dbiases), torch.autograd.grad(want, (gates, state, *biases), tangent)
    )


@pytest.mark.parametrize("eps", [None, 0.1])
def test_rms_norm_is_pytorchs_layer(eps):
    x, weight, tangent = leaves((2, 3, 4), (3, 4), (2, 3, 4))
    want = F.rms_norm(x, [3, 4], weight, eps)
    got, scale = run(aten._fused_rms_norm.default, x, [3, 4], weight, eps, results=2)
    torch.testing.assert_close(got, want)
    gradients = run(aten._fused_rms_norm_backward.default, tangent, x, [3, 4], scale, weight, [True, True], results=2)
    torch.testing.assert_close(gradients, list(torch.autograd.grad(want, (x, weight), tangent)))
