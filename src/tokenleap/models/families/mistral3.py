"""The text models of Mistral Small 3 and Ministral 3: Llama's layers, with queries that grow with their position."""

from dataclasses import replace
from functools import partial

from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.models import layouts
from tokenleap.models.decoder import Decoder
from tokenleap.models.families import llama
from tokenleap.models.families.family import Family

_ROPE_KEYS = {
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "attention.temperature_scale": "llama_4_scaling_beta",
}
_MINISTRAL_ROPE = {
    **{"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384},
    **{"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
}


def standardise(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.is_gguf:
        metadata = layouts.architecture_config(checkpoint)
        rope = {"mscale": 1} | {name: metadata.get(key) for key, name in _ROPE_KEYS.items()}
        return llama.with_neox_rope(layouts.from_gguf(checkpoint, config={"model_type": "mistral"}, rope=rope))
    standard = layouts.text_model(checkpoint, model_type="mistral", use_sliding_window=True, rms_norm_eps=1e-5)
    is_ministral = standard.config.text("model_type", among=["mistral", "ministral3"]) == "ministral3"
    if is_ministral:
        standard = layouts.with_default_rope(standard, _MINISTRAL_ROPE)
    config = standard.config.with_defaults({"max_position_embeddings": 262144 if is_ministral else 131072})
    # The outer config ties the embeddings by default. A model that has a head of its own still uses that.
    return replace(standard, config=config.overlaid({"tie_word_embeddings": True}))


FAMILY = Family(
    "mistral3 ministral3",
    "mistral3",
    standardise,
    partial(Decoder, llama.build_layer),
    llama.LlamaConfig,
    gguf_keys=tuple(_ROPE_KEYS),
)
