"""The Llama family."""

from dataclasses import replace

import numpy as np

from tokenleap.backends.interface import Context, Ops, Tensor
from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.settings import Settings
from tokenleap.models import gguf_layout
from tokenleap.models.layers import Attention, GatedMlp, Norm, Sizes
from tokenleap.models.parameters import Parameters
from tokenleap.models.rotary import Rotary, rope_settings


class Layer:
    def __init__(self, params: Parameters, sizes: Sizes, mlp_width: int, index: int) -> None:
        self.attention_norm = Norm(params / "input_layernorm", sizes.hidden, sizes.epsilon)
        self.attention = Attention(params / "self_attn", sizes, index)
        self.mlp_norm = Norm(params / "post_attention_layernorm", sizes.hidden, sizes.epsilon)
        self.mlp = GatedMlp(params / "mlp", sizes.hidden, mlp_width)

    def __call__(self, ops: Ops, context: Context, x: Tensor, angles: Tensor) -> Tensor:
        x = ops.add(x, self.attention(ops, context, self.attention_norm(ops, x), angles))
        return ops.add(x, self.mlp(ops, self.mlp_norm(ops, x)))


class Llama:
    def __init__(self, config: Settings, params: Parameters) -> None:
        config.text("hidden_act", "silu", among=["silu"])
        self.sizes = sizes = Sizes.of(config)
        self.vocab_size = config.count("vocab_size")
        self.max_context = config.count("max_position_embeddings", 2048)
        self.embedding = params.matrix("model.embed_tokens.weight", self.vocab_size, sizes.hidden, "vocabulary")
        self.rotary = Rotary(params, rope_settings(config), sizes.head_dim)
        width = config.count("intermediate_size")
        self.layers = [Layer(params / "model.layers" / i, sizes, width, i) for i in range(sizes.layers)]
        self.norm = Norm(params / "model.norm", sizes.hidden, sizes.epsilon)
        if config.flag("tie_word_embeddings", False):
            self.head = self.embedding
        else:
            self.head = params.matrix("lm_head.weight", self.vocab_size, sizes.hidden, "vocabulary")
        self.cache_specs = [layer.attention.spec for layer in self.layers]
        params.skip("lm_head.weight", "*.rotary_emb.inv_freq")

    def forward(self, ops: Ops, context: Context, tokens: Tensor, positions: Tensor) -> list[Tensor]:
        angles = self.rotary(ops, positions)
        states = [ops.embed(self.embedding, tokens)]
        for layer in self.layers:
            states.append(layer(ops, context, states[-1], angles))
        return states

    def logits(self, ops: Ops, normed: Tensor) -> Tensor:
        return ops.linear(normed, self.head)


def from_gguf(checkpoint: Checkpoint) -> Checkpoint:
    checkpoint = gguf_layout.translate(checkpoint)
    sizes = Sizes.of(checkpoint.settings)
    # GGUF orders a head's query and key rows so that rotary pairs are neighbours.
    tensors = dict(checkpoint.tensors)
    for name, tensor in checkpoint.tensors.items():
        if (
            name.endswith(("q_proj.weight", "k_proj.weight"))
            and tensor.num_rows % sizes.head_dim == 0 == sizes.head_dim % 2
        ):
            order = np.arange(tensor.num_rows).reshape(-1, sizes.head_dim // 2, 2).transpose(0, 2, 1).reshape(-1)
            tensors[name] = replace(tensor, row_order=order)
            if (bias := name.replace("weight", "bias")) in tensors and tensors[bias].shape == order.shape:
                tensors[bias] = replace(tensors[bias], shape=(len(order), 1), row_order=order)
    return replace(checkpoint, tensors=tensors)
