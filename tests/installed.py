"""Checks an installed package, in an environment that also has torchvision and transformers."""

import copy
import os
import re
import subprocess
import sys
from pathlib import Path

import torch
import torchvision
import transformers

os.environ["WEFT_FALLBACK"] = "error"
torch.manual_seed(0)


def losses(model, device="cpu"):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    found = []
    for _ in range(3):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return found


def assert_trains(route, model, device="cpu"):
    torch_weft.reset_stats()
    got = losses(model, device)
    print(f"ResNet-18 {route}:", *(f"{loss:.4f}" for loss in got))
    torch.testing.assert_close(got[0], want[0], rtol=1e-4, atol=0)
    torch.testing.assert_close(got, want, rtol=2e-2, atol=0)  # a ReLU at its kink moves the later ones
    assert torch_weft.stats()["plans_built"] > 0 and torch_weft.stats()["fallbacks"] == 0


resnet = torchvision.models.resnet18(num_classes=10)
images, labels = torch.randn(8, 3, 64, 64), torch.randint(10, (8,))
want = losses(copy.deepcopy(resnet))
print(f"PyTorch {torch.__version__}, Python {sys.version.split()[0]}, eager:", *(f"{loss:.4f}" for loss in want))
assert want[-1] < 0.8 * want[0]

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

assert_trains("compiled", torch.compile(copy.deepcopy(resnet), backend="weft"))
assert_trains("on the device", copy.deepcopy(resnet).to(device), device)

config = transformers.LlamaConfig(
    vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4, eos_token_id=None
)
for quantize in ("int8", "int4"):
    model = torch_weft.optimize(transformers.LlamaForCausalLM(config).eval(), quantize=quantize)
    torch_weft.reset_stats()
    result = model.generate(
        torch.tensor([[1, 5, 9]]), max_new_tokens=8, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    print(f"generate in {quantize}:", *result.sequences[0].tolist())
    assert torch_weft.stats()["plan_hits"] > 0 and torch_weft.stats()["fallbacks"] == 0
    rounded = transformers.LlamaForCausalLM(config).eval()
    rounded.load_state_dict(model.state_dict())
    logits = rounded(result.sequences[:, :-1]).logits[0, 2:]
    assert (torch.cat(result.logits) - logits).norm() < 0.03 * logits.norm()  # activations are rounded to 8 bits

package = Path(torch_weft.__file__).parent
assert package.is_relative_to(sys.prefix)
assert torch_weft._device.build.ROOT.is_relative_to(package)
assert (package / "py.typed").exists()

if sys.platform == "linux":
    maps = Path("/proc/self/maps").read_text().splitlines()
    engines = {line.split(maxsplit=5)[5] for line in maps if "libweft" in line}
    assert engines == {str(package / "libweft_private.so")}, engines
    for library in package.glob("*.so"):
        # By its path, since PATH may hold nothing but the environment.
        needed = re.findall(r"(\w[\w+]*)\.so\S* =>", subprocess.check_output(["/usr/bin/ldd", library], text=True))
        assert set(needed) <= {"libweft_private", "libstdc++", "libgcc_s", "libm", "libc", "libdl", "libpthread"}, (
            needed
        )
print("The installed package works.")
