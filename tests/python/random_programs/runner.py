"""Runs a program, and gathers its outputs, its inputs' whole storages and its gradients."""

import random
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._dynamo
from torch import Tensor

import torch_weft

from .program import Input, Program, namespace, random_layout

Results = dict[str, Tensor]


class Runner:
    """Runs a program by one route: eager, float64, noisy (float64), device, compile or aot_eager."""

    def __init__(self, program: Program, route: str) -> None:
        self.program, self.route, self.threads = program, route, 1
        scope = namespace(wide=route in ("float64", "noisy"))
        scope["noise"] = add_noise
        source = program.source(noisy=route == "noisy")
        if route in ("float64", "noisy"):
            # PyTorch's own gradient is wrong for some strides on axes of one element, and for a weight with gaps.
            source = re.sub(r"(batch_norm\((?:\w+, ){3}x\d+)", r"\1.contiguous()", source)
            source = re.sub(r"batch_norm\((\w+)", r"batch_norm(\1.clone(memory_format=torch.contiguous_format)", source)
        exec(source, scope)
        self.function: Callable[..., tuple[Tensor, ...]] = scope["program"]
        if route in ("compile", "aot_eager"):
            torch._dynamo.reset()
            self.function = torch.compile(self.function, backend=self._backend, fullgraph=True, dynamic=program.dynamic)

    def _backend(self, module: torch.fx.GraphModule, examples: list[Tensor]) -> Callable[..., Any]:
        """Sets the thread count behind Dynamo's guards, so that one trace serves all counts."""
        backend: Any = torch._dynamo.lookup_backend("weft" if self.route == "compile" else self.route)
        is_frozen = self.route == "compile" and self.program.mode == "freeze"
        compiled = backend(module, examples, **({"options": {"freeze": True}} if is_frozen else {}))

        def run(*arguments: Any) -> Any:
            torch.set_num_threads(self.threads)
            return compiled(*arguments)

        return run

    def _place(self, storage: Tensor) -> Tensor:
        if self.route == "device":
            return storage.to(torch_weft.device())
        return storage.double() if self.route in ("float64", "noisy") and storage.is_floating_point() else storage

    def __call__(self, threads: int = 1) -> Results:
        self.threads, usual_threads = threads, torch.get_num_threads()
        try:
            torch.set_num_threads(threads if self.route == "device" else 1)
            torch.set_default_dtype(torch.float64 if self.route in ("float64", "noisy") else torch.float32)
            with torch.set_grad_enabled(self.program.mode == "train"):
                return {name: value.detach().cpu() for name, value in self._results()}
        finally:
            torch.set_num_threads(usual_threads)
            torch.set_default_dtype(torch.float32)

    def _results(self) -> Iterator[tuple[str, Tensor]]:
        program = self.program
        storages = {x.name: self._place(x.storage(program.seed)) for x in program.inputs}
        inputs = {}
        for x in program.inputs:
            tensor, learns = x.view(storages[x.name]), x.needs_gradient and program.mode == "train"
            inputs[x.name] = torch.nn.Parameter(tensor, learns) if x.is_weight else tensor.requires_grad_(learns)
        outputs = dict(zip(program.outputs, self.function(*inputs.values()), strict=True))
        yield from outputs.items()
        yield from ((f"the storage of {name}", storage) for name, storage in storages.items())
        dtypes = {x.name: x.dtype for x in (*program.inputs, *(line.result for line in program.lines))}
        ends = {name: y for name, y in outputs.items() if y.requires_grad}
        leaves = {name: x for name, x in inputs.items() if x.requires_grad and x.is_leaf}
        if not ends or not leaves:
            return
        tangents = []
        for name, y in ends.items():
            strides, offset = random_layout(random.Random(f"{program.seed} {name}"), y.shape, may_repeat=True)
            tangent = Input(name, tuple(y.shape), strides, offset, dtypes[name], 1)
            tangents.append(tangent.view(self._place(tangent.storage(program.seed + 1))))
        gradients = torch.autograd.grad(list(ends.values()), list(leaves.values()), tangents, materialize_grads=True)
        yield from zip((f"the gradient of {name}" for name in leaves), gradients, strict=True)


def add_noise(value: Tensor, dtype: torch.dtype) -> Tensor:
    """Stands for rounding in the value and in its gradient."""
    if not dtype.is_floating_point or not value.numel() or value._is_view() or 0 in value.stride():
        return value
    size = torch.finfo(dtype).eps * (16 if dtype.itemsize > 2 else 1)

    def disturbance(x: Tensor) -> Tensor:
        return size * torch.randn_like(x) * (x.abs() + root_mean_square(x))

    value.data.add_(disturbance(value.data))
    if value.requires_grad:
        value.register_hook(lambda gradient: None if gradient is None else gradient + disturbance(gradient))
    return value


def root_mean_square(x: Tensor) -> float:
    return float(x.square().mean().sqrt())
