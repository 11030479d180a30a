"""GLM-4.5 and its successors: a few dense layers, then mixture-of-experts layers with sigmoid routing."""

from tokenleap.backends.cache_specs import CacheSpec
from tokenleap.checkpoints.checkpoint import Checkpoint
from tokenleap.checkpoints.config import Config
from tokenleap.models import layouts
from tokenleap.models.experts import RoutedMlp
from tokenleap.models.layers import Attention, AttentionStyle, GatedMlp, Layer, Sizes
from tokenleap.models.parameters import Parameters


def build_layer(config: Config, params: Parameters, index: int, specs: list[CacheSpec]) -> Layer:
    sizes = Sizes.of(config)
    if config.count("topk_group", 1) < config.count("n_group", 1):
        config.refuse("n_group", "choosing among groups of experts is not supported")
    attention = Attention(params / "self_attn", sizes, AttentionStyle(qk_norm=config.flag("use_qk_norm", False)), specs)
    if index < config.count("first_k_dense_replace", 1, low=0):
        return Layer(params, sizes, attention, GatedMlp(params / "mlp", sizes, config.count("intermediate_size")))
    shared_width = config.count("moe_intermediate_size") * config.count("n_shared_experts", 1, low=0)
    routing = config.overlaid(
        {"num_experts": config.get("n_routed_experts"), "shared_expert_intermediate_size": shared_width}
    )
    return Layer(params, sizes, attention, RoutedMlp(params / "mlp", sizes, routing, sigmoid=True))


def standardise(checkpoint: Checkpoint) -> Checkpoint:
    if not checkpoint.is_gguf:
        return layouts.text_model(checkpoint, partial_rotary_factor=0.5, norm_topk_prob=True, rms_norm_eps=1e-5)
    metadata = layouts.architecture_config(checkpoint)
    if metadata.get("expert_gating_func", 2) != 2:
        metadata.refuse("expert_gating_func", "only 2, the sigmoid, is supported")
    config = {
        "first_k_dense_replace": metadata.get("leading_dense_block_count", 0),
        "n_shared_experts": metadata.get("expert_shared_count", 0),
        "n_group": metadata.get("expert_group_count") or 1,
        "topk_group": metadata.get("expert_group_used_count") or 1,
        "routed_scaling_factor": metadata.get("expert_weights_scale"),
        "norm_topk_prob": metadata.get("expert_weights_norm"),
        "use_qk_norm": any(name.endswith("attn_q_norm.weight") for name in checkpoint.tensors),
    }
    names = {"post_attention_norm": "post_attention_layernorm", "exp_probs_b.bias": "mlp.gate.e_score_correction_bias"}
    return layouts.from_gguf(checkpoint, config=config, layer_names=names)
