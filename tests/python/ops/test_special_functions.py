"""Special functions against SciPy, and the gradients of samples against their distributions."""

import numpy as np
import pytest
import torch
from scipy import special, stats

POSITIVE = torch.logspace(-3, 2, 500, dtype=torch.float64)
REAL = torch.cat([-POSITIVE, POSITIVE])
FUNCTIONS = {
    "airy_ai": (lambda x: special.airy(x)[0], REAL),
    "bessel_j0": (special.j0, REAL),
    "bessel_j1": (special.j1, REAL),
    "bessel_y0": (special.y0, POSITIVE),
    "bessel_y1": (special.y1, POSITIVE),
    "modified_bessel_k0": (special.k0, POSITIVE),
    "modified_bessel_k1": (special.k1, POSITIVE),
    "scaled_modified_bessel_k0": (special.k0e, POSITIVE),
    "scaled_modified_bessel_k1": (special.k1e, POSITIVE),
    "spherical_bessel_j0": (lambda x: special.spherical_jn(0, abs(x)), REAL),
    "i0e": (special.i0e, REAL),
    "i1e": (special.i1e, REAL),
    "log_ndtr": (special.log_ndtr, REAL),
}


def assert_near(got, want, tolerance):
    torch.testing.assert_close(got.cpu(), torch.as_tensor(want), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_of_one_argument(device, name):
    reference, x = FUNCTIONS[name]
    assert_near(getattr(torch.special, name)(x.to(device)), reference(x.numpy()), 1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("kind", "wave", "offset"), [("t", np.cos, 0), ("u", np.sin, 1), ("v", np.cos, 0.5), ("w", np.sin, 0.5)]
)
def test_chebyshev_polynomials_lose_a_few_roundings_per_degree(device, kind, wave, offset, dtype):
    x = torch.linspace(-0.999, 0.999, 501, dtype=dtype)
    n = torch.tensor([3, 8, 9, 16, 41, 255, 1000], dtype=dtype)[:, None]
    angle = np.arccos(x.numpy().astype(np.longdouble))
    want = wave((n.numpy() + offset) * angle) / wave(offset * angle)
    got = getattr(torch.special, f"chebyshev_polynomial_{kind}")(x.to(device), n.to(device)).cpu().numpy()
    assert (abs(got - want) <= 4 * torch.finfo(dtype).eps * n.numpy() * (abs(want) + 1)).all()


@pytest.mark.parametrize("name", ["gammainc", "gammaincc"])
def test_incomplete_gamma(device, name):
    a = torch.logspace(-2, 5, 80, dtype=torch.float64)[:, None]
    x = (a + a.sqrt() * torch.linspace(-6, 9, 61)).abs()
    got = getattr(torch.special, name)(a.to(device), x.to(device))
    assert_near(got, getattr(special, name)(a.numpy(), x.numpy()), 1e-10)


@pytest.mark.parametrize("shape", [0.3, 1.0, 7.5, 400.0])
def test_gamma_samples_follow_their_distribution_and_keep_their_quantile(device, shape):
    alpha = torch.full((5000,), shape, dtype=torch.float64, device=device, requires_grad=True)
    x = torch.distributions.Gamma(alpha, torch.ones_like(alpha)).rsample()
    (slope,) = torch.autograd.grad(x.sum(), alpha)
    quantiles = special.gammainc(shape, x.detach().cpu().numpy())
    assert stats.kstest(quantiles, "uniform").pvalue > 1e-3
    above, below = (special.gammaincinv(shape + step, quantiles) for step in (1e-5, -1e-5))
    assert_near(slope, (above - below) / 2e-5, 1e-6)


@pytest.mark.parametrize(("a", "b"), [(0.5, 2.0), (3.0, 4.0), (60.0, 20.0)])
def test_beta_samples_keep_their_quantile(device, a, b):
    alpha = torch.full((2000,), a, dtype=torch.float64, device=device, requires_grad=True)
    x = torch.distributions.Beta(alpha, torch.full_like(alpha, b)).rsample()
    (slope,) = torch.autograd.grad(x.sum(), alpha)
    quantiles = special.betainc(a, b, x.detach().cpu().numpy())
    assert stats.kstest(quantiles, "uniform").pvalue > 1e-3
    above, below = (special.betaincinv(a + step, b, quantiles) for step in (1e-5, -1e-5))
    assert_near(slope, (above - below) / 2e-5, 1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_nextafter_is_exact(device, dtype):
    limits = torch.finfo(dtype)
    sizes = torch.tensor([0, limits.tiny * limits.eps, limits.tiny, 1, 3.7, limits.max, torch.inf], dtype=dtype)
    x = torch.cat([sizes, -sizes, sizes.new_tensor([torch.nan])])
    got, want = torch.nextafter(x[:, None].to(device), x.to(device)).cpu(), torch.nextafter(x[:, None], x)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.signbit()[:-1, :-1], want.signbit()[:-1, :-1])
