"""Rewrites the header of a GGUF file from ollama's converter as llama.cpp's would have written it."""

import re
from collections.abc import Mapping
from typing import Any

from tokenleap.backends.stored import StoredTensor
from tokenleap.checkpoints.config import Config

_ARCHITECTURES = {"gptoss": "gpt-oss", "glm4moelite": "deepseek2"}
_OTHER_MODALITIES = ("v.", "mm.", "a.", "model.vision_tower.")
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
# Parts of tensors' names, by the architecture that the file gives.
_TENSORS = {
    "gptoss": {r"attn_out\b": "attn_output", "attn_sinks$": "attn_sinks.weight", "ffn_norm": "post_attention_norm"},
    "gemma4": {r"ffn_gate_inp\.per_expert_scale": "ffn_down_exps.scale"},
    **{name: {"ssm_dt$": "ssm_dt.bias"} for name in ("qwen35", "qwen35moe")},
}
# For a file whose `tokenizer.ggml.pre` is missing or `default`.
_PRE_TOKENIZERS = {
    **{"gpt-oss": "gpt-4o", "mistral3": "tekken", "lfm2": "lfm2", "lfm2moe": "lfm2"},
    **dict.fromkeys(["qwen2", "qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"], "qwen2"),
    **dict.fromkeys(["qwen35", "qwen35moe"], "qwen35"),
}
_GEMMA3_TEMPLATE = r"""
{{- bos_token }}
{%- set system = messages[0].content ~ '\n\n' if messages[0].role == 'system' else '' %}
{%- for message in messages[1 if system else 0:] %}
  {{- '<start_of_turn>' ~ ('model' if message.role == 'assistant' else 'user') ~ '\n' }}
  {{- (system if loop.first else '') ~ message.content | trim ~ '<end_of_turn>\n' }}
{%- endfor %}
{{- '<start_of_turn>model\n' if add_generation_prompt }}"""


def translated(metadata: Config, tensors: Mapping[str, StoredTensor]) -> tuple[Config, dict[str, StoredTensor]]:
    """Any other file is left as it is."""
    given = metadata.text("general.architecture", "")
    architecture, own = _ARCHITECTURES.get(given, given), metadata.under(f"{given}.")
    values = {key: value for key, value in metadata.values.items() if not key.startswith(f"{given}.")}
    values |= {f"{architecture}.{key}": value for key, value in _own_keys(given, own, tensors).items()}
    if given != architecture:
        values["general.architecture"] = architecture
    values |= _text_keys(given, metadata)

    renamed = {}
    for name, tensor in tensors.items():
        for old, new in _TENSORS.get(given, {}).items():
            name = re.sub(old, new, name)
        if not name.startswith((*_OTHER_MODALITIES, "mtp.")):  # its MTP head is in transformers' layout, and unused
            renamed[name] = tensor
    if given == "lfm2" and "output_norm.weight" in renamed and "token_embd_norm.weight" not in renamed:
        renamed["token_embd_norm.weight"] = renamed.pop("output_norm.weight")
    return Config(values, metadata.origin), renamed


def _own_keys(given: str, own: Config, tensors: Mapping[str, StoredTensor]) -> dict[str, Any]:
    values = {_KEYS.get(key, key): value for key, value in own.values.items()}
    if given == "gptoss":
        values = {"rope.scaling.type": "yarn", "expert_feed_forward_length": own.get("feed_forward_length")} | values
    elif given == "gemma3" and _is_ollamas_gemma3(own, tensors):
        scaled = own.count("context_length", 1) >= 131072  # every size but the smallest two
        values = ({"rope.scaling.type": "linear", "rope.scaling.factor": 8.0} if scaled else {}) | values
        values = {"rope.freq_base": 1e6} | values | {"final_logit_softcapping": None}  # which the model does not have
    elif given.startswith("qwen35") and isinstance(own.get("attention.head_count_kv"), list):
        values["attention.head_count_kv"] = max(own.counts("attention.head_count_kv"), default=0)
    return values


def _is_ollamas_gemma3(own: Config, tensors: Mapping[str, StoredTensor]) -> bool:
    marks = ("mm.tokens_per_image", "rope.global.freq_base", "rope.local.freq_base")
    return any(key in own for key in marks) or any(name.startswith(_OTHER_MODALITIES) for name in tensors)


def _text_keys(given: str, metadata: Config) -> dict[str, Any]:
    tokenizer, values = metadata.under("tokenizer.ggml."), dict[str, Any]()
    if tokenizer.get("model") == "gpt2" and tokenizer.get("pre", "default") == "default":
        is_llama3 = given == "llama" and tokenizer.texts("tokens", [])[128009:128010] == ["<|eot_id|>"]
        pre = "llama-bpe" if is_llama3 else _PRE_TOKENIZERS.get(_ARCHITECTURES.get(given, given))
        values |= {"tokenizer.ggml.pre": pre} if pre else {}
    if given == "glm4moelite":
        values["tokenizer.ggml.pre"] = "glm4"
    if given == "gemma4" and tokenizer.get("model") == "llama" and "merges" in tokenizer:
        values["tokenizer.ggml.model"] = "gemma4"
    if given == "gemma3" and "tokenizer.chat_template" not in metadata and "add_padding_token" in tokenizer:
        values["tokenizer.chat_template"] = _GEMMA3_TEMPLATE
    return values
