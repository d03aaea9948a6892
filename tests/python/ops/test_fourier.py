import pytest
import torch
from torch import fft

from support import check_both_routes, sliced

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("length", [1, 2, 30, 97, 343, 1024, 2 * 1009])
def test_transforms_of_any_length(length):
    def transforms(x, z):
        return fft.rfft(x), fft.fft(z, norm="ortho"), fft.ifft(z.T, dim=0), fft.irfft(z, length)

    x, z = sliced(torch.randn(19, length)), torch.randn(3, length, dtype=torch.complex64)
    check_both_routes(transforms, x.requires_grad_(), z.requires_grad_())


def test_a_spectral_convolution():
    def convolve(x, weight):
        modes = torch.einsum("bixy,ioxy->boxy", fft.rfft2(x)[..., :4, :3], weight.conj())
        return fft.irfft2(modes, x.shape[2:]), modes.abs(), modes.angle()

    x, weight = torch.randn(2, 3, 10, 7), torch.randn(3, 5, 4, 3, dtype=torch.complex64)
    check_both_routes(convolve, x.requires_grad_(), weight.requires_grad_())


def test_a_spectrogram():
    def spectrogram(x, window):
        return torch.stft(x, 100, 37, window=window, return_complex=True).abs().square()

    check_both_routes(spectrogram, torch.randn(2, 1000, requires_grad=True), torch.hann_window(100))
