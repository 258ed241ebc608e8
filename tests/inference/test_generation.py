"""Cached, batched and sharded decoding all give the tokens of the plain forward pass."""

import functools

import jax
import numpy as np
import pytest

from lmc.config import MeshConfig
from lmc.data.prompts import Prompt
from lmc.data.tokenizers import BYTES, Vocabulary
from lmc.errors import RunError, UserError
from lmc.inference import generation
from lmc.inference.generation import Decoding, generate
from lmc.inference.replies import Reply
from lmc.inference.sampling import Sampling, choose
from lmc.inference.serving import Served
from lmc.model.decoder import Decoder
from lmc.model.parameters import bind
from lmc.parallel.mesh import build_mesh
from lmc.weights.loading import load_weights
from lmc.weights.opening import open_model
from tests.exports import FAMILIES, GPT2, LETTERS, in_memory
from tests.support import as_batch

PROMPTS = [Prompt([3, 9], []), Prompt([5, 1, 8, 2, 30, 7, 11], [])]
MODELS = {
    "learned": GPT2 | {"model.tie_embeddings": False},
    "window": FAMILIES["mistral"],
    "latent": FAMILIES["deepseek_v3"],
}
WARM = Sampling(temperature=1.0)


@functools.cache
def model_of(name):
    source, params = in_memory(MODELS[name])
    # Larger weights make the next token depend on the whole prompt, and not on its last token alone.
    params.update({name: value * 3 for name, value in params.items() if name.endswith(("kernel", "table"))})
    return source, Decoder(source.model), params


@functools.partial(jax.jit, static_argnums=0)
def likeliest(model, params, batch):
    bound = bind(model, params)
    return bound.logits(bound(batch)[0]).argmax(-1)


def uncached(name, ids, count):
    _, model, params = model_of(name)
    ids = list(ids)
    for _ in range(count):
        ids.append(int(likeliest(model, params, as_batch([ids + [0] * (32 - len(ids))]))[0, len(ids) - 1]))
    return ids[-count:]


def tokens(name, prompts=PROMPTS, tokenizer=LETTERS, **options):
    decoding = Decoding(**{"max_new_tokens": 10} | options)
    return [done.tokens for done in generate(*model_of(name)[1:], tokenizer, prompts, decoding)]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_unequal_prompts_in_a_batch_give_the_tokens_of_uncached_decoding(name):
    expected = [uncached(name, prompt.ids, 10) for prompt in PROMPTS]
    assert min(len(set(row)) for row in expected) > 2
    assert tokens(name) == expected


@pytest.mark.slow
def test_a_sample_depends_on_the_seed_and_not_on_the_batch():
    prompts = [*PROMPTS, PROMPTS[0]]
    together = tokens("learned", prompts, sampling=WARM, batch_size=2)
    assert together == tokens("learned", prompts, sampling=WARM, batch_size=1)
    assert together[0] != together[2]
    assert together != tokens("learned", prompts, sampling=WARM, batch_size=2, seed=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "axes"),
    [
        ("latent", {"expert": 2, "tensor": 2}),
        pytest.param(
            "window", {"fsdp": 2, "tensor": 2, "context": 2, "sequence_parallel": True}, marks=pytest.mark.full
        ),
        pytest.param("learned", {"data": 2, "stage": 2, "context": 2}, marks=pytest.mark.full),
    ],
)
def test_a_sharded_model_gives_the_same_tokens(name, axes):
    mesh = build_mesh(MeshConfig(**{"data": 1} | axes))
    model, params = load_weights(model_of(name)[0], mesh)
    assert not params["layers.0.attention.out.kernel"].is_fully_replicated
    before = generation._decode._cache_size()
    found = generate(model, params, LETTERS, PROMPTS, Decoding(10, WARM), mesh)
    assert [done.tokens for done in found] == tokens(name, sampling=WARM)
    assert generation._decode._cache_size() - before <= 2  # this mesh's, and perhaps one device's


def test_latent_attention_caches_only_its_latent_and_rotary_key():
    cache = jax.eval_shape(lambda: model_of("latent")[1].empty_cache(1, 32))
    assert [leaf.shape for leaf in jax.tree.leaves(cache.layers)] == [(1, 32, 1, 8 + 4)] * 2


def test_a_reply_that_fills_the_context_goes_on_from_its_later_half():
    short, long = tokens("learned", max_new_tokens=40)
    for prompt, found in zip(PROMPTS, (short, long), strict=True):
        first = uncached("learned", prompt.ids, 33 - len(prompt.ids))
        assert found == first + uncached("learned", first[-16:], 40 - len(first))


