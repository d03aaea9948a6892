"""Whole models, held to float64 by how far eager's own float32 is from it."""

import pytest
import torch
import torchvision
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

from agreement import disagreements
from support import assert_close, randomise, slow, weft


def images(size):
    return torch.randn(4, 3, size, size)


def small_mobilenet():
    stages = [[1, 8, 1, 1], [4, 16, 2, 2]]
    return torchvision.models.MobileNetV2(10, inverted_residual_setting=stages, dropout=0), images(24)


def small_gpt():
    import transformers

    no_dropout = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    config = transformers.GPT2Config(vocab_size=90, n_embd=32, n_layer=2, n_head=4, use_cache=False, **no_dropout)
    return transformers.GPT2LMHeadModel(config), torch.randint(90, (3, 13))


def small_bert():
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    config = transformers.BertConfig(vocab_size=90, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    return transformers.BertForSequenceClassification(config), torch.randint(90, (3, 13))


MODELS = [
    pytest.param(lambda: (ResNet(BasicBlock, [1, 1, 1, 1], 10), images(64)), id="resnet"),
    pytest.param(small_mobilenet, id="mobilenet"),
    pytest.param(small_gpt, id="gpt"),
    pytest.param(small_bert, id="bert", marks=slow),
    pytest.param(lambda: (ResNet(Bottleneck, [2, 1, 1, 1], 10), images(64)), id="bottleneck_resnet", marks=slow),
    pytest.param(lambda: (torchvision.models.mobilenet_v3_small(dropout=0), images(64)), id="mobilenet_v3", marks=slow),
    pytest.param(lambda: (torchvision.models.shufflenet_v2_x0_5(), images(64)), id="shufflenet", marks=slow),
]


@pytest.mark.parametrize("mode", ["train", "frozen", pytest.param("infer", marks=slow)])
@pytest.mark.parametrize("build", MODELS)
def test_one_step(build, mode):
    model, x = build()
    randomise(model).train(mode == "train")
    assert disagreements(model, x, lambda model: weft(model, options={"freeze": mode == "frozen"})) == []


def test_a_training_loop_with_a_graph_break_and_a_compiled_optimizer():
    def train(wrap):
        torch.manual_seed(0)
        first, second = torch.nn.Linear(6, 16), torch.nn.Linear(16, 3)
        optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.2, momentum=0.9)
        x, labels = torch.randn(32, 6), torch.randint(3, (32,))

        @wrap
        def iterate():
            hidden = first(x).tanh()
            torch._dynamo.graph_break()
            loss = torch.nn.functional.cross_entropy(second(hidden), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return [iterate() for _ in range(8)]

    losses = train(lambda function: weft(function, fullgraph=False))
    assert_close(losses, train(lambda function: function))
    assert losses[-1] < losses[0]
