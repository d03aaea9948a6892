"""`library_jobs.py JOB FOLDER` trains with one library by each route, and holds the results to plain PyTorch's.

Registering the device changes a process for good. So plain PyTorch goes first, and once more at the end.
"""

import os
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import torch_weft

TINY = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}


def adopt(model, route):
    if route == "device":
        return model.to(torch_weft.device())
    return torch_weft.optimize(model) if route == "optimize" else model


def perceptron():
    return nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4))


def batches():
    return torch.utils.data.DataLoader(torch.randn(12, 4), 4)


def trainer(route, folder):
    """With peft, whose adapter is saved, and loaded both to resume and into a new model."""
    import peft
    import transformers as T

    def llama():
        torch.manual_seed(0)
        return T.LlamaForCausalLM(T.LlamaConfig(**TINY))

    def trained(**settings):
        model = adopt(peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM")), route)
        options = {"max_steps": 3, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 0.1}
        arguments = T.TrainingArguments(folder, optim="sgd", report_to=[], **options)
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(50, (8, 6))]
        T.Trainer(model, arguments, train_dataset=rows).train(**settings)
        return model

    whole, resumed = trained(), trained(resume_from_checkpoint=str(folder / "checkpoint-2"))
    loaded = peft.PeftModel.from_pretrained(adopt(llama(), route), folder / "checkpoint-3")
    for other in (resumed, loaded):
        torch.testing.assert_close(list(other.parameters()), list(whole.parameters()))
    return whole.parameters()


def accelerate(route, folder):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(cpu=route != "device", gradient_accumulation_steps=2)
    model = adopt(perceptron(), route)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1, 0.9), batches())
    for x in loader:
        with accelerator.accumulate(model):
            accelerator.backward(F.mse_loss(model(x), x))
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state(folder)
    nn.init.zeros_(model[0].weight)
    accelerator.load_state(folder)
    return model.parameters()


def lightning(route, folder):
    import lightning as L

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = perceptron() if route == "device" else adopt(perceptron(), route)

        def training_step(self, x, _):
            y = self.layers(x)
            assert y.is_cpu == (route != "device")
            assert (y.dtype == torch.bfloat16) == (self.trainer.precision == "bf16-mixed")
            return F.mse_loss(y, x)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, 0.9)

    options = {"accelerator": "weft" if route == "device" else "cpu", "logger": False, "default_root_dir": folder}
    model, loader = Model(), batches()
    first = L.Trainer(max_epochs=1, **options)
    first.fit(model, loader)
    L.Trainer(max_epochs=2, **options).fit(model, loader, ckpt_path=first.checkpoint_callback.best_model_path)
    L.Trainer(max_epochs=1, precision="bf16-mixed", **options).fit(Model(), loader)
    return model.parameters()


def fabric(route, _):
    from lightning import Fabric

    helper = Fabric(accelerator="weft" if route == "device" else "cpu")
    model = perceptron() if route == "device" else adopt(perceptron(), route)
    model, optimizer = helper.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    for x in helper.setup_dataloaders(batches()):
        helper.backward(F.mse_loss(model(x), x))
        optimizer.step()
    return model.parameters()


def sentence_transformers(route, folder):
    import transformers as T
    from sentence_transformers import SentenceTransformer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "warp", "and", "weft"]
    T.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(folder)
    T.BertModel(T.BertConfig(**TINY)).save_pretrained(folder)
    model = adopt(SentenceTransformer(str(folder), device="cpu"), route)
    sentences = ["warp and weft", "weft", "and warp and weft and warp"]
    embeddings = model.encode(sentences, batch_size=2, convert_to_tensor=True)
    features = model.preprocess(sentences)
    features = {name: x.to(model.device) if torch.is_tensor(x) else x for name, x in features.items()}
    model(features)["sentence_embedding"].sin().sum().backward()
    return [embeddings, *(weight.grad for weight in model.parameters() if weight.grad is not None)]


def diffusers(route, _):
    import diffusers as D

    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
    model = D.UNet2DModel(8, block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4, **blocks)
    model, schedule = adopt(model, route), D.DDIMScheduler()
    images, noise = torch.randn(2, 2, 3, 8, 8).to(model.device)
    steps = torch.tensor([10, 500], device=model.device)
    F.mse_loss(model(schedule.add_noise(images, noise, steps), steps).sample, noise).backward()
    pipeline = D.DDIMPipeline(model.eval(), schedule)
    drawn = pipeline(generator=torch.Generator().manual_seed(0), num_inference_steps=2, output_type="np").images
    return [torch.from_numpy(drawn) / 100, *(weight.grad for weight in model.parameters())]


def fsdp(route, _):
    """Under torchrun."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    model, place = adopt(perceptron(), route), "weft" if route == "device" else "cpu"
    mesh = init_device_mesh(place, (torch.distributed.get_world_size(),))
    for part in (model[0], model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in batches():
        x = (x + torch.distributed.get_rank()).to(place)
        F.mse_loss(model(x), x).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [weight.full_tensor() for weight in model.parameters()]


def main(job, folder):
    os.environ["WEFT_FALLBACK"] = "error"
    want = None
    for route in ("plain", "optimize", "device", "plain beside the device"):
        if route == "device":
            torch_weft.device()
        torch.manual_seed(0)
        torch_weft.reset_stats()
        got = [x.detach().cpu() for x in globals()[job](route, Path(folder, route))]
        want = want or got
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5, msg=lambda text, route=route: f"{route}: {text}")
        assert (torch_weft.stats()["plans_built"] + torch_weft.stats()["plan_hits"] > 0) == (
            not route.startswith("plain")
        ), route


if __name__ == "__main__":
    main(*sys.argv[1:])
    if torch.distributed.is_initialized():
        # DTensor's caches keep the group, and a thread of gloo's that runs while Python exits aborts the process.
        torch.distributed.barrier()
        os._exit(0)
