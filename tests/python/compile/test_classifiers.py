"""Each family of torchvision's classifiers at small and odd sizes, where planning takes other turns than at 224."""

import pytest
import torch
import torchvision

from agreement import lasting_disagreements
from support import randomise, slow, weft

NO_STOCHASTIC_DEPTH = {"stochastic_depth_prob": 0}
# The name, its settings, and the shortest side that it takes.
FAMILIES = [
    ("alexnet", {}, 63),
    ("convnext_tiny", NO_STOCHASTIC_DEPTH, 32),
    ("densenet121", {}, 32),
    ("efficientnet_b0", NO_STOCHASTIC_DEPTH, 32),
    ("efficientnet_v2_s", NO_STOCHASTIC_DEPTH, 32),
    ("googlenet", {"aux_logits": False, "init_weights": True}, 32),
    ("inception_v3", {"aux_logits": False, "init_weights": False}, 80),
    ("mnasnet0_5", {}, 32),
    ("mobilenet_v2", {}, 32),
    ("mobilenet_v3_small", {}, 32),
    ("regnet_x_400mf", {}, 32),
    ("regnet_y_400mf", {}, 32),
    ("resnet18", {}, 32),
    ("resnext50_32x4d", {}, 32),
    ("shufflenet_v2_x0_5", {}, 32),
    ("squeezenet1_1", {}, 32),
    ("vgg11_bn", {}, 32),
]


def build(name, settings):
    model = randomise(torchvision.models.get_model(name, num_classes=10, **settings))
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0  # the runs that are compared would each draw their own masks
    return model


def assert_agrees(model, sizes, route, device="cpu"):
    # Of DenseNet's inputs at these sizes, four in five put some ReLU on the other side of its kink from float64.
    most_inputs = 24 if isinstance(model, torchvision.models.DenseNet) else 6
    assert lasting_disagreements(model, torch.randn(sizes), route, device, most_inputs=most_inputs) == []


def test_mobilenet_trains_on_small_images():
    assert_agrees(build("mobilenet_v2", {}), (2, 3, 64, 64), weft)


@slow
@pytest.mark.parametrize("route", ["train", "frozen", "device"])
@pytest.mark.parametrize(("name", "settings", "side"), FAMILIES, ids=[family[0] for family in FAMILIES])
def test_small_and_odd_sizes(name, settings, side, route, device):
    model = build(name, settings).train(route != "frozen")
    for sizes in ((2, 3, side + 32, side + 32), (5, 3, side + 1, side + 15)):
        torch.compiler.reset()
        if route == "device":
            assert_agrees(model, sizes, lambda model: model, device)
        else:
            assert_agrees(model, sizes, lambda model: weft(model, options={"freeze": route == "frozen"}))
