"""A matrix in 8 or 4 bits that stands where a float weight stood. src/ops/quantization.h has its format."""

from typing import Any

import torch

from . import _native
from ._compat import NO_TORCH_FUNCTION, is_mutable, tree_map_only, wrapper_subclass
from ._compile.importer import runs_on
from ._compile.single_op import run_op
from ._nodes import aten

_PANEL = 16
_BLOCK = 32

_library = torch.library.Library("weft", "FRAGMENT")
_library.define(
    "quantized_linear(Tensor self, Tensor codes, Tensor scales, int columns, Tensor? bias, int? rows) -> Tensor"
)


@torch.library.impl(_library, "quantized_linear", "CompositeExplicitAutograd")  # type: ignore[arg-type,untyped-decorator]
def _linear(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, columns: int, bias: Any, rows: None) -> Any:
    """For a call that is in no graph."""
    return run_op("weft.quantized_linear", [x, codes, scales, columns, bias], (0, 1))


@torch.library.register_fake("weft::quantized_linear", lib=_library)
def _linear_shape(
    x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, columns: int, bias: Any, rows: None
) -> Any:
    return x.new_empty((x.shape[0], columns))


class QuantizedWeight(torch.Tensor):
    """[columns, depth], its transpose, or a filter of one tap: [columns, depth] and `spatial` axes of size 1.

    Products along the depth and look-ups of rows read the codes. Any other op gets the floats that they stand for.
    """

    codes: torch.Tensor
    scales: torch.Tensor
    is_transposed: bool
    # The norm of what rounding changed, over that of the weight, if that is known.
    error: float | None = None

    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(
        cls,
        codes: torch.Tensor,
        scales: torch.Tensor,
        columns: int,
        depth: int,
        dtype: torch.dtype,
        is_transposed: bool,
        spatial: int = 0,
    ) -> "QuantizedWeight":
        sizes, strides = ((depth, columns), (1, depth)) if is_transposed else ((columns, depth), (depth, 1))
        made: Any = wrapper_subclass(
            cls, sizes + (1,) * spatial, strides + (1,) * spatial, dtype=dtype, device=codes.device
        )
        made.codes, made.scales, made.is_transposed = codes, scales, is_transposed
        made.settings = (columns, depth, dtype, is_transposed, spatial)
        return made  # type: ignore[no-any-return]

    def __init__(self, *_: Any) -> None:
        self.settings: tuple[int, int, torch.dtype, bool, int]

    @classmethod
    def of(cls, weight: torch.Tensor, bits: int, is_transposed: bool) -> "QuantizedWeight":
        rows = weight.detach().t() if is_transposed else weight.detach().flatten(1)
        codes, scales, error = _native.quantize(rows.cpu(), bits)
        codes, scales = codes.to(weight.device), scales.to(weight.device)
        made = cls(codes, scales, rows.shape[0], rows.shape[1], weight.dtype, is_transposed, weight.dim() - 2)
        made.error = error
        return made

    @property
    def bits(self) -> int:
        return 8 if self.codes.dtype == torch.int8 else 4

    def parts(self) -> tuple[Any, ...]:
        """What it is made from."""
        return self.codes, self.scales, *self.settings

    def dequantized(self) -> torch.Tensor:
        columns, depth, dtype, is_transposed, _ = self.settings
        rows = _decoded(self.codes.transpose(1, 2), self.scales.transpose(1, 2)).flatten(0, 1)[:columns, :depth]
        return (rows.t() if is_transposed else rows).to(dtype).contiguous().view(self.shape)

    def rows_at(self, indices: torch.Tensor) -> torch.Tensor:
        columns, depth, dtype, *_ = self.settings
        # Through a table of their own, so that an index into the padding raises.
        checked = aten.embedding.default(torch.arange(columns, device=self.device)[:, None], indices)[..., 0]
        panels, places = checked // _PANEL, checked % _PANEL
        rows = _decoded(self.codes.transpose(1, 2)[panels, places], self.scales.transpose(1, 2)[panels, places])
        return rows[..., :depth].to(dtype).contiguous()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight(int{self.bits}, size={tuple(self.shape)}, dtype={self.dtype})"

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["codes", "scales"], self.settings

    @classmethod
    def __tensor_unflatten__(cls, inner: dict[str, torch.Tensor], settings: Any, *_: Any) -> "QuantizedWeight":
        return cls(inner["codes"], inner["scales"], *settings)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in _RULES and (result := _RULES[func](*args, **kwargs)) is not None:
            return result
        if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):  # as under inference_mode
            return func.decompose(*args, **kwargs)
        if is_mutable(func) and (isinstance(args[0], cls) or isinstance(kwargs.get("out"), cls)):
            raise NotImplementedError(
                f"{func} writes to a quantised weight, expected copy_() of a whole new one; "
                "change the weights before torch_weft.optimize(quantize=...)"
            )
        args, kwargs = tree_map_only(cls, cls.dequantized, (args, kwargs))
        return func(*args, **kwargs)


