"""On local tasks of each kind, lm-evaluation-harness gets the same answers from us as from transformers."""

import json

import numpy as np
import pytest
import yaml

import lmc
from tests.parity.reference import saved

pytestmark = pytest.mark.parity

QUESTIONS = [
    {"text": "a cat", "choices": ["sat", "ran far away", "is"], "gold": 0},
    {
        "text": "the quick brown fox jumps over the lazy dog, and then over it again",
        "choices": ["no", "yes"],
        "gold": 1,
    },
    {"text": "so", "choices": ["it goes", "b"], "gold": 1},
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
    }
    | {"metric_list": [{"metric": "acc"}]},
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    | {"metric_list": [{"metric": "bits_per_byte"}]},
    "write": {"output_type": "generate_until", "doc_to_text": "text", "doc_to_target": "{{choices[gold]}}"}
    | {"metric_list": [{"metric": "exact_match"}], "generation_kwargs": {"until": ["\n"], "max_gen_toks": 6}},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("harness")
    saved("gpt2", root / "model").generation_config.from_dict({"eos_token_id": 36}).save_pretrained(root / "model")
    (root / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    data = {"data_files": {"test": str(root / "questions.jsonl")}, "cache_dir": str(root / "cache")}
    for name, task in TASKS.items():
        source = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        (root / f"{name}.yaml").write_text(yaml.safe_dump(source | task))
    return root


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Otherwise the datasets library reports each use of its JSON reader to its own server."""
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


def evaluated(model, folder, **options):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=str(folder), include_defaults=False)
    return simple_evaluate(model, tasks=list(TASKS), task_manager=manager, bootstrap_iters=0, **options)


def answers(results, task):
    return [answer for sample in results["samples"][task] for answer in sample["filtered_resps"]]


def test_every_answer_matches_the_harness_on_transformers(command, folder):
    from lm_eval.models.huggingface import HFLM

    theirs = evaluated(HFLM(str(folder / "model"), device="cpu", prefix_token_id=36), folder)
    ours = evaluated(lmc.harness_model(lmc.load_model(folder / "model", {"mesh.data": 2}), batch_size=4), folder)
    for task in ("choose", "read"):
        np.testing.assert_allclose(answers(ours, task), answers(theirs, task), rtol=0, atol=1e-4)
    assert answers(ours, "write") == answers(theirs, "write")
    assert any(answers(ours, "write"))

    words = ("harness", folder / "model", "--include-path", folder, "--mesh.data=2", "--batch-size=4", "--json")
    status, out, err = command(*words, "--tasks", "read,choose")
    assert status == 0, err
    found, expected = json.loads(out)["read"], theirs["results"]["read"]
    assert found["bits_per_byte,none"] == pytest.approx(expected["bits_per_byte,none"], abs=1e-5)


def test_a_faulty_task_is_a_users_mistake(command, folder, tmp_path):
    task = yaml.safe_load((folder / "choose.yaml").read_text()) | {"doc_to_text": "{{txet}}"}
    (tmp_path / "choose.yaml").write_text(yaml.safe_dump(task))
    status, _, err = command("harness", folder / "model", "--include-path", tmp_path, "--mesh.data=2", "--tasks=choose")
    assert status == 2 and "txet" in err


def test_chat_puts_questions_in_the_models_format(folder):
    model = lmc.harness_model(lmc.load_model(folder / "model", {"mesh.data": 2}), batch_size=4)
    sample = evaluated(model, folder, apply_chat_template=True, limit=1)["samples"]["write"][0]
    assert sample["arguments"][0][0] == "User:\na cat\nAssistant:\n"
    (done,) = lmc.generate(
        lmc.load_model(folder / "model", {"mesh.data": 2}), "a cat", chat=True, max_new_tokens=6, stop="\n"
    )
    assert sample["filtered_resps"] == [done.text]
    assert model._is_chat(sample["arguments"][0][0]) and not model._is_chat("a cat")  # it can go on to plain tasks


def test_a_token_that_the_model_lacks_is_refused(folder):
    model = lmc.harness_model(lmc.load_model(folder / "model", {"mesh.data": 2}))
    with pytest.raises(lmc.UserError, match="token id 37, but the model has 37"):
        model._loglikelihood_tokens([(None, [1], [37])])
