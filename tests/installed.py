"""What scripts/test-install.sh runs in each new environment. Its argument is the PyTorch that was there before."""

import re
import subprocess
import sys
from pathlib import Path

import torch

assert torch.__version__ == sys.argv[1]

layer = torch.nn.Linear(4, 3)
compiled = torch.compile(layer, backend="weft")  # found through the entry point, with no import
torch_weft = sys.modules["torch_weft"]
device = torch_weft.device()

compiled(torch.ones(2, 4)).sum().backward()
assert torch.equal(layer.weight.grad, torch.full((3, 4), 2.0))
assert torch_weft.stats()["plans_built"] == 2
layer.to(device)(torch.ones(2, 4, device=device)).sum().backward()
compiled(torch.ones(2, 4, device=device)).sum().backward()
assert torch.equal(layer.weight.grad.cpu(), torch.full((3, 4), 6.0))

package = Path(torch_weft.__file__).parent
assert package.is_relative_to(sys.prefix)
assert torch_weft._device.build.ROOT.is_relative_to(package)
assert (package / "py.typed").exists()
engines = {line.split(maxsplit=5)[5] for line in Path("/proc/self/maps").read_text().splitlines() if "libweft" in line}
assert engines == {str(package / "libweft.so")}, engines

for library in package.glob("*.so"):
    needed = re.findall(r"(\w[\w+]*)\.so\S* =>", subprocess.check_output(["ldd", library], text=True))
    assert set(needed) <= {"libweft", "libstdc++", "libgcc_s", "libm", "libc", "libdl", "libpthread"}, needed
print("The installed package works.")
