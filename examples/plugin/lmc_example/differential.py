"""--model.attention differential: each head subtracts one attention map from another (Ye et al. 2024)."""

import jax
import jax.numpy as jnp

from lmc.extend import (
    Attention,
    Context,
    Heads,
    LayerArgs,
    LayerCache,
    Norm,
    Section,
    UserError,
    head_projection,
    option,
    output_projection,
    parameter,
    register,
)


class Options(Section):
    lambda_std: float = option(0.1, "Deviation of the initial vectors that make lambda", gt=0)


@register("attention", "differential", Options)
class DifferentialAttention(Attention):
    """The two halves of a head's query and key make two maps, which both read the head's whole value."""

    def __init__(self, args: LayerArgs) -> None:
        config = args.config
        heads, size = config.heads, config.ordinary_head_size
        if size % 4 or config.kv_heads not in (None, heads) or config.qk_norm or config.rope.dim > size // 2:
            raise UserError(
                "Differential attention needs a head size that divides by 4, a model.rope.dim of at most half of it, "
                "and neither model.kv_heads nor model.qk_norm."
            )
        super().__init__(args, Heads(2 * heads, 2 * heads, size // 2, size), rotated=config.rope.dim or size // 2)
        bias, out_bias = config.attention_biases(config.bias)
        self.query = head_projection(config, "heads", 2 * heads, size // 2, bias)
        self.key = head_projection(config, "heads", 2 * heads, size // 2, bias)
        self.value = head_projection(config, "heads", heads, size, bias)
        self.out = output_projection(config, size, out_bias)
        self.norm = Norm(size, "rms", config.norm_eps)
        self.lambdas = parameter((4, size // 2), (None, None), "gain", ("normal", args.options.lambda_std))

    def __call__(self, x: jax.Array, context: Context, cache: LayerCache) -> tuple[jax.Array, LayerCache]:
        q = self.rotate(self.query(x, context.dropout_key(1)), context)
        k = self.rotate(self.key(x, context.dropout_key(2)), context)
        v = jnp.repeat(self.value(x, context.dropout_key(3)), 2, axis=2)
        mixed, cache = self.attend(q, k, v, context, cache)

        q1, k1, q2, k2 = self.lambdas[...]
        start = 0.8 - 0.6 * jnp.exp(-0.3 * context.layer)
        weight = jnp.exp(q1 @ k1) - jnp.exp(q2 @ k2) + start
        difference = self.norm(mixed[:, :, 0::2] - weight * mixed[:, :, 1::2]) * (1 - start)
        return self.out(difference.astype(x.dtype), context.dropout_key(4)), cache
