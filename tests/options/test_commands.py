"""The flags of eval, generate, export, inspect, plan and plot."""

import importlib.util
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from pytest import approx
from safetensors.numpy import load_file

from lmc.cli.main import COMMANDS
from lmc.data.tokenizers import BYTES, END
from lmc.inference import generation
from lmc.weights.huggingface.export import export
from lmc.weights.run_folder import write_run
from tests.data.media.making import SENSES, beep, film, folder, grey
from tests.data.samples import write
from tests.exports import GPT2, LETTERS, adapted, in_memory
from tests.options.cases import TINY, Has, cases, output, shown_by
from tests.support import build, randomized, tiny_config

shown_by("test_a_run_scores_what_it_did_in_training", "lmc eval --json")
shown_by("test_best_and_last_are_kept_across_a_restart_and_a_nan", "lmc eval --checkpoint")
shown_by("test_the_end_is_scored_and_saved_whatever_the_cadence_and_the_best_meets_the_test_split", "lmc eval --split")
shown_by("test_a_checkpoint_holds_only_what_trains_and_names_its_base", "lmc eval --no-adapter")
shown_by("test_without_its_copy_a_moved_base_can_be_pointed_to", "lmc eval --base")
shown_by("test_json_plain_and_streamed_output_hold_the_same_new_text", "lmc generate --json")
shown_by("test_the_users_flags_win_over_the_models_settings", "lmc generate --no-generation-config")
shown_by("test_an_adapter_can_be_switched_off_or_merged", "lmc generate --no-adapter", "lmc export --merge")
shown_by("test_a_step_that_does_not_fit_ends_with_status_1_and_advice", "lmc plan --compile")
shown_by("test_check_reports_each_kernel_and_trains_both_models", "lmc check --json")
shown_by("test_a_file_of_plug_ins_brings_its_options", *(f"lmc {command} --plugin" for command in COMMANDS))
shown_by("test_any_number_of_workers_writes_the_same_bytes", "lmc prepare --out", "lmc prepare --workers")
shown_by("test_slurm_gets_an_array_that_does_the_job", "lmc prepare --executor", "lmc prepare --sbatch")
shown_by("test_a_smaller_share_can_validate", "lmc prepare --valid-share")
shown_by("test_a_bare_file_can_be_wider_or_one_text_and_a_loss_mask_is_kept", "data.token_dtype", "data.join_documents")
shown_by("test_plot_draws_each_runs_own_numbers", "lmc plot --out")
shown_by("test_a_plot_says_what_differs", *(f"lmc plot --{flag}" for flag in ("metric", "x", "log-x", "log-y")))
shown_by("test_only_seeds_on_the_same_data_are_averaged", "lmc runs --json", "lmc runs --csv")
shown_by("test_a_sweep_does_only_what_is_left", *(f"lmc sweep --{flag}" for flag in ("sweep", "out", "json", "csv")))
shown_by("test_each_task_of_an_array_trains_one_point", "lmc sweep --slurm", "lmc sweep --sbatch", "lmc sweep --point")

SHARES = {"a": 0.5, "b": 0.3, "c": 0.15, END: 0.05}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """`dice` draws from SHARES whatever it reads. `senses` reads media. `adapter`'s base has gone to `moved`."""
    root = tmp_path_factory.mktemp("models")
    head = {"model.tie_embeddings": False, "model.head_bias": True}
    dice, params = in_memory(head, {"model.layers": 1, "model.max_positions": 256})
    params["head.table"][:], params["head.bias"][:] = 0, -50
    params["head.bias"][LETTERS.encode("".join(SHARES))] = np.log(list(SHARES.values()))
    export(dice, root / "dice")
    config = tiny_config(SENSES, {"model.max_positions": 64}, vocab_size=257)
    write_run(root / "senses", config, BYTES.with_tokens([END]), randomized(build(config)))
    export(adapted(root / "base", GPT2, {"adapter.kind": "lora"})[0], root / "adapter")
    shutil.move(root / "base", root / "moved")
    folder(root, [{"prompt": "<image>", "image": "a.png"}], a_png=grey(70), a_mp4=film([90] * 3), a_wav=beep(0.05))
    folder(root / "elsewhere", [], a_png=grey(33))
    write(root / "three.jsonl", [{"prompt": letter} for letter in "xyz"])
    write(root / "letters/train.txt", "abcdefghijklmnopqrstuvwxyz")
    write(root / "letters/valid.txt", "01234")
    return root


@pytest.fixture(autouse=True)
def here(models, monkeypatch):
    monkeypatch.chdir(models)


def sampled(*words):
    reply = json.loads(output(*words))
    text = reply["text"]
    return reply | {
        "count": len(reply["tokens"]),
        "letters": set(text),
        "share of a": text.count("a") / (len(text) or 1),
    }


DICE = "dice --prompt x --json --mesh.data 1 --max-new-tokens 200"


