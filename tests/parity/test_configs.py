"""Configs as people publish them, old, sparse or stale, mean what they mean to transformers."""

import json
import shutil

import pytest

import lmc
from lmc.weights.huggingface.counterpart import find_counterpart
from lmc.weights.huggingface.family import families, read_config
from tests.exports import LETTERS, edit_json
from tests.parity.reference import IDS, assert_match, reloaded, saved, their_logits

pytestmark = pytest.mark.parity

PROMPT, SHORT = "the tide ca", {"original_max_position_embeddings": 16}
FACTORS = {"short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [1.2, 3.0, 5.0, 9.0]}
CONFIGS = {
    "dynamic": {"rope_scaling": {"type": "dynamic", "factor": 3.0}, "max_position_embeddings": 16},
    "longrope": {"rope_scaling": {"type": "longrope"} | FACTORS} | SHORT,
    "untruncated": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "truncate": False, "beta_fast": 2} | SHORT},
    "proportional": {"rope_parameters": {"rope_type": "proportional", "factor": 2.0, "partial_rotary_factor": 0.5}},
    "stale": {"partial_rotary_factor": 0.5, "tie_word_embeddings": True, "hidden_act": "gelu_accurate"}
    | {"layer_types": ["full_attention", "sliding_attention"], "head_dim": 8},
}
GENERATION = [
    {"repetition_penalty": 1.7, "max_new_tokens": 21},
    {"no_repeat_ngram_size": 2, "max_length": 30, "temperature": 9.0, "suppress_tokens": [36]},
    {"no_repeat_ngram_size": 1, "max_new_tokens": 20, "eos_token_id": [*range(30), 36], "min_new_tokens": 7},
    {"max_new_tokens": 20, "eos_token_id": [*range(30), 36], "min_length": 15},
    {"max_new_tokens": 20, "suppress_tokens": [*range(12)], "begin_suppress_tokens": [*range(12, 33)]},
    {"max_new_tokens": 20, "bad_words_ids": [[first, second] for first in range(36) for second in range(first + 1)]},
    {"max_new_tokens": 20, "do_sample": True, "min_p": 1.0, "repetition_penalty": 1.7},
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    saved("mistral", folder := tmp_path_factory.mktemp("base"))
    edit_json(folder / "generation_config.json", eos_token_id=LETTERS.eos_id)
    return folder


def their_tokens(folder, **options):
    import torch

    ids = torch.tensor([LETTERS.encode(PROMPT)])
    return reloaded(folder).generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize("case", CONFIGS)
def test_logits_and_cached_replies_match_within_and_past_the_original_length(base, tmp_path, case):
    folder = shutil.copytree(base, tmp_path / "theirs")
    edit_json(folder / "config.json", **{"rope_parameters": None, "rope_theta": 50.0} | CONFIGS[case])
    edit_json(folder / "generation_config.json", min_new_tokens=20)
    ours = lmc.load_model(folder, {"mesh.data": 1})
    assert lmc.export(ours, tmp_path / "ours").format == "transformers"
    for ids in (IDS[0, :16], IDS[0, :17], IDS[0]):
        expected = their_logits(reloaded(folder), ids[None])[0]
        assert_match(lmc.forward(ours, LETTERS.decode(ids)).logits, expected)
        assert_match(their_logits(reloaded(tmp_path / "ours"), ids[None])[0], expected)
    assert lmc.generate(ours, PROMPT, max_new_tokens=20)[0].tokens == their_tokens(folder, max_new_tokens=20)


@pytest.mark.parametrize("name", [name for name, family in families().items() if family.architecture])
def test_a_key_that_is_left_out_has_the_default_of_transformers(name):
    import transformers

    needed = {"num_experts_per_tok": 2} if name == "deepseek_v2" else {}  # which has no default
    spelt_out = transformers.AutoConfig.for_model(name, **needed).to_dict()
    sparse, full = (read_config(settings, "").model for settings in ({"model_type": name} | needed, spelt_out))
    assert find_counterpart(sparse).settings == find_counterpart(full).settings


@pytest.mark.parametrize(
    ("file", "settings"), [*(("generation_config.json", each) for each in GENERATION), ("config.json", GENERATION[0])]
)
def test_generation_settings_give_the_same_reply_here_there_and_once_exported(base, tmp_path, settings, file):
    folder = shutil.copytree(base, tmp_path / "theirs")
    (folder / "generation_config.json").unlink()
    config = json.loads((folder / file).read_text()) if file == "config.json" else {}
    (folder / file).write_text(json.dumps(config | {"eos_token_id": LETTERS.eos_id} | settings))
    ours, expected = lmc.load_model(folder, {"mesh.data": 1}), their_tokens(folder)
    assert lmc.generate(ours, PROMPT, max_new_tokens=None)[0].tokens == expected
    assert lmc.generate(ours, PROMPT, max_new_tokens=len(expected), generation_config=False)[0].tokens != expected
    lmc.export(ours, tmp_path / "ours")
    assert their_tokens(tmp_path / "ours") == expected
