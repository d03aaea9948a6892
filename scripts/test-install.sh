#!/bin/bash
# Builds the package as `pip install .` does, with no PyTorch in the build, and trains a step on the installed copy.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$PWD/.venv/bin/python
installed=$(mktemp -d)
trap 'rm -rf "$installed"' EXIT

build/tools/bin/pip --python "$python" install --quiet --no-deps --target "$installed" . \
  --config-settings build-dir=build/wheel
cd "$installed"
PYTHONPATH=$installed WEFT_FALLBACK=error "$python" - <<'END'
import os
import torch

layer = torch.nn.Linear(4, 3)
torch.compile(layer, backend="weft")(torch.ones(2, 4)).sum().backward()
assert torch.equal(layer.weight.grad, torch.full((3, 4), 2.0))

import torch_weft

assert os.path.samefile(os.path.dirname(torch_weft.__file__), "torch_weft"), torch_weft.__file__
assert torch_weft.stats()["plans_built"] == 2
print("The installed package works.")
END
