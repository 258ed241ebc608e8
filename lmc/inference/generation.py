"""Continuing prompts: one compiled pass over the prompts fills a cache, and another adds a token at a time."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int

from lmc.batch import Batch
from lmc.config import MeshConfig, ModelConfig
from lmc.data.prompts import Prompt, with_equal_slots, with_media
from lmc.data.tokenizers import Tokenizer
from lmc.errors import RunError, UserError
from lmc.inference.penalties import Penalties
from lmc.inference.replies import Completion, Reply, Show
from lmc.inference.sampling import NOT_FINITE, Sampling, choose
from lmc.model.decoder import Cache, Decoder, shared_decoder
from lmc.model.parameters import Params, bind
from lmc.parallel.axes import constrain, free_axes
from lmc.parallel.mesh import build_mesh, rows_for

NEW_TOKENS, MAX_NEW_TOKENS = 128, 2**20
FIRST_SLOTS = 512  # Every token reads the whole cache, so it starts with this much room, and doubles when full.


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int = NEW_TOKENS
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    stop: tuple[str, ...] = ()  # texts that end a reply, besides each prompt's stop tokens
    batch_size: int = 8  # it changes the speed, and no token
    penalties: Penalties = field(default_factory=Penalties)
    max_length: int | None = None  # a further limit, which counts the prompt

    def __post_init__(self) -> None:
        for name, value, least, most in (
            ("max-new-tokens", self.max_new_tokens, 1, MAX_NEW_TOKENS),
            ("The seed", self.seed, 0, 2**32 - 1),
            ("The batch size", self.batch_size, 1, 2**20),
        ):
            if not (isinstance(value, int | np.integer) and least <= value <= most):
                raise UserError(f"{name} must be a whole number from {least} to {most:,}; got {value}.")
        if "" in self.stop:
            raise UserError("A stop text cannot be empty.")


def checked_prompt(prompt: Prompt, model: ModelConfig, tokenizer: Tokenizer, where: str = "The prompt") -> Prompt:
    """Refuse a prompt that the model cannot read. An empty one stands for the start of a document."""
    assert model.max_positions
    if not prompt.ids:
        if tokenizer.eos_id is None:
            raise UserError(f"{where} is empty, and this tokenizer has no token that starts a text. Give some text.")
        prompt = prompt._replace(ids=[tokenizer.eos_id])
    if len(prompt.ids) > model.max_positions:
        raise UserError(
            f"{where} has {len(prompt.ids):,} tokens, but the model reads {model.max_positions:,} at most. Shorten it."
        )
    check_ids(prompt.ids, model, where)
    return prompt


def check_ids(ids: Sequence[int], model: ModelConfig, where: str) -> None:
    """JAX raises nothing for an id past the end of a table."""
    if (highest := max(ids, default=0)) >= (model.vocab_size or 0):
        raise UserError(f"{where} has the token id {highest}, but the model has {model.vocab_size} tokens.")


def generate(
    model: Decoder,
    params: Params,
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    decoding: Decoding,
    mesh: Mesh | None = None,
    show: Show | None = None,
) -> Iterator[Completion]:
    """Each prompt's completion, in order. Every host must call this with the same prompts, and gets them all.

    A completion depends on its prompt, that prompt's number and `decoding`, but not on its neighbours or the mesh.
    Widths are rounded up to powers of two, so few shapes are compiled, and none again for new `params`.
    """
    prompts = [checked_prompt(prompt, model.config, tokenizer, f"Prompt {n}") for n, prompt in enumerate(prompts, 1)]
    prompts = with_equal_slots(prompts)
    mesh = mesh or build_mesh(MeshConfig(), jax.local_devices()[:1])
    # Scanning would copy the weights for each token.
    plain = {"scan_layers": False, "remat": "none", "remat_keep": (), "remat_offload": ()}
    model = shared_decoder(model.config, model.adapter, model.compute.replace(plain))
    rows, context = rows_for(mesh, min(decoding.batch_size, len(prompts)) or 1), _context(model)
    for first in range(0, len(prompts), rows):
        batch = prompts[first : first + rows]
        replies = [
            Reply(first + row, prompt, tokenizer, _limit(prompt, decoding, context), decoding.stop)
            for row, prompt in enumerate(batch)
        ]
        going = replies
        while going:
            with jax.set_mesh(mesh):
                for reply in _continue(model, params, going, batch, rows, decoding):
                    if show and (news := reply.news()):
                        show(news)
            going = [reply for reply in going if not reply.finish]
            # A reply that has filled the context goes on from the later half of it.
            kept = (context + 1) // 2
            batch = [Prompt([*reply.prompt.ids, *reply.tokens][-kept:], reply.prompt.stop_ids) for reply in going]
        yield from (reply.completion() for reply in replies)


def _limit(prompt: Prompt, decoding: Decoding, context: int) -> int:
    """A reply to media ends with the context, since moving on would lose sight of them."""
    limit = decoding.max_new_tokens
    if decoding.max_length:
        limit = min(limit, max(decoding.max_length - len(prompt.ids), 1))
    return min(limit, context + 1 - len(prompt.ids)) if prompt.media else limit


def _continue(
    model: Decoder, params: Params, replies: Sequence[Reply], prompts: Sequence[Prompt], rows: int, decoding: Decoding
) -> Iterator[Reply]:
    """Add to each reply, after its entry in `prompts`, until it ends or the context is full. Yields those that grow."""
    batch = prefill_batch([*prompts, *[prompts[-1]] * (rows - len(prompts))])
    room = [_context(model) + 1 - len(prompt.ids) for prompt in prompts]
    steps = max(min(space, reply.limit - len(reply.tokens)) for space, reply in zip(room, replies, strict=True))
    keys = np.zeros((rows, 2), np.uint32)
    for row, reply in enumerate(replies):
        keys[row] = np.random.SeedSequence([decoding.seed, reply.number, len(reply.tokens)]).generate_state(2)

    width, vocab_size = batch.tokens.shape[1], min(replies[0].tokenizer.vocab_size, model.config.vocab_size or 0)
    logits, cache = _prefill(model, params, batch, width + min(_round_up(steps, 32), FIRST_SLOTS))
    for step in range(steps):
        marks = decoding.penalties.marks(replies, rows, vocab_size)
        tokens = choose(decoding.sampling, vocab_size, logits, keys + np.array([0, step], np.uint32), marks)
        if step + 1 < steps:  # begun before the tokens are read, so that the devices never wait for the host
            if width + step == cache.segments.shape[1]:
                cache = _grown(cache, min(step, _round_up(steps - step, 32)))
            logits, cache = _decode(model, params, cache, tokens, batch.positions[:, -1] + step + 1)
        for reply, space, token in zip(replies, room, np.asarray(tokens).tolist(), strict=False):
            if step < space and not reply.finish:
                if token == NOT_FINITE:
                    raise RunError("The model's logits are not finite: its weights have diverged, or overflow float16.")
                reply.add(token)
                yield reply
        if all(reply.finish or step + 1 >= space for reply, space in zip(replies, room, strict=True)):
            return


def prefill_batch(prompts: Sequence[Prompt]) -> Batch:
    """The prompts, padded on the left so that they all end in the last column."""
    width = padded_width(max(len(prompt.ids) for prompt in prompts))
    tokens = np.array([[0] * (width - len(prompt.ids)) + list(prompt.ids) for prompt in prompts], np.int32)
    positions = np.arange(width, dtype=np.int32) - np.array([[width - len(p.ids)] for p in prompts], np.int32)
    return with_media(Batch(tokens, None, None, np.maximum(positions, 0), (positions >= 0).astype(np.int32)), prompts)


def padded_width(length: int) -> int:
    return max(16, 1 << (length - 1).bit_length())


@functools.partial(jax.jit, static_argnums=(0, 3))
def _prefill(model: Decoder, params: Params, batch: Batch, slots: int) -> tuple[Float[Array, "B V"], Cache]:
    return _forward(model, params, batch, model.empty_cache(len(batch.tokens), slots))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _decode(
    model: Decoder, params: Params, cache: Cache, tokens: Int[Array, " B"], positions: Int[Array, " B"]
) -> tuple[Float[Array, "B V"], Cache]:
    # Rows that have ended run on with the others, and must stay inside the tables.
    tokens, positions = jnp.maximum(tokens, 0)[:, None], jnp.minimum(positions, _context(model) - 1)[:, None]
    return _forward(model, params, Batch(tokens, None, None, positions, jnp.ones_like(tokens)), cache)


@functools.partial(jax.jit, static_argnums=1)
def _grown(cache: Cache, slots: int) -> Cache:
    def grow(kept: Array) -> Array:
        return jnp.pad(kept, [(0, slots * (axis == 1)) for axis in range(kept.ndim)])

    return cache._replace(layers=jax.tree.map(grow, cache.layers), segments=grow(cache.segments))


def _forward(model: Decoder, params: Params, batch: Batch, cache: Cache) -> tuple[Float[Array, "B V"], Cache]:
    bound = bind(model, params)
    hidden, filled, _ = bound(batch, cache)
    assert filled is not None
    layers = jax.tree.map(lambda kept: constrain(kept, "batch", None, "kv_heads", None), filled.layers)
    filled = filled._replace(layers=layers, segments=constrain(filled.segments, "batch", None))
    logits = bound.logits(hidden[:, -1])
    return jax.lax.with_sharding_constraint(logits, PartitionSpec()) if free_axes() else logits, filled


def _context(model: Decoder) -> int:
    assert model.config.max_positions
    return model.config.max_positions


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
