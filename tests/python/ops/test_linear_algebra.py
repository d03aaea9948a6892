"""Factorisations past the sizes of PyTorch's samples: blocked ones, and batches that fill vectors."""

import pytest
import torch
from torch import linalg

from support import check_both_routes, sliced

pytestmark = pytest.mark.usefixtures("device")


def positive(a):
    return a @ a.mT + torch.eye(a.shape[-1], device=a.device)


def rebuilt_by_eigh(a):
    values, vectors = linalg.eigh(a + a.mT)
    return values, (vectors * values.tanh()[..., None, :]) @ vectors.mT


def rebuilt_by_svd(a):
    left, values, right = linalg.svd(a[..., 3:, :], full_matrices=False)
    return values, (left * values.sqrt()[..., None, :]) @ right


FUNCTIONS = {
    "cholesky": lambda a: linalg.cholesky(positive(a)),
    "lu": linalg.lu,
    "qr": lambda a: linalg.qr(a[..., 5:]),
    "solve": lambda a: linalg.solve(a, a[..., :7].sin()),
    "triangular": lambda a: linalg.solve_triangular(positive(a), a[..., :9, :], upper=True, left=False),
    "inverse": linalg.inv,
    "determinant": linalg.slogdet,
    "eigh": rebuilt_by_eigh,
    "svd": rebuilt_by_svd,
    "svdvals": linalg.svdvals,
}


@pytest.mark.parametrize("sizes", [(150, 150), (3, 37, 37), (5, 7, 11, 11)], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_and_gradients_are_pytorchs(name, sizes):
    check_both_routes(FUNCTIONS[name], sliced(torch.randn(sizes, dtype=torch.float64)).requires_grad_(), tolerance=1e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_singular_vectors_of_degenerate_matrices_are_orthogonal_and_rebuild_them(device, dtype):
    for size in range(17, 90, 3):
        sparse = torch.randint(-1, 2, (size, size)) * (torch.rand(size, size) < 2 / size)
        low_rank = torch.randint(3, (size, 2)) @ torch.randint(3, (2, size))
        a = torch.stack([sparse, low_rank, torch.ones_like(sparse), torch.ones_like(sparse).triu(9)]).to(dtype)
        left, values, right = (x.cpu() for x in linalg.svd(a.to(device)))
        close = {"rtol": 0, "atol": 200 * torch.finfo(dtype).eps * size}
        torch.testing.assert_close((left * values[:, None]) @ right, a, **close)
        torch.testing.assert_close(linalg.svdvals(a.to(device)).cpu(), linalg.svdvals(a), **close)
        for basis in (left, right):
            torch.testing.assert_close(basis @ basis.mT, torch.eye(size, dtype=dtype).expand_as(a), **close)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (2, 2), (3, 5), (7, 4), (16, 16)])
def test_a_small_matrix_has_the_same_factors_and_faults_in_a_batch_as_alone(device, dtype, rows, columns):
    a = torch.randint(-2, 3, (37, rows, columns)).to(device, dtype)
    # Each pivot is far from zero, on one side or the other, so rounding cannot decide where a matrix fails.
    spoilt = a @ a.mT + torch.diag_embed(torch.where(a[..., 0] < -1, -200, 10))
    for function, batch in ((linalg.lu_factor_ex, a), (linalg.cholesky_ex, spoilt)):
        alone = [torch.stack(parts).cpu() for parts in zip(*map(function, batch), strict=True)]
        torch.testing.assert_close([x.cpu() for x in function(batch)], alone, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("function", [linalg.cholesky, linalg.inv])
def test_a_singular_matrix_is_an_error(device, function):
    with pytest.raises(RuntimeError, match=r"positive.definite|singular"):
        function(torch.zeros(3, 3, device=device)).cpu()
