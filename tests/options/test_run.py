"""init.*, run.*, wandb.* and answers.*: where a run starts, and what it reports."""

import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from lmc.config.resolve import resolve
from lmc.data.tokenizers import BYTES, END
from lmc.inference.answers import AnswerEvaluator
from lmc.inference.sampling import Sampling
from lmc.model.parameters import initialize, specs
from lmc.parallel.mesh import build_mesh
from lmc.training.trackers import WandB, asked_for
from lmc.weights.init_base import apply_base
from lmc.weights.init_params import initial_params
from lmc.weights.loading import abstract_params
from lmc.weights.run_folder import RunFolder, write_run
from tests.data.samples import chat, write
from tests.modalities import whisper
from tests.options.cases import TINY, cases, resolved, shown_by
from tests.support import build, load_config, randomized, tiny_config

shown_by("test_each_part_comes_from_the_model_named_for_it", "init.image", "init.projector")
shown_by("test_a_base_can_lend_its_decoder_alone", "init.base_media")
shown_by("test_a_missing_projector_is_drawn_only_when_asked_for", "init.allow_missing_projector")
shown_by("test_a_run_learns_and_leaves_a_whole_folder", "run.dir", "run.log_every", "run.eval_every")
shown_by("test_another_schedule_trains_beside_the_run_and_names_it", "run.save_dir")
shown_by("test_another_folder_continues_from_a_restore_path_on_another_mesh", "run.restore")
shown_by("test_a_fork_with_nothing_changed_is_its_parent_and_leaves_it_alone", "init.fork")
shown_by("test_fresh_moves_the_old_run_aside_and_leaves_other_files", "run.fresh")
shown_by("test_a_bad_step_is_counted_and_many_end_the_run_with_the_last_good_checkpoint", "run.save_every")
shown_by(
    "test_the_end_is_scored_and_saved_whatever_the_cadence_and_the_best_meets_the_test_split",
    "run.keep_every",
    "run.eval_batches",
    "run.profile",
    "run.sample_prompt",
)
shown_by("test_the_clock_saves_between_other_saves_and_changes_no_result", "run.save_minutes")
shown_by("test_a_run_that_hangs_ends_with_75_says_where_and_resumes", "run.watchdog_minutes")
shown_by("test_the_real_wandb_and_tensorboard_take_the_leaders_numbers", "run.tensorboard")
shown_by("test_training_scores_each_kind_and_keeps_each_steps_answers", "answers.shuffle_media")
shown_by("test_the_score_and_not_the_loss_chooses_the_best_checkpoint", "answers.best")
shown_by("test_eval_asks_another_file_without_the_runs_data", "answers.media_root", "answers.dir")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def lenders(tmp_path_factory):
    """Two models that hear, and their weights."""
    root, weights = tmp_path_factory.mktemp("lenders"), {}
    config = tiny_config(whisper(), vocab_size=256)
    for seed, name in enumerate(["first", "second"]):
        weights[name] = randomized(build(config), seed)
        write_run(root / name, config, BYTES, weights[name])
    return root, weights


ATTENTION, FFN = "layers.1.attention.out.kernel", "layers.1.ffn.up.kernel"
TABLE, EAR = "embed.table", "audio.encoders.0.first_conv.kernel"


@pytest.mark.slow
@cases(
    {
        "--seed 1": {TABLE: "seed 1"},
        "--seed 1 --init.seed 2": {TABLE: "seed 2"},
        "--init.base first": {TABLE: "first", FFN: "first", EAR: "first"},
        "--init.base first --init.audio second": {TABLE: "first", EAR: "second"},
        "--init.base first --init.layers 1": {ATTENTION: "seed 0", FFN: "seed 0", "layers.0.ffn.up.kernel": "first"},
        "--init.base first --init.layers 1 --init.redraw ffn": {ATTENTION: "first", FFN: "seed 0"},
    },
    f"{TINY} --model.layers 2",
)
def test_where_the_first_weights_come_from(case, lenders, monkeypatch):
    def origins(*words):
        config, base = apply_base(load_config(words))
        model = build(config := resolve(config, vocab_size=256, steps_per_epoch=None, accelerator=False))
        params = initial_params(config, model, base, abstract_params(model, None))
        known = lenders[1] | {f"seed {seed}": initialize(specs(model), seed) for seed in range(3)}
        return {n: origin for n in params for origin, own in known.items() if np.array_equal(own.get(n), params[n])}

    monkeypatch.chdir(lenders[0])
    case.assert_shown(origins)


@cases(
    {
        "--wandb.enabled": {"project": "GPT2-Wikitext103"},
        "--wandb.project p --wandb.enabled false": {"project": None},
        "--wandb.project p": {"project": "p"},
        "--wandb.entity e": {"entity": "e"},
        "--wandb.group g": {"group": "g"},
        "--wandb.name n": {"name": "n"},
        "--wandb.tags a b": {"tags": ("a", "b")},
        "--wandb.dir files": {"dir": "files"},
    },
    """--data.dataset tasks --data.task_templates '{taskname: t, prompt_template: "{a}"}'""",
)
def test_what_wandb_is_told(case, monkeypatch):
    def told(*words):
        monkeypatch.setitem(sys.modules, "wandb", library := Mock())
        for tracker in asked_for(config := resolved(*words)):
            if isinstance(tracker, WandB):
                tracker.start(config, RunFolder(Path.cwd()), 0)
        return library.init.call_args.kwargs if library.init.called else {}

    case.assert_shown(told)


@cases(
    {
        "--answers.path other.jsonl": {"asked": "?"},
        "--answers.limit 2": {"asked": "bc", "questions": 2},
        "--answers.scores wer": {"wer": 75, "exact_match": None},
        "--answers.max_new_tokens 5": {"max_new_tokens": 5},
        "--answers.temperature 0.5": {"sampling": Sampling(temperature=0.5)},
        "--answers.top_k 3": {"sampling": Sampling(top_k=3)},
        "--answers.top_p 0.5": {"sampling": Sampling(top_p=0.5)},
    },
    "--answers.path questions.jsonl --model.max_positions 64 --mesh.data 1",
)
def test_how_questions_are_asked(case, monkeypatch):
    """The model always answers "A". test_generate.py shows what `generate` does with a length and a sampling."""

    def examined(*words):
        config, generate = (
            load_config(words),
            Mock(side_effect=lambda *args: [SimpleNamespace(text="A")] * len(args[3])),
        )
        monkeypatch.setattr("lmc.inference.answers.generate", generate)
        exam = AnswerEvaluator(config, BYTES.with_tokens([END]), None)
        scores = exam.run(None, {}, build_mesh(config.mesh), None)
        return scores | vars(generate.call_args.args[4]) | {"asked": "".join(each.text for each in exam.questions)}

    write(Path("questions.jsonl"), [chat(letter, letter.upper()) for letter in "abcd"])
    write(Path("other.jsonl"), [chat("?", "!")])
    case.assert_shown(examined)
