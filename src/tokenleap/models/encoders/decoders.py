"""Qwen3 and Gemma 3 as encoders. Their networks are the chat models' own, and only attention is replaced."""

from dataclasses import replace
from typing import Any, cast

from tokenleap.backends.cache_specs import AttentionSpec, CacheSpec
from tokenleap.backends.interface import AttentionMask, Context, EncoderOps, Ops, Tensor
from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.config import Config
from tokenleap.models import layouts
from tokenleap.models.decoder import NetworkInput
from tokenleap.models.encoders.network import Texts
from tokenleap.models.families import gemma3, llama
from tokenleap.models.parameters import Parameters

# The keys are values of `model_type` and of GGUF's `general.architecture`. ollama calls EmbeddingGemma `gemma3`.
FAMILIES = {"qwen3": llama.FAMILY, **dict.fromkeys(["gemma3_text", "gemma-embedding", "gemma3"], gemma3.FAMILY)}


class _WithoutCache:
    """`Ops` in which a layer attends to the keys and values that it has just written, within each text."""

    def __init__(self, ops: EncoderOps, specs: list[CacheSpec], lengths: Tensor, causal: bool) -> None:
        self._ops, self._specs, self._lengths, self._causal = ops, specs, lengths, causal

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def write_kv(self, context: Context, layer: int, k: Tensor, v: Tensor) -> None:
        self._k, self._v = k, v

    def attention(
        self, context: Context, layer: int, q: Tensor, scale: float, mask: AttentionMask, cap: float, sinks: None
    ) -> Tensor:
        spec = self._specs[layer]
        assert isinstance(spec, AttentionSpec) and not cap and sinks is None
        # A window that looks both ways has its middle at the row.
        window = mask.window if self._causal or not mask.window else mask.window // 2 + 1
        return self._ops.uncached_attention(
            q, self._k, self._v, self._lengths, spec.head_dim, scale, window, self._causal
        )


class UncachedDecoder:
    num_types = 1

    def __init__(self, config: Config, params: Parameters) -> None:
        self.network = network = FAMILIES[config.text("model_type")].build(config, params)
        self.sizes, self.vocab_size, self.max_tokens = network.sizes, network.vocab_size, network.max_context
        self.causal = config.flag("is_causal")

    def forward(self, ops: EncoderOps, texts: Texts) -> Tensor:
        uncached = cast(Ops, _WithoutCache(ops, self.network.cache_specs, texts.lengths, self.causal))
        x = self.network.forward(uncached, None, NetworkInput(texts.tokens, texts.positions))[-1]
        return self.network.norm(ops, x if texts.wanted is None else ops.gather(x, texts.wanted))


def standardise(checkpoint: Checkpoint) -> Checkpoint:
    """A reranker's head stays among the tensors, as `lm_head` or `classifier`, and is not the network's."""
    config, family = checkpoint.config, FAMILIES[checkpoint.architecture]
    layouts.check_supported(checkpoint, ("attention.causal", "is_causal"))
    if checkpoint.is_gguf:
        causal = family is llama.FAMILY and layouts.architecture_config(checkpoint).flag("attention.causal", True)
    else:
        if "AutoModel" in config.section("auto_map"):
            config.refuse("auto_map", "the model brings its own code, which is never run")
        causal = config.flag("is_causal", True) and not config.flag("use_bidirectional_attention", False)
    standard = layouts.renamed(family.standardise(checkpoint), {"score": "classifier", "cls.output": "classifier"})
    own = {"model_type": checkpoint.architecture, "is_causal": causal, "use_bidirectional_attention": False}
    config = standard.config.overlaid(own | {"tie_word_embeddings": True})
    config.typed(family.settings)
    # A network that was saved without its head has no prefix.
    tensors = {
        f"model.{name}" if name.startswith(("embed_tokens.", "layers.", "norm.")) else name: tensor
        for name, tensor in standard.tensors.items()
    }
    return replace(standard, config=config, tensors=tensors)
