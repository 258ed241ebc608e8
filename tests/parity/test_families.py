"""Every family computes what transformers does, coming in and going out."""

import jax
import numpy as np
import pytest

from lmc.data.prompts import Prompt
from lmc.data.templates import Chat, ChatTemplate, Turn
from lmc.data.templates.named import LAYOUTS
from lmc.data.tokenizers import BYTES, END
from lmc.inference.generation import Decoding, generate
from lmc.model.decoder import Decoder
from lmc.model.parameters import bind
from lmc.weights.huggingface.export import export
from lmc.weights.huggingface.mxfp4 import unpack
from lmc.weights.opening import open_model
from lmc.weights.source import Source
from tests.exports import FAMILIES, GPT2, LATENT, LETTERS, in_memory, loaded
from tests.parity.reference import CASES, IDS, assert_match, our_logits, reloaded, save, saved, their_logits
from tests.support import LLAMA, as_batch, logits

pytestmark = pytest.mark.parity

ADJACENT, BUILT = {"model.rope.pairing": "adjacent"}, ("deepseek_v3", "mixtral", "gpt_oss")


@pytest.mark.parametrize("case", CASES)
def test_logits_match_imported_and_exported(tmp_path, case):
    expected = their_logits(saved(case, tmp_path / "theirs"))
    assert_match(our_logits(tmp_path / "theirs"), expected)
    assert export(open_model(tmp_path / "theirs"), tmp_path / "ours").format == "transformers"
    assert_match(their_logits(reloaded(tmp_path / "ours")), expected)


@pytest.mark.parametrize(
    "options",
    [LLAMA | ADJACENT, LATENT, FAMILIES["olmo3"] | ADJACENT, *(FAMILIES[name] for name in BUILT)],
    ids=["adjacent", "dense-latent", "olmo3-adjacent", *BUILT],
)
def test_models_built_here_match_in_transformers(tmp_path, options):
    source, params = in_memory(options)
    export(source, tmp_path / "ours")
    assert_match(their_logits(reloaded(tmp_path / "ours")), logits(Decoder(source.model), params, as_batch(IDS)))


@pytest.mark.parametrize("case", ["gpt2", "deepseek_v3", "gpt_oss"])
def test_gradients_match(tmp_path, case):
    import torch

    theirs = saved(case, tmp_path / "weights")
    theirs(torch.tensor(IDS), labels=torch.tensor(IDS)).loss.backward()
    for parameter in theirs.parameters():
        parameter.data = parameter.grad
    save(theirs, tmp_path / "gradients")
    (model, params), (_, expected) = loaded(tmp_path / "weights"), loaded(tmp_path / "gradients")

    def loss(params):
        bound = bind(model, params)
        scores = jax.nn.log_softmax(bound.logits(bound(as_batch(IDS))[0]))
        return -jax.numpy.take_along_axis(scores[:, :-1], IDS[:, 1:, None], -1).mean()

    for name, gradient in jax.jit(jax.grad(loss))(params).items():
        if (
            name.endswith("key.bias") and case == "gpt2"
        ):  # it shifts all of a query's scores alike, so its gradient is only rounding
            assert np.abs([gradient, expected[name]]).max() < 1e-6
        elif not name.endswith("balance_bias"):  # a buffer
            atol = 1e-4 * np.abs(expected[name]).max()
            np.testing.assert_allclose(gradient, expected[name], rtol=0, atol=atol, err_msg=name)


@pytest.mark.parametrize(("case", "row"), [("deepseek_v3", 0), ("gpt_oss", 1)])
def test_decoding_from_the_cache_matches(tmp_path, case, row):
    theirs = saved(case, tmp_path / "theirs")
    prompt = IDS[row, :3].tolist()
    (done,) = generate(*loaded(tmp_path / "theirs"), LETTERS, [Prompt(prompt, [])], Decoding(29))
    assert len(set(done.tokens)) > 3
    assert done.tokens == their_logits(theirs, [prompt + done.tokens]).argmax(-1)[0, 2:-1].tolist()


def test_mxfp4_unpacks_as_in_transformers():
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    rng = np.random.default_rng(0)
    blocks, scales = rng.integers(0, 256, (3, 40, 2, 16), np.uint8), rng.integers(100, 150, (3, 40, 2), np.uint8)
    expected = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales), dtype=torch.float32)
    np.testing.assert_array_equal(unpack(blocks, scales).astype("f4"), expected.numpy())


@pytest.mark.parametrize(
    ("name", "model"), [("plain", GPT2), ("mistral", LLAMA), ("llama3", LLAMA), ("chatml", FAMILIES["qwen2"])]
)
def test_an_exported_tokenizer_lays_chats_out_as_in_training(tmp_path, name, model):
    import transformers

    markers = ["<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
    tokenizer = BYTES.with_tokens([END, *markers])
    source = in_memory(model, tokenizer=tokenizer)[0]
    export(Source(**vars(source) | {"prompting": {"dataset": "chat", "prompt_format": name}}), tmp_path / "out")
    turns = [Turn("system", "Be brief"), Turn("user", ' "é" {{ 1 }} '), Turn("assistant", "No."), Turn("user", "Why?")]
    expected = tokenizer.encode_spans(ChatTemplate(tokenizer, name).render(Chat(turns), prompt=True).spans)[0].tolist()
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    messages = [{"role": turn.role, "content": turn.content} for turn in turns]
    found = theirs.apply_chat_template(messages, add_generation_prompt=True)
    assert found["input_ids"] == expected
    ends = np.ravel(transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id)
    assert tokenizer.specials[LAYOUTS[name].end.format(eos=END)] in ends
