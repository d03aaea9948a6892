"""Whole exported models from C++, held to float64 by how far PyTorch's own float32 is from it."""

import copy
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import torchvision
from torchvision.models.resnet import BasicBlock, ResNet

import torch_weft
from support import BUILD, ROOT, randomise, slow
from support.exported import cpp  # noqa: F401

TEXT_AXES = {name: {0: "batch", 1: "length"} for name in ("input_ids", "attention_mask")}


def assert_follows(got, usual, truth, floor=1e-5):
    assert got.shape == truth.shape
    assert (got - truth).norm() <= max(10 * (usual - truth).norm(), floor * truth.norm())


def in_float64(inputs):
    return {name: value.double() if value.is_floating_point() else value for name, value in inputs.items()}


def images(name, side):
    return lambda batch: {name: torch.randn(batch, 3, side, side)}


def sentences(batch):
    length = 5 + 3 * batch
    return {
        "input_ids": torch.randint(90, (batch, length)),
        "attention_mask": (torch.arange(length) < length - 2 * torch.arange(batch)[:, None]).long(),
    }


def settled(model, side):
    """With fresh statistics a deep network's activations fade, and its output no longer depends on its input."""
    for module in randomise(model).modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model(torch.randn(8, 3, side, side))
    return model


def small_mobilenet():
    model = torchvision.models.MobileNetV2(10, inverted_residual_setting=[[1, 8, 1, 1], [4, 16, 2, 2]])
    return settled(model, 24), images("x", 24), None


def small_bert():
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48}
    return transformers.BertModel(transformers.BertConfig(vocab_size=90, **sizes)), sentences, TEXT_AXES


def resnet_50():
    import transformers

    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return model, images("pixel_values", 64), None


def mobilenet_v2():
    return settled(torchvision.models.mobilenet_v2(), 64), images("x", 64), None


def minilm():
    import transformers

    return transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"), sentences, TEXT_AXES


@pytest.mark.parametrize(
    "build",
    [small_mobilenet, small_bert, *(pytest.param(big, marks=slow) for big in (resnet_50, mobilenet_v2, minilm))],
)
def test_inference_matches_pytorch(cpp, build):  # noqa: F811
    model, draw, axes = build()
    torch_weft.export(model, draw(2), cpp.folder / "model.safetensors", dynamic_axes=axes)
    cpp("load", "model.safetensors")
    exact = copy.deepcopy(model.eval()).double()
    for inputs in map(draw, (2, 1, 3)):
        with torch.no_grad():
            usual, truth = (
                {"output": y} if torch.is_tensor(y) else y for y in (model(**inputs), exact(**in_float64(inputs)))
            )
        got = cpp.run(**inputs)
        assert set(got) == set(truth)
        for name in got:
            assert_follows(got[name], usual[name], truth[name])


def losses(model, batches, rate):
    optimizer = torch.optim.SGD(model.train().parameters(), lr=rate, momentum=0.9)
    for x, labels in batches:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x.to(model.fc.weight.dtype)), labels)
        loss.backward()
        optimizer.step()
        yield loss.detach().double()


@pytest.mark.parametrize("blocks", [pytest.param(1, id="resnet_10"), pytest.param(2, id="resnet_18", marks=slow)])
def test_fine_tuning_follows_pytorch(cpp, blocks):  # noqa: F811
    side, rate = 32 * blocks, 1e-3
    model = settled(ResNet(BasicBlock, [blocks] * 4, 10), side).eval()
    for module in model.modules():
        module.momentum = 0.1
    exact = copy.deepcopy(model).double()
    torch_weft.export(model, torch.randn(1, 3, side, side), cpp.folder / "model.safetensors")
    cpp("load", "model.safetensors")
    unseen = torch.randn(2, 3, side, side)
    before = cpp.run(x=unseen)["output"]

    batches = [(torch.randn(8, 3, side, side), torch.randint(10, (8,)))] * (2 + blocks)
    got = []
    for x, labels in batches:
        cpp.give(x=x, labels=labels)
        got.append(cpp("step", rate)["loss"])
    usual, truth = (torch.stack(list(losses(twin, batches, rate))) for twin in (model, exact))
    # A ReLU whose input rounds to the other side of zero moves gradients far more than it moves values.
    assert_follows(torch.stack(got), usual, truth, floor=1e-3)
    assert got[-1] < 0.8 * got[0]

    # Inference must not use what it packed before the steps, and the saved file must hold the new weights.
    after = cpp.run(x=unseen)["output"]
    cpp("save", "model.safetensors")
    cpp("load", "model.safetensors")
    assert torch.equal(cpp.run()["output"], after) and (after - before).norm() > 0.1 * before.norm()
    with torch.no_grad():
        assert_follows(after, model.eval()(unseen), exact.eval()(unseen.double()), floor=1e-2)
        for twin in (model, exact):
            twin.load_state_dict(safetensors.torch.load_file(cpp.folder / "model.safetensors"))
        assert_follows(after, model(unseen), exact(unseen.double()))


@slow
def test_the_example_classifies_as_pytorch_does(tmp_path):
    from PIL import Image

    rows, columns = torch.meshgrid(torch.arange(224), torch.arange(224), indexing="ij")
    pixels = (((rows // 28 + columns // 28) % 2)[..., None] * torch.tensor([250, 230, 180])).to(torch.uint8)
    Image.fromarray(pixels.numpy()).save(tmp_path / "photo.png")
    script = ROOT / "examples" / "export_resnet.py"
    subprocess.run([sys.executable, script, tmp_path, tmp_path / "photo.png"], check=True)
    command = [BUILD / "examples" / "weft_example_classify", tmp_path, tmp_path / "photo.ppm"]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()

    model = resnet_50()[0]
    image = torchvision.transforms.functional.normalize(
        pixels.permute(2, 0, 1) / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    )
    with torch.no_grad():
        odds, classes = model(image[None]).logits[0].softmax(0).topk(5)
    shown = [line.split("%  ") for line in lines]
    assert [label for _, label in shown] == [model.config.id2label[index] for index in classes.tolist()]
    assert [float(percent) for percent, _ in shown] == pytest.approx((100 * odds).tolist(), abs=0.06)
