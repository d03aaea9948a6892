"""The models that the benchmarks run, with random weights and data, and one step of each."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

IMAGE_SIZE = 224
SEQUENCE_LENGTH = 128
PADDING = 0

# The batch size of each.
WORKLOADS = {
    "resnet18/train": 16,
    "resnet50/train": 8,
    "mobilenet_v2/train": 16,
    "distilgpt2/train": 4,
    "resnet18/infer": 16,
    "resnet50/infer": 1,
    "mobilenet_v2/infer": 1,
    "minilm/infer": 8,
}
LORA = "smollm2_lora/train"
LORA_TOKENS = (4, 512)


@dataclasses.dataclass
class Workload:
    model: torch.nn.Module
    inputs: torch.Tensor
    labels: torch.Tensor
    has_own_loss: bool = False


class _Padded(torch.nn.Module):
    """Gives a language model the mask of its padding, as a tokenizer would."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor) -> Any:
        return self.model(tokens, attention_mask=tokens != PADDING)


def load(name: str, batch: int | None = None) -> Workload:
    """`name` is MODEL/train or MODEL/infer.

    MODEL is distilgpt2, minilm, small_gpt2, small_resnet or a torchvision classifier.
    """
    model_name, _, mode = name.partition("/")
    if mode not in ("train", "infer"):
        raise SystemExit(f"got {name!r}, expected MODEL/train or MODEL/infer, such as {', '.join(WORKLOADS)}")
    batch = batch or WORKLOADS.get(name, 8)
    torch.manual_seed(0)
    if name == LORA:
        return _lora()
    if model_name == "small_gpt2":
        workload = _small_gpt2(batch)
    else:
        workload = (_text if model_name in ("distilgpt2", "minilm") else _vision)(model_name, batch)
    workload.model.train(mode == "train")
    return workload


def _vision(name: str, batch: int) -> Workload:
    import torchvision

    if name == "small_resnet":
        return Workload(_small_resnet(), torch.randn(batch, 3, 16, 16), torch.randint(10, (batch,)))
    images = torch.randn(batch, 3, IMAGE_SIZE, IMAGE_SIZE)
    return Workload(torchvision.models.get_model(name), images, torch.randint(1000, (batch,)))


def _small_resnet() -> torch.nn.Module:
    """Each kind of layer that ResNet-18 has, for devices on which that is too slow."""
    from torchvision.models.resnet import BasicBlock

    nn = torch.nn
    stem = [nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    shortcut = nn.Sequential(nn.Conv2d(8, 16, 1, 2, bias=False), nn.BatchNorm2d(16))
    blocks = [BasicBlock(8, 8), BasicBlock(8, 16, 2, shortcut)]
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))


def _text(name: str, batch: int) -> Workload:
    import transformers

    if name == "distilgpt2":
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False))
    else:
        config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
        model = transformers.BertForSequenceClassification(config)
    tokens = torch.randint(model.config.vocab_size, (batch, SEQUENCE_LENGTH))
    return Workload(model, tokens, tokens.flatten() if name == "distilgpt2" else tokens[:, 0] % 2)


def _small_gpt2(batch: int) -> Workload:
    """Each kind of layer that DistilGPT-2 has, with its dropout, on padded texts of several lengths."""
    import transformers

    words, length = 64, 16
    sizes = {"vocab_size": words, "n_positions": length, "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None, use_cache=False)
    is_padding = torch.arange(length) >= torch.linspace(length, length // 2, batch)[:, None]
    tokens = torch.randint(PADDING + 1, words, (batch, length)).masked_fill(is_padding, PADDING)
    return Workload(_Padded(transformers.GPT2LMHeadModel(config)), tokens, tokens.flatten())


def _lora() -> Workload:
    import peft
    import transformers

    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=True, use_cache=False)
    adapters = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), adapters)
    tokens = torch.randint(config.vocab_size, LORA_TOKENS)
    return Workload(model.train(), tokens, tokens, has_own_loss=True)


def device_named(name: str) -> torch.device:
    if name.startswith("weft"):
        import torch_weft

        torch_weft.device()
    return torch.device(name)


def as_run_by(contender: str, model: torch.nn.Module) -> Callable[..., Any]:
    if contender == "weft":
        return torch.compile(model, backend="weft", options={"freeze": not model.training})
    if contender == "weft-optimize":
        import torch_weft

        return torch_weft.optimize(model, freeze=not model.training)
    if contender == "inductor":
        from torch._inductor import config

        config.freezing = not model.training
        return torch.compile(model)
    return model


def make_step(
    workload: Workload, contender: str, learning_rate: float = 1e-4, device: str | None = None, updates: bool = True
) -> Callable[[], torch.Tensor]:
    """A training step with SGD that gives its loss, or an inference call on frozen weights that gives its logits."""
    place = device_named(device or ("weft" if contender == "weft-device" else "cpu"))
    model, inputs, labels = workload.model.to(place), workload.inputs.to(place), workload.labels.to(place)
    if contender in ("eager-channels-last", "inductor") and inputs.dim() == 4:
        model = model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        inputs = inputs.contiguous(memory_format=torch.channels_last)
    run = as_run_by(contender, model)
    optimizer = torch.optim.SGD(model.parameters(), lr=learning_rate)

    def logits() -> torch.Tensor:
        output = run(inputs)
        return getattr(output, "logits", output)

    def train() -> torch.Tensor:
        optimizer.zero_grad()
        if workload.has_own_loss:
            loss = run(input_ids=inputs, labels=labels).loss
        else:
            loss = F.cross_entropy(logits().flatten(0, -2), labels)
        loss.backward()
        if updates:
            optimizer.step()
        return loss.detach()

    step = train if model.training else torch.no_grad()(logits)
    # The copy waits for a device's queued work.
    return lambda: step().cpu()


def peak_megabytes() -> int:
    """The most memory that this process has had resident. getrusage would count its parent's too."""
    with open("/proc/self/status") as status:
        fields = dict(line.split(":", 1) for line in status)
    return int(fields["VmHWM"].split()[0]) // 1024
