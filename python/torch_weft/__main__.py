"""Prints Weft's versions and devices, and whether the weft device is built for this PyTorch."""

import argparse
import platform
import sys

import torch

from . import __version__, _native
from ._device import shim
from ._device.build import Shim


def _report() -> None:
    print(f"torch-weft {__version__}, PyTorch {torch.__version__}, Python {platform.python_version()}")
    for index, (name, description) in enumerate(_native.offered_devices()):
        print(f"weft:{index}  {name}  {description}")
    for reason in _native.missing_devices():
        print(f"Not offered: {reason}")
    sources = Shim()
    if library := sources.packaged if sources.packaged.exists() else sources.cached():
        print(f"The weft device is built: {library}")
    else:
        print("The weft device is not built yet. torch_weft.device() or `python -m torch_weft build-device` builds it.")


def main() -> str | None:
    parser = argparse.ArgumentParser(prog="python -m torch_weft", description=__doc__)
    parser.add_argument("command", nargs="?", choices=["build-device"], help="build it now, and print its path")
    arguments = parser.parse_args()
    try:
        if arguments.command is None:
            _report()
        else:
            print(shim.load())
    except RuntimeError as error:
        return str(error)
    return None


if __name__ == "__main__":
    sys.exit(main())