@cases(
    {
        "--max-new-tokens 195": {"text": "a" * 195, "finish": "length"},
        "--ignore-eos --temperature 1 --temperature 0.5": {"share of a": approx(0.25 / 0.365, abs=0.07)},
        "--top-k 2": {"letters": set("ab")},
        "--top-p 0.9": {"letters": set("abc"), "count": 200},
        "--min-p 0.5": {"letters": set("ab")},
        "--max-new-tokens 4 --repetition-penalty 9": {"text": "abc", "finish": "stop"},
        "--top-k 2 --stop b": {"finish": "stop", "letters": set("a")},
        "--temperature 1 --ignore-eos": {"count": 200, "finish": "length"},
    },
    f"{DICE} --seed 1",
    ["generate"],
)
def test_sampling(case):
    case.assert_shown(sampled)


@cases({"--top-k 2 --seed 1": {}}, DICE, ["generate"])
def test_the_seed_decides_the_sample(case):
    assert sampled(*case.words) == sampled(*case.words) != sampled(*case.control)


@pytest.fixture
def prompted(monkeypatch):
    """What the model would have been given."""

    def run(*words):
        def reply(model, params, replies, prompts, *_):
            batches.append(prompts)
            for each in replies:
                each.add(0)
                yield each

        batches = []
        monkeypatch.setattr(generation, "_continue", reply)
        output(*words, "--max-new-tokens=1", "--mesh.data=1")
        tokenizer = BYTES if "senses" in words else LETTERS
        texts = [[tokenizer.decode(prompt.ids).replace("\0", "*") for prompt in batch] for batch in batches]
        media = generation.prefill_batch(batches[0]).media or {}
        return {"batches": texts, "text": texts[0][0]} | {kind: part.slots.mean() for kind, part in media.items()}

    return run


@cases(
    {
        "dice --prompt x --prompt hello": {"text": "hello"},
        "dice --input three.jsonl": {"refused": None, "batches": [["x", "y", "z"]]},
        "dice --input three.jsonl --batch-size 2": {"batches": [["x", "y"], ["z"]]},
        "dice --prompt hello --chat": {"text": "User:\nhello\nAssistant:\n"},
        "dice --prompt hello --chat --system hush": {"text": Has("System:\nhush\nUser:\nhello")},
        "adapter --prompt x --base moved": {"refused": None, "text": "x"},
        "senses --prompt x --image a.png": {"text": Has("\n****\nx"), "image": 70},
        "senses --prompt x --video a.mp4": {"text": Has("\n********\nx"), "video": approx(90, abs=2)},
        "senses --prompt x --audio a.wav": {"text": Has("\n***\nx")},
        "senses --input train.jsonl --media-root elsewhere": {"image": 33},
    },
    commands=["generate"],
)
def test_prompts(case, prompted):
    case.assert_shown(prompted)


@cases(
    {
        "dice --dtype float16": {"type": "float16"},
        "adapter --merge --base moved": {"refused": None, "type": "float32"},
        "dice --dtype float16 --overwrite": {"replaced an export": True},
    },
    commands=["export"],
)
def test_exports(case, tmp_path, command):
    def exported(*words):
        shutil.rmtree(out := tmp_path / "out", ignore_errors=True)
        output(*words, out)
        [kind] = {array.dtype.name for array in load_file(next(out.glob("*.safetensors"))).values()}
        return {"type": kind, "replaced an export": command(*words, out).status == 0}

    case.assert_shown(exported)


@cases(
    {
        "--step 2": {"rows": ["e⟦fghi⟧", "r⟦stuv⟧"]},
        "--rows 1": {"rows": ["a⟦bcde⟧"]},
        "--split valid": {"rows": ["0⟦1234⟧"]},
        "--picture rows.png": {"picture": b"\x89PNG"},
        "--json": {"text": Has('{"text": "bcde", "trained": true}')},
    },
    "--dataset text --data-path letters --data.length 4 --data.batch_size 2 --data.shuffle false",
    ["inspect"],
)
def test_inspections(case):
    def shown(*words):
        (picture := Path("rows.png")).write_bytes(b"")
        text = output(*words)
        rows = [line.strip() for line in text.splitlines() if line.startswith("  ") and "⟦" in line]
        return {"text": text, "rows": rows, "picture": picture.read_bytes()[:4]}

    case.assert_shown(shown)


@cases(
    {
        "--devices 2": {"text": Has("Devices: 2 as data")},
        "--json": {"text": Has('"tokens_per_step": 64')},
        "--topology v5e:2x2": {"text": Has("Devices: 4 as data"), "asked for": [("v5e:2x2", "tpu", 1)]},
        "--topology v5e:2x2 --slices 2": {"text": Has("Devices: 8 as data"), "asked for": [("v5e:2x2", "tpu", 2)]},
    },
    TINY.replace("--mesh.data 1", "--dataset text"),
    ["plan"],
)
def test_plans(case, monkeypatch):
    """Simulated devices stand in for the pod that libtpu would describe, and nothing is compiled."""

    def describe(topology, platform, num_slices):
        asked.append((topology, platform, num_slices))
        return SimpleNamespace(devices=jax.devices()[: 4 * num_slices])

    def planned(*words):
        asked.clear()
        return {"text": output(*words), "asked for": list(asked)}

    asked, find_spec = [], importlib.util.find_spec
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *more: name == "libtpu" or find_spec(name, *more))
    monkeypatch.setattr("jax.experimental.topologies.get_topology_desc", describe)
    monkeypatch.setattr("lmc.training.plan._verdict", lambda trainer: None)
    case.assert_shown(planned)
