"""The Llama family against transformers."""

import numpy as np
import pytest
import torch
import transformers
from support import tiny
from support.gguf_files import convert_llama
from support.passes import logits_of

from tokenleap import Engine, Sampling, load_model

TOKENS = tiny.some_tokens(150)
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "attention biases": {"attention_bias": True},
    "odd sizes": {"head_dim": 24, "intermediate_size": 50, "num_key_value_heads": 1},
    "linear": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
    "llama3": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5000.0, **LLAMA3}},
    "yarn": {
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 4.0,
            "rope_theta": 1e3,
            "original_max_position_embeddings": 256,
        }
    },
}
# The half-precision cache is the only rounding that the reference lacks.
TOLERANCE = 0.02


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_from_safetensors(tmp_path, variant):
    reference = tiny.llama(**VARIANTS[variant])
    model = load_model(tiny.save_model(tmp_path, reference), quant="none")
    np.testing.assert_allclose(logits_of(model, TOKENS), tiny.reference_logits(reference, TOKENS), atol=TOLERANCE)


@pytest.mark.parametrize("variant", ["plain", "tied", "attention biases"])
def test_gguf_gives_the_same_bits_as_safetensors(tmp_path, variant):
    folder = tiny.save_model(tmp_path / "model", tiny.llama(**VARIANTS[variant]))
    path = convert_llama(folder, tmp_path / "model.gguf")
    for quant in ("none", "q4_0"):
        np.testing.assert_array_equal(
            *(logits_of(load_model(source, quant=quant), TOKENS) for source in (path, folder))
        )


def test_shards_in_bfloat16_with_an_older_config(tmp_path):
    reference = tiny.llama(**VARIANTS["llama3"])
    tiny.save_model(tmp_path, tiny.llama(**VARIANTS["llama3"]).to(torch.bfloat16), max_shard_size="40KB")
    tiny.edit_config(tmp_path, rope_parameters=None, rope_theta=5000.0, rope_scaling={"type": "llama3", **LLAMA3})
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    reference.load_state_dict({name: tensor.bfloat16() for name, tensor in reference.state_dict().items()})
    ours = logits_of(load_model(tmp_path, quant="none"), TOKENS)
    np.testing.assert_allclose(ours, tiny.reference_logits(reference, TOKENS), atol=TOLERANCE)


@pytest.fixture(scope="module")
def smollm_reference(smollm_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm_folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm_folder, dtype=torch.float32)
    messages = [{"role": "user", "content": "Why is the sky blue? Answer in one paragraph."}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    tokens = model.generate(**prompt, max_new_tokens=24, do_sample=False)[0].tolist()
    return messages, tokens, tiny.reference_logits(model, tokens)


@pytest.mark.slow
@pytest.mark.parametrize("as_gguf", [False, True])
def test_smollm_matches_transformers(smollm_folder, smollm_reference, tmp_path, as_gguf):
    messages, tokens, expected = smollm_reference
    source = convert_llama(smollm_folder, tmp_path / "m.gguf", "BF16", "smollm") if as_gguf else tiny.SMOLLM
    model = load_model(source, quant="none")
    np.testing.assert_allclose(logits_of(model, tokens, threads=2), expected, atol=0.05)
    result = Engine(model).generate(messages, max_tokens=24, sampling=Sampling(temperature=0))
    for ours, theirs, logits in zip(result.tokens, tokens[-24:], expected[-25:-1], strict=True):
        if ours != theirs:  # allowed only at a near tie, after which the two texts cannot be compared
            assert logits[theirs] - logits[ours] < 2 * 0.05
            break


@pytest.mark.slow
@pytest.mark.parametrize(("quant", "max_kl"), [("q8_0", 0.01), ("q4_0", 0.35)])
def test_quantised_smollm_stays_close(smollm_reference, quant, max_kl):
    _, tokens, expected = smollm_reference
    ours = torch.tensor(logits_of(load_model(tiny.SMOLLM, quant=quant), tokens, threads=2)).log_softmax(-1)
    theirs = torch.tensor(expected).log_softmax(-1)
    assert (theirs.exp() * (theirs - ours)).sum(-1).mean() < max_kl
