"""Prints docs/ops.md from the op table: PYTHONPATH=python .venv/bin/python scripts/list_ops.py > docs/ops.md"""

import itertools
import textwrap
from collections.abc import Iterable

from torch_weft import _native

_INTRODUCTION = """\
# Ops

<!-- Written by scripts/list_ops.py. Do not edit. -->

The op table has {count} entries. They have ATen's names, arguments and meaning, and ATen's run in any layout
and, but for factorisations, on every device. Overloads stand in brackets, where `default` is the one without a name.

Much more of PyTorch runs natively than is listed here. It rewrites ops such as `linear`, `matmul`, `einsum` and
`cross_entropy` into these, and the in-place, `out=`, `_foreach_` and `*_copy` forms come from the functional ones.
[Usage](usage.md#fall-backs) lists what falls back.
"""


def _listing(names: Iterable[str]) -> str:
    overloads: dict[str, list[str]] = {}
    for name in names:
        op, _, overload = name.partition(".")
        overloads.setdefault(op, []).append(overload or "default")
    ordered = sorted(overloads.items(), key=lambda item: item[0].lstrip("_"))
    entries = [f"`{op}`" if forms == ["default"] else f"`{op}` ({', '.join(forms)})" for op, forms in ordered]
    return textwrap.fill(", ".join(entries), 120, break_long_words=False)


def _initial(name: str) -> str:
    return name.lstrip("_")[0].upper()


def page() -> str:
    names = _native.op_names()
    own = {
        prefix: [n.removeprefix(prefix) for n in names if n.startswith(prefix)]
        for prefix in ("weft.", "sym.", "torchvision.")
    }
    aten = [name for name in names if not name.startswith(tuple(own))]
    gradients = [name for name in aten if "_backward" in name]
    forward = sorted((name for name in aten if name not in gradients), key=_initial)
    return "\n\n".join(
        [
            _INTRODUCTION.format(count=len(names)).rstrip(),
            "## ATen's ops",
            *(f"**{letter}**\n{_listing(group)}" for letter, group in itertools.groupby(forward, _initial)),
            "## Their gradients",
            _listing(gradients),
            "## Ops that take complex tensors",
            "A complex tensor is a pair of real ones, so these fuse as any others do.",
            _listing(
                op.name for op in _native.definitions() if op.has(_native.Trait.TAKES_COMPLEX) and op.name in aten
            ),
            "## torchvision's ops",
            _listing([*own["torchvision."], "nms"]),
            "## Weft's own ops",
            "These have the prefix `weft.`. They stand for the ATen ops whose results depend on strides, or have a\n"
            "size that one op must count before another can be planned. The products and attention take\n"
            "quantised weights, run-time lengths or dropout's mask.",
            _listing(own["weft."]),
            "Python's arithmetic on sizes has the prefix `sym.`.",
            _listing(own["sym."]),
        ]
    )


if __name__ == "__main__":
    print(page())
