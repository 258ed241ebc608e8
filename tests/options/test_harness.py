"""The flags of lmc harness, with the real lm-evaluation-harness on local tasks."""

import math
import shutil
from types import SimpleNamespace

import pytest
import yaml

import lmc
from lmc.cli.main import main
from lmc.weights.huggingface.export import export
from tests.data.samples import write
from tests.exports import GPT2, LETTERS, adapted
from tests.options.cases import Has, cases, output

pytestmark = pytest.mark.parity


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("harness")
    export(adapted(root / "base", GPT2, {"adapter.kind": "lora"})[0], root / "adapter")
    export(adapted(root / "gone", GPT2, {"adapter.kind": "lora"})[0], root / "orphan")
    shutil.rmtree(root / "gone")
    examples = write(root / "examples.jsonl", [{"q": "e", "a": "f"}])
    for place, name, questions in (("tasks", "first", "abc"), ("tasks", "second", "xy"), ("others", "first", "z")):
        file = write(root / place / f"{name}.jsonl", [{"q": letter, "a": "t"} for letter in questions])
        data = {"data_files": {"test": str(file), "train": str(examples)}, "cache_dir": str(root / "cache")}
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "output_type": "loglikelihood"}
        task |= {"test_split": "test", "training_split": "train", "doc_to_text": "q", "doc_to_target": "a"}
        write(file.with_suffix(".yaml"), yaml.safe_dump(task | {"metric_list": [{"metric": "acc"}]}))
    return root


@cases(
    {
        "adapter --tasks second": {"asked": ["x", "y"]},
        "adapter --include-path others": {"asked": ["z"]},
        "adapter --limit 2": {"asked": ["a", "b"]},
        "adapter --limit 1 --num-fewshot 1": {"asked": ["e f\n\na"]},
        "adapter --limit 1 --chat": {"asked": ["User:\na\nAssistant:"]},  # the harness scores the line break
        "adapter --batch-size 2": {"rows": [2, 2]},
        "adapter --no-adapter": {"adapted": False},
        "orphan --base base": {"refused": None, "adapted": True},
        "adapter --json": {"text": Has('"acc,none": ')},
    },
    "--tasks first --include-path tasks --mesh.data 1",
    ["harness"],
)
def test_what_the_model_is_asked(case, folder, monkeypatch):
    from lmc.inference import harness

    def scored(self, pairs, score=harness.HarnessModel._score):
        facts["asked"] = sorted(LETTERS.decode(context) for context, _ in pairs)
        facts["adapted"] = any("lora" in name for name in self.served.loaded[1])
        return score(self, pairs)

    def batched(prompts, batch=harness.prefill_batch):
        facts.setdefault("rows", []).append(len(prompts))
        return batch(prompts)

    def asked(*words):
        facts.clear()
        return {"text": output(*words)} | facts

    facts = {}
    monkeypatch.chdir(folder)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(harness.HarnessModel, "_score", scored)
    monkeypatch.setattr(harness, "prefill_batch", batched)
    case.assert_shown(asked)


def test_edits_to_params_reach_the_harness_even_after_it_is_made(tiny_run):
    model = lmc.load_model(tiny_run, {"mesh.data": 1})
    harness = lmc.harness_model(model)

    def replies():
        [(score, _)] = harness.loglikelihood([SimpleNamespace(args=("the", " cat"))])
        return score, harness.generate_until([SimpleNamespace(args=("the", {"max_gen_toks": 2}))])

    before = replies()
    model.params = {name: 0 * array for name, array in model.params.items()}
    assert replies() == (pytest.approx(-4 * math.log(256)), ["\0\0"]) != before


def test_git_does_not_complain_outside_a_repository(folder, monkeypatch, capfd):
    monkeypatch.chdir(folder)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    assert main(["harness", "adapter", "--tasks=first", "--include-path=tasks", "--mesh.data=1"]) == 0
    assert "not a git repository" not in capfd.readouterr().err
