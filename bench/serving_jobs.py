"""Pretrained language, embedding and speech models, called as their library's docs show."""

import abc
import inspect
from typing import Any

import torch
import transformers

import timing

PROMPT_TOKENS = 256
NEW_TOKENS = 64
# Plain English that every Python has.
TEXT = " ".join(" ".join(inspect.getdoc(module) or "" for module in (inspect, abc, torch, torch.autograd)).split())


class Job(abc.ABC):
    name: str
    loader: Any

    def __init__(self, dtype: torch.dtype) -> None:
        self.model = self.loader.from_pretrained(self.name, dtype=dtype).eval()

    @abc.abstractmethod
    def rates(self) -> dict[str, float]:
        """From one turn, by their units."""

    @abc.abstractmethod
    def result(self) -> torch.Tensor: ...

    @staticmethod
    def harm(got: torch.Tensor, want: torch.Tensor) -> float:
        """The mean Kullback-Leibler divergence of each next token's distribution, in nats."""
        got, want = got.float().log_softmax(-1), want.log_softmax(-1)
        return float((want.exp() * (want - got)).sum(-1).mean())

    def tokens(self, count: int) -> torch.Tensor:
        ids = transformers.AutoTokenizer.from_pretrained(self.name)(TEXT)["input_ids"]
        return torch.tensor(ids * (count // len(ids) + 1))[None, :count]

    def generating(self, inputs: torch.Tensor, count: int) -> float:
        settings = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
        return timing.seconds_for(lambda: self.model.generate(inputs, **settings))


class Chat(Job):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    loader = transformers.AutoModelForCausalLM

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.prompt = self.tokens(PROMPT_TOKENS)

    def rates(self) -> dict[str, float]:
        first, whole = self.generating(self.prompt, 1), self.generating(self.prompt, 1 + NEW_TOKENS)
        return {"prompt tokens": PROMPT_TOKENS / first, "new tokens": NEW_TOKENS / (whole - first)}

    def result(self) -> torch.Tensor:
        return self.model(self.prompt).logits


class Embed(Job):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    loader = transformers.AutoModel

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.batch = self.tokens(8 * 128).view(8, 128)

    def rates(self) -> dict[str, float]:
        return {"batches": 1 / min(timing.repeated(self.result, 3))}

    def result(self) -> torch.Tensor:
        return self.model(self.batch).last_hidden_state.mean(1)

    @staticmethod
    def harm(got: torch.Tensor, want: torch.Tensor) -> float:
        """The mean cosine distance."""
        return float(1 - torch.cosine_similarity(got.float(), want).mean())


class Speech(Job):
    name = "openai/whisper-tiny"
    loader = transformers.AutoModelForSpeechSeq2Seq

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        seconds = torch.arange(30 * 16000) / 16000
        sweep = torch.sin(300 * seconds**2).numpy()
        extract = transformers.AutoFeatureExtractor.from_pretrained(self.name)
        self.clip = extract(sweep, sampling_rate=16000, return_tensors="pt")["input_features"].to(dtype)
        self.transcript = self.tokens(NEW_TOKENS)

    def rates(self) -> dict[str, float]:
        return {"clips": 1 / self.generating(self.clip, NEW_TOKENS)}

    def result(self) -> torch.Tensor:
        return self.model(self.clip, decoder_input_ids=self.transcript).logits


JOBS: dict[str, type[Job]] = {"chat": Chat, "embed": Embed, "speech": Speech}
