"""Exports SmolLM2 in 8 bits with its key-value cache, and prints a question's token ids for continue_tokens.cpp."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import torch_weft

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
if len(sys.argv) < 2:
    sys.exit("usage: export_chat.py MODEL.safetensors [QUESTION...]")
model = torch_weft.optimize(AutoModelForCausalLM.from_pretrained(NAME), quantize="int8")
chat = [{"role": "user", "content": " ".join(sys.argv[2:]) or "What is the capital of France?"}]
ids = AutoTokenizer.from_pretrained(NAME).apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

cache = StaticCache(model.config, max_cache_len=1024)
inputs = {"input_ids": ids["input_ids"], "past_key_values": cache, "logits_to_keep": 1}
with torch.no_grad():
    model(**inputs)  # the cache makes its tensors in its first call
cache.reset()
torch_weft.export(model, inputs, sys.argv[1], dynamic_axes={"input_ids": {1: "length"}}, training=False)
print(*ids["input_ids"][0].tolist())