def _decoded(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """From [..., quads, 4] and [..., blocks] to float32 [..., depth]."""
    values = codes.float()
    if codes.dtype == torch.uint8:
        high = (values / 16).floor()
        values = torch.cat([values - 16 * high, high], -1) - 8
    return (values.reshape(*scales.shape, _BLOCK) * scales.float()[..., None]).flatten(-2)


def linear_by_definition(
    x: torch.Tensor, codes: Any, scales: Any, columns: int, bias: Any, _: None = None
) -> torch.Tensor:
    """quantized_linear in PyTorch's own ops."""
    wide = torch.promote_types(x.dtype, torch.float32)
    blocks = torch.nn.functional.pad(x.float(), (0, -x.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
    largest = blocks.abs().amax(2, keepdim=True).clamp(min=2.0**-120)
    rounded = ((blocks * (torch.full_like(largest, 127) / largest)).round() * (largest / 127)).flatten(1)
    weight = _decoded(codes.transpose(1, 2), scales.transpose(1, 2)).flatten(0, 1)[:columns]
    return (rounded.to(wide) @ weight.to(wide).T + (0 if bias is None else bias)).to(x.dtype)


def _product(x: Any, weight: Any, bias: Any = None, beta: Any = 1, alpha: Any = 1) -> Any:
    fits = isinstance(weight, QuantizedWeight) and weight.is_transposed and not isinstance(x, QuantizedWeight)
    if not fits or beta != 1 or alpha != 1 or isinstance(bias, QuantizedWeight):
        return None
    if x.dim() != 2 or x.shape[1] != weight.shape[0] or x.dtype != weight.dtype or x.device != weight.device:
        return None  # PyTorch says what is wrong
    return torch.ops.weft.quantized_linear.default(x, weight.codes, weight.scales, weight.settings[0], bias, None)


def _convolved(x: Any, weight: Any, bias: Any, stride: Any, padding: Any, _: Any, transposed: bool, *rest: Any) -> Any:
    if not isinstance(weight, QuantizedWeight) or transposed or rest[1] != 1 or any(padding) or min(stride) < 1:
        return None
    if x.dim() != weight.dim() or x.dim() < 3 or x.shape[1] != weight.shape[1] or 0 in x.shape:
        return None
    if len(stride) not in (1, x.dim() - 2) or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    steps = [slice(None, None, stride[axis % len(stride)]) for axis in range(x.dim() - 2)]
    pixels = x[(..., *steps)].movedim(1, -1)
    rows = _product(pixels.flatten(0, -2), QuantizedWeight(*weight.parts()[:-2], True), bias)
    if rows is None:
        return None
    y = rows.view(*pixels.shape[:-1], weight.shape[0]).movedim(-1, 1)
    is_channels_last = x.dim() > 3 and x.stride(1) == 1 and not x.is_contiguous()
    return y if is_channels_last else y.contiguous()


def _transposed(weight: QuantizedWeight, first: int = 0, second: int = 1) -> Any:
    if weight.dim() != 2:
        return None
    return QuantizedWeight(*weight.parts()[:-2], weight.is_transposed != (first % 2 != second % 2))


def _converted(weight: QuantizedWeight, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Any:
    device = weight.device if device is None else torch.device(device)
    if not (dtype or weight.dtype).is_floating_point or not runs_on(device):
        return None
    codes, scales, columns, depth, own, *arrangement = weight.parts()
    codes, scales = codes.to(device, copy=True), scales.to(device, copy=True)
    return QuantizedWeight(codes, scales, columns, depth, dtype or own, *arrangement)


def _looked_up(weight: Any, indices: Any, *_: Any) -> Any:
    is_table = isinstance(weight, QuantizedWeight) and weight.dim() == 2 and not weight.is_transposed
    return weight.rows_at(indices) if is_table else None


def _indexed(weight: Any, indices: list[Any]) -> Any:
    if len(indices) != 1 or indices[0].dtype not in (torch.int64, torch.int32):
        return None
    return _looked_up(weight, torch.where(indices[0] < 0, indices[0] + weight.shape[0], indices[0]))


def _copied(weight: Any, source: torch.Tensor, *_: Any) -> Any:
    if not isinstance(weight, QuantizedWeight):
        return None
    if not isinstance(source, QuantizedWeight) or (source.bits, source.settings) != (weight.bits, weight.settings):
        floats = source.dequantized() if isinstance(source, QuantizedWeight) else source
        source = QuantizedWeight.of(floats.cpu().float().expand(weight.shape), weight.bits, weight.is_transposed)
    weight.codes.copy_(source.codes)
    weight.scales.copy_(source.scales)
    weight.error = source.error
    return weight


_RULES: dict[Any, Any] = {
    aten.mm.default: _product,
    aten.addmm.default: lambda bias, x, weight, **factors: _product(x, weight, bias, **factors),
    aten.convolution.default: _convolved,
    aten.t.default: _transposed,
    aten.transpose.int: _transposed,
    aten.permute.default: lambda weight, order: _transposed(weight, 0, order[0]),
    aten.detach.default: lambda weight: QuantizedWeight(*weight.parts()),
    aten.alias.default: lambda weight: QuantizedWeight(*weight.parts()),
    aten.clone.default: _converted,
    aten._to_copy.default: _converted,
    aten.embedding.default: _looked_up,
    aten.index.Tensor: _indexed,
    aten.copy_.default: _copied,
}
