"""Hugging Face models of several families, as they are written."""

import copy

import pytest
import torch
import transformers as T

import torch_weft
from support import assert_close
from support.optimized import plans, refusals, traces, twin

pytestmark = pytest.mark.usefixtures("no_grad")
TINY = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "pad_token_id": 0}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2}
FAMILIES = {
    "llama": lambda: T.LlamaForCausalLM(T.LlamaConfig(**TINY)),
    "llama with plain attention": lambda: T.LlamaForCausalLM(T.LlamaConfig(**TINY, attn_implementation="eager")),
    "qwen": lambda: T.Qwen3ForCausalLM(T.Qwen3Config(**TINY)),
    "gemma": lambda: T.Gemma3ForCausalLM(
        T.Gemma3TextConfig(**TINY, sliding_window=18, layer_types=["sliding_attention", "full_attention"])
    ),
    "gpt2": lambda: T.GPT2LMHeadModel(T.GPT2Config(vocab_size=96, n_embd=32, n_layer=2, n_head=4, pad_token_id=0)),
    "t5": lambda: T.T5ForConditionalGeneration(
        T.T5Config(vocab_size=96, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, decoder_start_token_id=0)
    ),
}


def answer(model, ids, count=12, **settings):
    torch.manual_seed(1)
    settings |= {"min_new_tokens": count, "max_new_tokens": count, "output_logits": True}
    return model.generate(ids, attention_mask=(ids != 0).long(), return_dict_in_generate=True, **settings)


def expect_same_answer(model, plain, ids, **settings):
    got, want = (answer(each, ids, **settings) for each in (model, plain))
    assert_close(got.logits, want.logits)
    assert got.sequences.equal(want.sequences)
    return got, want


def prompt(batch, length):
    ids = torch.randint(3, 96, (batch, length))
    ids[1:, :2] = 0
    return ids


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_generation_needs_no_plan_for_each_token(family, batch):
    plain = FAMILIES[family]().eval()
    model = twin(plain, freeze=True)
    for length in (9, 13, 10):
        before = plans()
        expect_same_answer(model, plain, prompt(batch, length))
    assert not refusals(model) and plans() - before <= 2 and plans() <= 12
    assert torch_weft.stats()["layout_copies"] == 0


@pytest.mark.parametrize(
    "settings",
    [{"do_sample": True}, {"num_beams": 3}, {"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 3}],
    ids=str,
)
def test_ways_to_decode(settings):
    plain = FAMILIES["llama"]().eval()
    model = twin(plain)
    for length in (9, 14):
        expect_same_answer(model, plain, prompt(1 if "prompt_lookup_num_tokens" in settings else 2, length), **settings)
    assert not refusals(model) and plans() <= 8 and torch_weft.stats()["layout_copies"] == 0


def test_a_conversation_needs_a_handful_of_plans():
    plain = FAMILIES["llama"]().eval()
    model, ids, caches = twin(plain, freeze=True), prompt(1, 0), [T.DynamicCache(), T.DynamicCache()]
    for turn in range(16):
        ids = torch.cat([ids, prompt(1, 17 + turn * 7 % 40)], 1)
        got, want = (
            answer(each, ids, 4, past_key_values=cache) for each, cache in zip((model, plain), caches, strict=True)
        )
        assert_close(got.logits, want.logits)
        ids = want.sequences
    assert_close(caches[0].layers[1].keys, caches[1].layers[1].keys)
    assert ids.shape[1] > 512 and plans() <= 8 and traces(model) <= 4


def test_a_prefix_is_used_twice():
    plain = FAMILIES["llama"]().eval()
    model, ids = twin(plain), prompt(1, 12)
    cache = model(ids[:, 8:10], past_key_values=model(ids[:, :8]).past_key_values).past_key_values
    for branch in (copy.deepcopy(cache), cache):
        ids[:, 10:] = prompt(1, 2)
        assert_close(model(ids[:, 10:], past_key_values=branch).logits, plain(ids).logits[:, 10:])


def test_hidden_states_and_a_loss():
    plain = FAMILIES["llama"]().eval()
    model, ids = twin(plain), prompt(2, 9)
    for _ in range(2):
        got, want = (each(ids, labels=ids, output_hidden_states=True) for each in (model, plain))
        assert_close((got.loss, got.hidden_states), (want.loss, want.hidden_states))


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_quantised_models(family, quantize, tmp_path):
    model, ids = twin(FAMILIES[family]().eval(), quantize=quantize), prompt(2, 9)
    got = answer(model, ids)
    matrices = [weight for weight in model.parameters() if weight.dim() == 2 and min(weight.shape) >= 16]
    assert {weight.bits for weight in matrices} == {8, int(quantize[3:])} and not refusals(model)
    for length in (10, 11, 12, 13):
        before = plans()
        answer(model, prompt(1, length), 2)
    assert plans() == before
    model.save_pretrained(tmp_path)
    want = answer(type(model).from_pretrained(tmp_path), ids).logits[0]
    assert (got.logits[0] - want).norm() < 0.05 * want.norm()


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_an_exported_model_keeps_its_cache(quantize, tmp_path):
    model, ids = twin(FAMILIES["llama"]().eval(), quantize=quantize), prompt(1, 12)
    cache = T.StaticCache(model.config, max_cache_len=40)
    inputs = {"input_ids": ids, "past_key_values": cache}
    with pytest.raises(NotImplementedError, match="call the model once before"):
        torch_weft.export(model, inputs, tmp_path / "model", dynamic_axes={}, training=False)
    want = model(**inputs).logits
    cache.reset()
    torch_weft.export(model, inputs, tmp_path / "model", dynamic_axes={"input_ids": {1: "length"}}, training=False)
    stored = torch_weft.load(tmp_path / "model")
    for _ in range(2):
        got = torch.cat([stored(part)["logits"] for part in ids.split([5, 1, 1, 5], 1)], 1)
        assert (got - want).norm() < (0.02 if quantize else 1e-5) * want.norm()
        stored.reset()
    assert torch_weft.stats()["layout_copies"] == 0
