"""Hugging Face's Trainer picks its device from a closed list, while accelerate, under it, takes any accelerator."""

import functools
from pathlib import Path
from typing import Any

import torch

from .. import module as weft

_RANDOM_STATE = "weft_rng_state.pth"


def adapt(module: Any) -> None:
    trainer = module.Trainer
    set_up, save, load = trainer.create_accelerator_and_postprocess, trainer._save_rng_state, trainer._load_rng_state

    @functools.wraps(set_up)
    def follow_the_model(self: Any) -> None:
        device, state = self.args.device, self.args.distributed_state
        if state is not None and state.device.type == "weft":
            places = {parameter.device for parameter in self.model.parameters()} if self.model is not None else set()
            device = next((place for place in places if place.type == "weft"), device)
            state.device = vars(self.args)["_setup_devices"] = device
        set_up(self)

    @functools.wraps(save)
    def save_random_state(self: Any, output_dir: str) -> None:
        save(self, output_dir)
        if self.args.device.type == "weft":
            torch.save(weft.get_rng_state(self.args.device), Path(output_dir, _RANDOM_STATE))

    @functools.wraps(load)
    def load_random_state(self: Any, checkpoint: str | None) -> None:
        load(self, checkpoint)
        if self.args.device.type == "weft" and checkpoint and (file := Path(checkpoint, _RANDOM_STATE)).is_file():
            weft.set_rng_state(torch.load(file, weights_only=True), self.args.device)

    trainer.create_accelerator_and_postprocess = follow_the_model
    trainer._save_rng_state, trainer._load_rng_state = save_random_state, load_random_state
