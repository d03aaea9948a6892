"""Races a training step under `optimize` against eager's, for models that are not convolutions or plain transformers.

They take turns in one process. The first losses must match, and a fall-back is an error.
"""

import argparse
import copy
import functools
import os
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

import timing
import torch_weft

Loss = Callable[[nn.Module], torch.Tensor]


def lstm() -> tuple[nn.Module, Loss]:
    """Two layers of width 512, on 32 sequences of 64 steps."""
    x, target = torch.randn(2, 64, 32, 512)
    return nn.LSTM(512, 512, 2), lambda model: F.mse_loss(model(x)[0], target)


def mixtral() -> tuple[nn.Module, Loss]:
    """Four layers of width 256 with eight experts, two for each token, on 4 sequences of 128 tokens."""
    from transformers import MixtralConfig, MixtralForCausalLM

    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    config = MixtralConfig(vocab_size=4000, hidden_size=256, intermediate_size=512, num_hidden_layers=4, **heads)
    tokens = torch.randint(4000, (4, 128))
    return MixtralForCausalLM(config), lambda model: model(tokens, labels=tokens, use_cache=False).loss


class FourierLayer(nn.Module):
    def __init__(self, width: int, modes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, width, width, modes, modes, dtype=torch.complex64) / width)
        self.bypass = nn.Conv2d(width, width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        spectrum, modes = torch.fft.rfft2(x), self.weight.shape[-1]
        mixed = torch.zeros_like(spectrum)
        for weight, rows in zip(self.weight, (slice(modes), slice(-modes, None)), strict=True):
            mixed[:, :, rows, :modes] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, rows, :modes], weight)
        return F.gelu(torch.fft.irfft2(mixed, x.shape[2:]) + self.bypass(x))


def fourier_operator() -> tuple[nn.Module, Loss]:
    """Four layers of width 32 with 12 modes, on 16 fields of 64 by 64."""
    head = nn.Conv2d(32, 128, 1), nn.GELU(), nn.Conv2d(128, 1, 1)
    model = nn.Sequential(nn.Conv2d(3, 32, 1), *(FourierLayer(32, 12) for _ in range(4)), *head)
    x, target = torch.randn(16, 3, 64, 64), torch.randn(16, 1, 64, 64)
    return model, lambda model: F.mse_loss(model(x), target)


def critic() -> tuple[nn.Module, Loss]:
    """WGAN-GP's, with its gradient penalty, on 32 real and 32 false images of 32 by 32."""
    model = nn.Sequential()
    for inputs, outputs in ((3, 64), (64, 128), (128, 256)):
        model.extend([nn.Conv2d(inputs, outputs, 4, 2, 1), nn.LeakyReLU(0.2)])
    model.extend([nn.Flatten(), nn.Linear(256 * 4 * 4, 1)])
    real, false = torch.randn(2, 32, 3, 32, 32)
    between = real.lerp(false, torch.rand(32, 1, 1, 1)).requires_grad_()

    def loss(model: nn.Module) -> torch.Tensor:
        (slope,) = torch.autograd.grad(model(between).sum(), between, create_graph=True)
        penalty: torch.Tensor = (slope.flatten(1).norm(dim=1) - 1).square().mean()
        return 10 * penalty + torch.mean(model(false)) - torch.mean(model(real))

    return model, loss


MODELS = {make.__name__: make for make in (lstm, mixtral, fourier_operator, critic)}


def step(model: nn.Module, optimizer: torch.optim.Optimizer, loss_of: Loss) -> torch.Tensor:
    optimizer.zero_grad()
    loss = loss_of(model)
    torch.autograd.backward(loss)
    optimizer.step()
    return loss.detach()


def race(name: str, rounds: int) -> None:
    torch.manual_seed(0)
    model, loss_of = MODELS[name]()
    steps = {
        route: functools.partial(step, each, torch.optim.SGD(each.parameters(), 1e-3), loss_of)
        for route, each in (("eager", model), ("weft", torch_weft.optimize(copy.deepcopy(model))))
    }
    losses = timing.take_turns(steps, 3)
    torch.testing.assert_close(losses["weft"], losses["eager"], rtol=1e-3, atol=1e-5)
    best = timing.best_times(steps, rounds)
    print(f"{name:17} {1e3 * best['eager']:9.1f} {1e3 * best['weft']:9.1f} {best['eager'] / best['weft']:8.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--rounds", type=int, default=10, help="the best of this many warm steps counts")
    arguments = parser.parse_args()
    os.environ["WEFT_FALLBACK"] = "error"
    print(f"{'':17} {'eager, ms':>9} {'Weft, ms':>9} {'speed-up':>9}")
    for name in arguments.only:
        race(name, arguments.rounds)


if __name__ == "__main__":
    main()
