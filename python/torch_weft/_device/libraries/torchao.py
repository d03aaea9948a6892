"""torchao's packed int4 weights on the weft device. Their linear layer asserts that its input is on the CPU."""

from typing import Any

import torch

from ..._compile.importer import INT4_LINEAR, engine_arguments
from ..._compile.single_op import run_op

_library = torch.library.Library("aten", "IMPL")


def adapt(module: Any) -> None:
    packed = module.Int4OpaqueTensor
    _library.impl(INT4_LINEAR, _int4_product, "PrivateUse1")
    on_the_cpu = packed.__torch_function__.__func__

    def torch_function(cls: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and args[0].device.type == "weft" and isinstance(args[1], packed):
            return _linear(*args, **kwargs or {})
        return on_the_cpu(cls, func, types, args, kwargs)

    packed.__torch_function__ = classmethod(torch_function)


def _linear(x: torch.Tensor, weight: Any, bias: torch.Tensor | None = None) -> torch.Tensor:
    if weight.act_mapping_type is not None:
        raise NotImplementedError("linear: got torchao's int4 with int8 activations on weft, expected weight-only int4")
    rows = (x if weight.act_pre_scale is None else x * weight.act_pre_scale).reshape(-1, x.shape[-1])
    y = INT4_LINEAR(rows, weight.qdata, weight.block_size[1], weight.scale_and_zero)[:, : weight.shape[0]]
    return (y if bias is None else y + bias).reshape(*x.shape[:-1], weight.shape[0]).to(x.dtype)  # type: ignore[no-any-return]


def _int4_product(x: torch.Tensor, packed: torch.Tensor, group: int, tables: torch.Tensor) -> Any:
    arguments = engine_arguments(INT4_LINEAR, {"self": x, "mat2": packed, "group": group, "tables": tables}, None)
    return run_op("weft.int4_linear", list(arguments.values()), (0, 1))