def test_each_row_stops_at_its_own_token_or_text():
    free = tokens("learned")
    stop = free[0][3]
    prompts = [PROMPTS[0]._replace(stop_ids=[stop]), PROMPTS[1]]
    first, second = generate(*model_of("learned")[1:], LETTERS, prompts, Decoding(10))
    assert first == (LETTERS.decode(free[0][: free[0].index(stop)]), free[0][: free[0].index(stop) + 1], "stop")
    assert second == (LETTERS.decode(free[1]), free[1], "length")

    text = LETTERS.decode(free[1][4:6])
    _, cut = generate(*model_of("learned")[1:], LETTERS, PROMPTS, Decoding(10, stop=(text,)))
    assert (cut.text, cut.finish) == (second.text[: second.text.index(text)], "stop")


def test_ids_that_the_tokenizer_lacks_are_never_sampled():
    few = Vocabulary("char", LETTERS.symbols[:5])
    assert max(map(max, tokens("learned", sampling=WARM))) >= 5
    assert max(map(max, tokens("learned", tokenizer=few, sampling=WARM))) < 5


def test_bad_prompts_and_diverged_weights_are_errors():
    with pytest.raises(UserError, match="Prompt 2 has 33 tokens, but the model reads 32"):
        tokens("learned", [PROMPTS[0], Prompt([1] * 33, [])])
    with pytest.raises(UserError, match="id 70000, but the model has 37"):
        tokens("learned", [Prompt([70000], [])])
    _, model, params = model_of("learned")
    with pytest.raises(RunError, match="not finite"):
        next(generate(model, params | {"final_norm.scale": np.full(16, np.nan, "f4")}, LETTERS, PROMPTS, Decoding(10)))


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(0.5), [0.15**2, 0.5**2, 0.05**2, 0.3**2]),
        (Sampling(top_k=3), [0.15, 0.5, 0, 0.3]),
        (Sampling(top_p=0.6), [0, 0.5, 0, 0.3]),
        (Sampling(top_k=2, top_p=0.6), [0, 1, 0, 0]),  # the top two are 0.625 and 0.375 of what is left
        (Sampling(1e-45, top_p=1e-50), [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_proportion(sampling, weights):
    logits = np.tile(np.log(np.array([0.15, 0.5, 0.05, 0.3], "f4")), (4000, 1))
    keys = np.stack([np.full(4000, 7), np.arange(4000)], 1).astype(np.uint32)
    shares = np.bincount(choose(sampling, 4, logits, keys), minlength=4) / 4000
    np.testing.assert_allclose(shares, np.array(weights) / sum(weights), atol=0.025)
    assert list(shares > 0) == [weight > 0 for weight in weights]


def test_streamed_text_holds_back_half_characters_and_the_start_of_a_stop():
    reply, shown = Reply(0, Prompt([65], []), BYTES, 100, ["END"]), []
    for byte in "é🙂ENxEND".encode():
        reply.add(byte)
        shown.append(reply.news())
    assert [piece for piece in shown if piece] == ["é", "🙂", "ENx"]
    assert reply.completion().text == "é🙂ENx"


@pytest.mark.slow
def test_a_large_head_with_a_bias_gives_the_same_tokens_alone_and_in_a_batch():
    tokenizer = Vocabulary("char", range(600))
    source, params = in_memory(MODELS["learned"], {"model.layers": 1, "model.head_bias": True}, tokenizer=tokenizer)
    together, alone = (
        list(generate(Decoder(source.model), params, tokenizer, PROMPTS, Decoding(10, batch_size=rows)))
        for rows in (2, 1)
    )
    assert together == alone


def test_a_cache_that_grows_gives_the_same_tokens(monkeypatch):
    expected = tokens("learned")
    monkeypatch.setattr(generation, "FIRST_SLOTS", 5)
    assert tokens("learned") == expected


@pytest.mark.parametrize(("options", "held"), [({}, "bfloat16"), ({"compute.frozen_dtype": "float32"}, "float32")])
def test_decoding_holds_matrices_in_the_compute_type(tiny_run, options, held):
    served = Served(open_model(str(tiny_run)), {"compute.dtype": "bfloat16", "mesh.data": 1} | options)
    kernel, gain = "layers.0.ffn.up.kernel", "final_norm.scale"
    assert (served.loaded[1][kernel].dtype, served.loaded[1][gain].dtype) == (held, "float32")
    assert served.stored[kernel].dtype == "float32"
