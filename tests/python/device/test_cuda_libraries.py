"""What the weft device hands to cuBLASLt and cuDNN, on the CUDA emulator."""

from support.emulator import needs_emulator, on_the_emulator

pytestmark = needs_emulator


def test_each_op_follows_the_tf32_flags_of_the_moment():
    on_the_emulator("""
import torch.nn.functional as F

device = torch_weft.device()
# TF32 rounds it to 1.
x = torch.full((1, 8, 8, 8), 1 + 2**-13).to(device)
weight = torch.ones(8, 8, 1, 1).to(device)
ops = (lambda: x[0, 0] @ weight[..., 0, 0], lambda: F.conv2d(x, weight))
for products, convolutions in ((False, True), (True, True), (True, False), (False, False), (False, True)):
    torch.backends.cuda.matmul.allow_tf32 = products
    torch.backends.cudnn.allow_tf32 = convolutions
    for op, rounds in zip(ops, (products, convolutions)):
        assert op().cpu().unique().tolist() == [8 if rounds else 8 + 2**-10]
torch.backends.cuda.matmul.fp32_precision = "tf32"
torch.backends.cudnn.conv.fp32_precision = "ieee"
assert [op().cpu().unique().item() for op in ops] == [8, 8 + 2**-10]
""")


def test_attention_with_a_mask_and_dropout_is_cudnns():
    on_the_emulator("""
import torch.nn.functional as F

def attend(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask, 0.25)

def results(function):
    torch.manual_seed(1)
    out = function(*inputs, mask)
    return [x.cpu() for x in (out, *torch.autograd.grad(out, inputs, inputs[0].detach()))]

device = torch_weft.device()
inputs = [torch.randn(2, 3, 10, 16).to(device, torch.bfloat16).requires_grad_() for _ in range(3)]
mask = torch.ones(2, 1, 10, 10, dtype=torch.bool).tril()
mask[1, ..., :3] = False  # padding on the left, which hides three rows whole
mask = mask.to(device)
got = results(torch.compile(attend, backend="weft", fullgraph=True))
torch.testing.assert_close(got, results(attend), rtol=2**-5, atol=2**-5)
assert not got[0][1, :, :3].any()
steps = torch_weft.explain(attend, *inputs, mask).steps
assert sum("(cuDNN)" in step.description for step in steps) == 2, steps
""")
