"""BERT and its kin. RoBERTa and XLM-RoBERTa shift the positions; nomic-bert has rotary ones, and a gated MLP."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from tokenleap.backends.interface import EncoderOps, Tensor
from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.config import Config
from tokenleap.models import layouts
from tokenleap.models.encoders.network import Texts
from tokenleap.models.encoders.outliers import LargeChannels, SplitLinear
from tokenleap.models.layers import Linear, Sizes
from tokenleap.models.parameters import Parameters
from tokenleap.models.rope import Rope, Rotation, rope_config

_ACTIVATIONS = {"gelu": "gelu_erf", "gelu_new": "gelu", "gelu_pytorch_tanh": "gelu", "silu": "silu", "swiglu": "silu"}
# The standard names are those of transformers' nomic-bert, and for a reranker's head those of its BERT.
_NAMES = {
    **{"encoder.layer": "layers", "encoder.layers": "layers", "gamma": "weight", "beta": "bias"},
    **{f"attention.self.{name}": f"self_attn.{name[0]}_proj" for name in ("query", "key", "value")},
    **{"attention.output.dense": "self_attn.o_proj", "attention.output.LayerNorm": "post_attention_layernorm"},
    **{"intermediate.dense": "mlp.up_proj", "output.dense": "mlp.down_proj", "output.LayerNorm": "post_mlp_layernorm"},
    **{"classifier.dense": "pooler.dense", "classifier.out_proj": "classifier"},
    **{"emb_ln": "embeddings.LayerNorm", "attn.Wqkv": "self_attn.qkv_proj", "attn.out_proj": "self_attn.o_proj"},
    **{"fc11": "up_proj", "fc12": "gate_proj", "fc2": "down_proj"},
    **{"norm1": "post_attention_layernorm", "norm2": "post_mlp_layernorm"},
}
_GGUF_NAMES = {
    **{"token_embd": "embeddings.word_embeddings", "token_embd_norm": "embeddings.LayerNorm"},
    **{"position_embd": "embeddings.position_embeddings", "token_types": "embeddings.token_type_embeddings"},
    **{"cls": "pooler.dense", "cls.output": "classifier"},
}
_GGUF_LAYER_NAMES = {"attn_output_norm": "post_attention_layernorm", "layer_output_norm": "post_mlp_layernorm"}
# Nomic's own code has GPT-2's names for the config's keys.
_NOMIC_KEYS = {
    **{"n_embd": "hidden_size", "n_layer": "num_hidden_layers", "n_head": "num_attention_heads"},
    **{"n_inner": "intermediate_size", "n_positions": "max_position_embeddings", "rotary_emb_base": "rope_theta"},
    **{"layer_norm_epsilon": "layer_norm_eps", "activation_function": "hidden_act"},
    "rotary_emb_fraction": "partial_rotary_factor",
}


@dataclass(frozen=True)
class BertConfig:
    vocab_size: int
    intermediate_size: int
    max_position_embeddings: int = 512
    layer_norm_eps: float = 1e-12
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    # Only nomic-bert has the keys below.
    causal: Literal[False] = False
    prenorm: Literal[False] = False
    parallel_block: Literal[False] = False
    use_rms_norm: Literal[False] = False
    rotary_emb_interleaved: Literal[False] = False
    moe_every_n_layers: Literal[0] = 0

    def check(self, config: Config) -> None:
        if "rotary_emb_scale_base" in config:
            config.refuse("rotary_emb_scale_base", "it is not supported")


class LayerNorm:
    def __init__(self, params: Parameters, sizes: Sizes) -> None:
        self.weight, self.bias = params.vector("weight", sizes.hidden), params.vector("bias", sizes.hidden)
        self.epsilon = sizes.epsilon

    def __call__(self, ops: EncoderOps, x: Tensor, plus: Tensor | None = None) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.epsilon, plus)


class BertLayer:
    """A post-norm layer: x = norm(x + attention(x)), then x = norm(x + mlp(x)). [rows, hidden] in and out."""

    def __init__(self, params: Parameters, sizes: Sizes, width: int, gated: bool, channels: LargeChannels) -> None:
        self.sizes, hidden, heads = sizes, sizes.hidden, sizes.heads * sizes.head_dim
        self.channels = channels  # Queries and keys gain nothing by them.
        self.q, self.k = (Linear(params / f"self_attn.{name}_proj", heads, hidden) for name in "qk")
        self.v = SplitLinear(params / "self_attn.v_proj", heads, hidden, channels)
        self.o = Linear(params / "self_attn.o_proj", hidden, heads)
        self.attention_norm = LayerNorm(params / "post_attention_layernorm", sizes)
        self.gate = SplitLinear(params / "mlp.gate_proj", width, hidden, channels) if gated else None
        self.up = SplitLinear(params / "mlp.up_proj", width, hidden, channels)
        self.down = Linear(params / "mlp.down_proj", hidden, width)
        self.mlp_norm = LayerNorm(params / "post_mlp_layernorm", sizes)

    def __call__(
        self, ops: EncoderOps, x: Tensor, lengths: Tensor, rotation: Rotation | None, wanted: Tensor | None
    ) -> Tensor:
        """With `wanted`, only those rows go on after attention."""
        head_dim, activation = self.sizes.head_dim, self.sizes.activation
        q, k, v = self.q(ops, x), self.k(ops, x), self.v(ops, self.channels.split(ops, x))
        if rotation:
            q, k = rotation.of_queries(ops, q, head_dim), rotation.of_keys(ops, k, head_dim)
        mixed = ops.uncached_attention(q, k, v, lengths, head_dim, head_dim**-0.5)
        if wanted is not None:
            x, mixed = ops.gather(x, wanted), ops.gather(mixed, wanted)
        x = self.attention_norm(ops, self.o(ops, mixed), x)
        split = self.channels.split(ops, x)
        up = self.up(ops, split)
        inner = ops.activate(self.gate(ops, split), activation, up) if self.gate else ops.activate(up, activation)
        return self.mlp_norm(ops, self.down(ops, inner), x)


class Bert:
    def __init__(self, config: Config, params: Parameters) -> None:
        own, is_nomic = config.typed(BertConfig), config.text("model_type").startswith("nomic")
        hidden, heads = config.count("hidden_size"), config.count("num_attention_heads", high=4096)
        activation = _ACTIVATIONS[config.text("hidden_act", "silu" if is_nomic else "gelu", among=_ACTIVATIONS)]
        layers, head_dim = config.count("num_hidden_layers", high=4096), config.count("head_dim", hidden // heads)
        self.sizes = sizes = Sizes(hidden, layers, heads, heads, head_dim, own.layer_norm_eps, activation, False)
        self.vocab_size, self.max_tokens = own.vocab_size, own.max_position_embeddings
        tables = params / "embeddings"
        self.words = tables.matrix("word_embeddings.weight", own.vocab_size, hidden, "vocabulary")
        self.rope = Rope(params, rope_config(config), head_dim) if is_nomic else None
        if not self.rope:
            skipped = config.count("skipped_positions", 0, low=0, high=self.max_tokens - 1)
            table = tables.take("position_embeddings.weight", self.max_tokens, hidden)
            self.positions = params.adopt(table.rows(skipped, self.max_tokens), "exact")
            self.max_tokens -= skipped
        self.num_types, self.types = 1, None
        if "token_type_embeddings.weight" in tables:  # GGUF stores a table of one row as a vector.
            self.num_types = (1, *tables.shape("token_type_embeddings.weight"))[-2]
            self.types = tables.matrix("token_type_embeddings.weight", self.num_types, hidden, "exact")
        self.norm = LayerNorm(tables / "LayerNorm", sizes)
        norms = [f"layers.{index}.post_{part}_layernorm" for index in range(layers) for part in ("attention", "mlp")]
        channels = LargeChannels([params.floats(f"{name}.weight", hidden) for name in norms], params.weights)
        self.layers = [
            BertLayer(params / "layers" / index, sizes, own.intermediate_size, is_nomic, channels)
            for index in range(layers)
        ]
        # The heads for pretraining are not needed, nor are the buffers that older versions of transformers saved.
        params.skip("pooler.*", "cls.*", "lm_head.*", "embeddings.*_ids", "*.rotary_emb.inv_freq")

    def forward(self, ops: EncoderOps, texts: Texts) -> Tensor:
        x = ops.embed(self.words, texts.tokens)
        if self.types is not None:
            x = ops.add(x, ops.embed(self.types, texts.types))
        x = self.norm(ops, x, None if self.rope else ops.embed(self.positions, texts.positions))
        rotation = self.rope(ops, texts.positions) if self.rope else None
        for layer in self.layers:
            x = layer(ops, x, texts.lengths, rotation, texts.wanted if layer is self.layers[-1] else None)
        return x


def standardise(checkpoint: Checkpoint) -> Checkpoint:
    standard = _from_gguf(checkpoint) if checkpoint.is_gguf else _from_folder(checkpoint)
    standard.config.typed(BertConfig)
    tensors = {re.sub(r"^(model|bert|roberta|nomic_bert)\.", "", name): t for name, t in standard.tensors.items()}
    return replace(standard, tensors=tensors)


def _from_folder(checkpoint: Checkpoint) -> Checkpoint:
    config, family = checkpoint.config, checkpoint.architecture
    if family.endswith("roberta"):  # Positions count on from the padding token's id.
        config = config.overlaid({"skipped_positions": config.count("pad_token_id", 1, low=0) + 1})
    if family == "nomic_bert":
        config = _nomic_config(config)
    return layouts.split_qkv(replace(layouts.renamed(checkpoint, _NAMES), config=config))


def _nomic_config(given: Config) -> Config:
    config = given.with_defaults({"rope_theta": 1000.0, "max_position_embeddings": 2048})
    config = config.overlaid({standard: given.get(key) for key, standard in _NOMIC_KEYS.items()})
    rope = rope_config(config)
    if "rotary_scaling_factor" in given or rope.get("rope_type") == "dynamic":
        # This scaling changes the frequencies with the text's length, but only beyond the trained one. We stop there.
        trained = given.count("max_trained_positions", given.count("max_position_embeddings", 2048))
        plain = {"rope_parameters": {"rope_theta": rope.get("rope_theta")}, "rope_scaling": {}}
        config = config.overlaid(plain | {"max_position_embeddings": trained})
    return config


def _from_gguf(checkpoint: Checkpoint) -> Checkpoint:
    """The converter has already dropped the positions that RoBERTa skips."""
    words = checkpoint.tensors.get("token_embd.weight")
    config = {
        "model_type": checkpoint.architecture,
        "vocab_size": words.num_rows if words else None,
        "layer_norm_eps": layouts.architecture_config(checkpoint).get("attention.layer_norm_epsilon"),
    }
    return layouts.from_gguf(checkpoint, config=config, names=_GGUF_NAMES, layer_names=_GGUF_LAYER_NAMES)
