"""Writes GGUF files with the `gguf` package's writer, names and quantisers."""

import json

import gguf
import numpy as np
from safetensors.torch import load_file

Type = gguf.GGMLQuantizationType
FORMATS = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"]
_IQ = ["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
FORMATS += ["Q2_K", "Q3_K", *_IQ]
# Where a block keeps its half-precision scales.
SCALES = {
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "IQ4_NL": (0,),
    **dict.fromkeys(["IQ4_XS", *_IQ], (0,)),
}


def encode(values, kind, seed=0):
    """The bytes of `values` as `kind`. For types that the package cannot write: random blocks of the same magnitude."""
    if kind not in SCALES:
        return gguf.quantize(values, Type[kind]).view(np.uint8).reshape(*values.shape[:-1], -1)
    rng = np.random.default_rng(seed)
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = rng.integers(0, 256, (values.size // block_values, block_bytes), np.uint8)
    scales = rng.uniform(0.5, 1, (len(blocks), len(SCALES[kind])))
    scales[:, 1:] *= {"Q4_K": 7.5, "Q5_K": 15.5}.get(kind, 1.5)  # a base that centres the weights
    for _ in range(2):
        for index, at in enumerate(SCALES[kind]):
            blocks[:, at : at + 2] = scales[:, index : index + 1].astype(np.float16).view(np.uint8)
        scales *= values.std() / gguf.dequantize(blocks, Type[kind]).std()
    return blocks.reshape(*values.shape[:-1], -1)


def write(path, architecture, metadata, tensors, kind="F32"):
    """Matrices are stored as `kind` where their width allows it."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        is_count = type(value) is int and 0 <= value < 2**32  # which llama.cpp wants unsigned
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value))
    for seed, (name, values) in enumerate(tensors.items()):
        if (
            values.ndim > 1
            and values.dtype == np.float32
            and values.shape[-1] % gguf.GGML_QUANT_SIZES[Type[kind]][0] == 0
        ):
            writer.add_tensor(name, encode(values, kind, seed), raw_dtype=Type[kind])
        else:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def tokenizer_metadata(folder, pre="gpt-2"):
    spec = json.loads((folder / "tokenizer.json").read_text())
    config = json.loads((folder / "tokenizer_config.json").read_text())
    added = {entry["content"]: entry for entry in spec["added_tokens"]}
    ids = spec["model"]["vocab"] | {text: entry["id"] for text, entry in added.items()}
    tokens = sorted(ids, key=ids.get)
    metadata = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [(3 if added[t]["special"] else 4) if t in added else 1 for t in tokens],
        "tokenizer.ggml.merges": [m if isinstance(m, str) else " ".join(m) for m in spec["model"]["merges"]],
        "tokenizer.chat_template": config["chat_template"],
    }
    return metadata | {
        f"tokenizer.ggml.{r}_token_id": ids[config[f"{r}_token"]] for r in ("bos", "eos") if f"{r}_token" in config
    }


def convert_llama(folder, path, kind="F32", pre="gpt-2", **extra):
    config = json.loads((folder / "config.json").read_text())
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        values = tensor.float().numpy()
        if "q_proj" in name or "k_proj" in name:  # in a head, row 2i is the original's i and row 2i + 1 its i + half
            half = head_dim // 2
            values = values[[row - row % head_dim + row % head_dim // 2 + row % 2 * half for row in range(len(values))]]
        tensors[names.get_name(name, try_suffixes=(".weight", ".bias"))] = values
    metadata = {
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.block_count": config["num_hidden_layers"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "llama.rope.freq_base": float(config.get("rope_parameters", config)["rope_theta"]),
        "llama.rope.dimension_count": head_dim,
    }
    return write(path, "llama", metadata | tokenizer_metadata(folder, pre) | extra, tensors, kind)
