"""The parts that networks share. Each takes its weights when it is built, and is then called with `Ops`."""

from dataclasses import dataclass

from tokenleap.backends.cache import CacheSpec
from tokenleap.backends.interface import Context, Ops, Tensor
from tokenleap.checkpoints.settings import Settings
from tokenleap.models.parameters import Parameters


@dataclass(frozen=True)
class Sizes:
    """The settings that every transformer here has."""

    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    epsilon: float

    @classmethod
    def of(cls, config: Settings) -> "Sizes":
        hidden, heads = config.count("hidden_size"), config.count("num_attention_heads", high=4096)
        kv_heads = config.count("num_key_value_heads", heads)
        if heads % kv_heads:
            config.refuse("num_key_value_heads", f"it must divide the {heads} attention heads")
        head_dim = config.count("head_dim", hidden // heads, high=4096)
        layers = config.count("num_hidden_layers", high=4096)
        return cls(hidden, layers, heads, kv_heads, head_dim, config.number("rms_norm_eps", 1e-6))


class Linear:
    """With a bias if the checkpoint has one."""

    def __init__(self, params: Parameters, outputs: int, inputs: int) -> None:
        self.weight = params.matrix("weight", outputs, inputs)
        self.bias = params.vector("bias", outputs) if "bias" in params else None

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


class Norm:
    def __init__(self, params: Parameters, size: int, epsilon: float) -> None:
        self.weight = params.vector("weight", size)
        self.epsilon = epsilon

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.norm(x, self.weight, self.epsilon)


class GatedMlp:
    def __init__(self, params: Parameters, hidden: int, width: int) -> None:
        self.gate = params.matrix("gate_proj.weight", width, hidden)
        self.up = params.matrix("up_proj.weight", width, hidden)
        self.down = params.matrix("down_proj.weight", hidden, width)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.gated_mlp(x, self.gate, self.up, self.down)


class Attention:
    def __init__(self, params: Parameters, sizes: Sizes, cache_layer: int) -> None:
        self.spec = CacheSpec(sizes.kv_heads, sizes.head_dim)
        self.cache_layer = cache_layer
        self.q = Linear(params / "q_proj", sizes.heads * sizes.head_dim, sizes.hidden)
        self.k = Linear(params / "k_proj", sizes.kv_heads * sizes.head_dim, sizes.hidden)
        self.v = Linear(params / "v_proj", sizes.kv_heads * sizes.head_dim, sizes.hidden)
        self.o = Linear(params / "o_proj", sizes.hidden, sizes.heads * sizes.head_dim)

    def __call__(self, ops: Ops, context: Context, x: Tensor, angles: Tensor) -> Tensor:
        head_dim = self.spec.head_dim
        q, k, v = self.q(ops, x), self.k(ops, x), self.v(ops, x)
        ops.remember(context, self.cache_layer, ops.rotate(k, angles, head_dim), v)
        return self.o(ops, ops.attend(context, self.cache_layer, ops.rotate(q, angles, head_dim), head_dim**-0.5))
