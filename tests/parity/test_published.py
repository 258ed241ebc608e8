"""Published models give transformers' loss and greedy tokens."""

import json

import pytest

import lmc

pytestmark = pytest.mark.parity

# The opening of Pride and Prejudice (Jane Austen, 1813).
TEXT = """It is a truth universally acknowledged, that a single man in possession of a good fortune, must be in want \
of a wife.

However little known the feelings or views of such a man may be on his first entering a neighbourhood, this truth is \
so well fixed in the minds of the surrounding families, that he is considered as the rightful property of some one or \
other of their daughters.

"My dear Mr. Bennet," said his lady to him one day, "have you heard that Netherfield Park is let at last?"
"""


@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilgpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        pytest.param("EleutherAI/pythia-70m", marks=pytest.mark.full),
    ],
)
def test_loss_and_greedy_tokens_match(command, tmp_path, name):
    import torch
    import transformers

    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        loss = float(theirs(ids, labels=ids).loss)
    (tmp_path / "text.txt").write_text(TEXT)
    status, out, err = command(
        "eval", name, f"--data-path={tmp_path}/text.txt", "--tgt_len=128", "--mesh.data=1", "--json"
    )
    assert status == 0, err
    assert json.loads(out)["tokens"] == ids.shape[1] - 1
    assert json.loads(out)["loss"] == pytest.approx(loss, abs=1e-3)

    prompts = [TEXT[:40], "The three primary colours are red,"]
    inputs = [tokenizer(prompt, return_tensors="pt") for prompt in prompts]
    if tokenizer.chat_template:
        turns = [{"role": "user", "content": "Explain why the sky is blue."}]
        prompts[1] = {"messages": turns}
        inputs[1] = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    expected = [
        theirs.generate(**row, max_new_tokens=32, do_sample=False)[0, row.input_ids.shape[1] :] for row in inputs
    ]
    found = lmc.generate(lmc.load_model(name, {"mesh.data": 1}), prompts, max_new_tokens=32)
    assert [len(done.tokens) for done in found] == [32, 32]
    assert [done.tokens for done in found] == [row.tolist() for row in expected]
