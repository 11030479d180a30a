"""Multi-head latent attention (MLA), computed on the compressed vectors that it caches."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from tokenleap.backends.cache_specs import AttentionSpec, CacheSpec
from tokenleap.backends.conversions import transposed
from tokenleap.backends.interface import AttentionMask, Context, Matrix, Ops, Tensor
from tokenleap.backends.stored import StoredTensor
from tokenleap.checkpoints.config import Whole
from tokenleap.models.layers import Linear, Norm, Sizes
from tokenleap.models.parameters import Parameters
from tokenleap.models.rope import Rotation

_Size = Annotated[int, range(1, 2049)]


@dataclass(frozen=True)
class LatentSizes:
    """The sizes that MLA adds. `Sizes.head_dim` is the rotary part of a head."""

    kv_lora_rank: _Size
    qk_nope_head_dim: _Size
    v_head_dim: _Size
    q_lora_rank: Whole = 0  # With 0, the queries come from one matrix.
    rope_interleave: bool = True


class LatentAttention:
    """[rows, hidden] -> [rows, hidden]. All heads share one cached vector for each token:

        c = norm(kv_a(x)),  r = rope(kv_a_rotary(x))        [rows, rank] and [rows, rope_dim]; [r, c] is cached
        q_nope, q_rope = q_b(norm(q_a(x)))                  per head

    Head h's key is [r, K[h] @ c] and its value V[h] @ c. Neither is formed: since q_nope . (K[h] @ c) is
    (K[h].T @ q_nope) . c, the head attends to the cached vectors with the query [rope(q_rope), K[h].T @ q_nope], and
    V[h] is applied to the result.
    """

    def __init__(self, params: Parameters, sizes: Sizes, own: LatentSizes, specs: list[CacheSpec]) -> None:
        heads, rope_dim, nope_dim, rank = sizes.heads, sizes.head_dim, own.qk_nope_head_dim, own.kv_lora_rank
        self.rope_dim, self.scale, self.cache_layer = rope_dim, (nope_dim + rope_dim) ** -0.5, len(specs)
        specs.append(AttentionSpec(1, rope_dim + rank, latent=True))
        rotary = np.arange(rope_dim)
        if own.rope_interleave:
            rotary = np.concatenate([rotary[::2], rotary[1::2]])

        def rows(tensor: StoredTensor, order: NDArray[np.intp]) -> Matrix:
            return params.adopt(tensor.reordered(order.reshape(-1)))

        self.q_a = Linear(params / "q_a_proj", own.q_lora_rank, sizes.hidden) if own.q_lora_rank else None
        self.q_norm = Norm(params / "q_a_layernorm", sizes, own.q_lora_rank) if self.q_a else None
        name = "q_b_proj.weight" if self.q_a else "q_proj.weight"
        q = params.take(name, heads * (nope_dim + rope_dim), own.q_lora_rank or sizes.hidden)
        by_head = np.arange(q.num_rows).reshape(heads, -1)
        self.q_nope, self.q_rope = rows(q, by_head[:, :nope_dim]), rows(q, by_head[:, nope_dim + rotary])
        kv = params.take("kv_a_proj_with_mqa.weight", rank + rope_dim, sizes.hidden)
        self.latent, self.k_rope = rows(kv, np.arange(rank)), rows(kv, rank + rotary)
        self.kv_norm = Norm(params / "kv_a_layernorm", sizes, rank)
        self.k_up, self.v_up = ([params.adopt(head) for head in part] for part in _up_projections(params, heads, own))
        self.o = Linear(params / "o_proj", sizes.hidden, heads * own.v_head_dim)

        # Columns that lay [all rotary parts, all latent parts] out head by head, and that take the latent parts back.
        rotary_parts, latent_parts = np.split(
            np.arange(heads * (rope_dim + rank), dtype=np.float32), [heads * rope_dim]
        )
        columns = np.hstack([rotary_parts.reshape(heads, -1), latent_parts.reshape(heads, -1)])
        self.query_columns = params.weights.vector(columns)
        self.value_columns = params.weights.vector(np.sort(columns, axis=None).reshape(heads, -1)[:, rope_dim:])

    def write_kv(self, ops: Ops, context: Context, x: Tensor, rotation: Rotation) -> None:
        rotary, latent = ops.linear(x, self.k_rope), ops.linear(x, self.latent)
        vectors = ops.concat([rotation.of_keys(ops, rotary, self.rope_dim), self.kv_norm(ops, latent)])
        ops.write_kv(context, self.cache_layer, vectors, vectors)

    def __call__(self, ops: Ops, context: Context, x: Tensor, rotation: Rotation) -> Tensor:
        source = self.q_norm(ops, self.q_a(ops, x)) if self.q_a and self.q_norm else x
        self.write_kv(ops, context, x, rotation)
        rotary, plain = ops.linear(source, self.q_rope), ops.linear(source, self.q_nope)
        parts = [rotation.of_queries(ops, rotary, self.rope_dim), ops.linear_heads(plain, self.k_up)]
        q = ops.pick_columns(ops.concat(parts), self.query_columns)
        out = ops.attention(context, self.cache_layer, q, self.scale, AttentionMask())
        return self.o(ops, ops.linear_heads(ops.pick_columns(out, self.value_columns), self.v_up))


def _up_projections(params: Parameters, heads: int, own: LatentSizes) -> tuple[list[StoredTensor], list[StoredTensor]]:
    """Each head's K.T, [rank, nope_dim], and V, [value_dim, rank]. GGUF has them so; transformers stacks K on V."""
    rank, nope_dim, value_dim = own.kv_lora_rank, own.qk_nope_head_dim, own.v_head_dim
    if "k_b_proj.weight" in params:
        params.skip("kv_b_proj.weight")
        keys = params.take("k_b_proj.weight", heads, rank, nope_dim)
        return keys.split(heads), params.take("v_b_proj.weight", heads, value_dim, rank).split(heads)
    both = params.take("kv_b_proj.weight", heads * (nope_dim + value_dim), rank).split(heads)
    return [transposed(head.rows(0, nope_dim)) for head in both], [head.rows(nope_dim, head.num_rows) for head in both]
