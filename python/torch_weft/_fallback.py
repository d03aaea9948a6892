"""What happens when PyTorch runs an op because Weft cannot."""

import os
import warnings

from . import _native

_POLICIES = ("warn", "error")
_warned: set[str] = set()


def policy() -> str:
    value = os.environ.get("WEFT_FALLBACK") or _POLICIES[0]
    if value not in _POLICIES:
        raise ValueError(f"WEFT_FALLBACK is {value!r}, expected 'warn' or 'error'")
    return value


def announce(fallbacks: list[tuple[str, str]]) -> None:
    """Counts one run of these ops, each given with its reason. The policy is read now, not when they were compiled."""
    if policy() == "error":
        listed = "; ".join(f"{op} ({reason})" for op, reason in dict(fallbacks).items())
        raise NotImplementedError(f"WEFT_FALLBACK=error, and Weft cannot run {listed}")
    for op, reason in fallbacks:
        if op not in _warned:
            warnings.warn(f"Weft cannot run {op} ({reason}), so PyTorch runs it.", stacklevel=2)
            _warned.add(op)
    _native.count_fallbacks(len(fallbacks))
