"""Continues a text with GPT-2, in 8 bits."""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_weft

NAME = "openai-community/gpt2"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = torch_weft.optimize(AutoModelForCausalLM.from_pretrained(NAME), quantize="int8")

prompt = tokenizer(" ".join(sys.argv[1:]) or "The capital of France is", return_tensors="pt")
tokens = model.generate(**prompt, max_new_tokens=20, do_sample=False, pad_token_id=tokenizer.eos_token_id)
print(tokenizer.decode(tokens[0]))
