"""The flags of connect and merge, on two models with a layer of experts and then a dense layer."""

import json
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from lmc.connectivity import barriers
from lmc.connectivity.alignment.align import align
from lmc.connectivity.compared_models import ComparedModels
from lmc.connectivity.merging import merge
from lmc.data.tokenizers import BYTES
from lmc.weights.run_folder import write_run
from tests.data.samples import write
from tests.options.cases import Has, cases, output, shown_by
from tests.support import build, randomized, tiny_config

shown_by(
    "test_each_method_writes_its_formula",
    *(f"lmc merge --{flag}" for flag in ("out", "method", "weights", "base", "scale", "density")),
)
shown_by("test_weights_and_densities_follow_depth_and_names", "lmc merge --weights-for", "lmc merge --density-for")
shown_by("test_fitted_routers_route_more_as_the_parents_do", "lmc merge --fit-routers")
shown_by("test_products_are_written_as_a_model_with_wider_heads", "lmc merge --parameterization")
shown_by("test_one_call_gives_what_a_call_for_each_combination_does", "lmc connect --parameterization")
shown_by("test_steps_connect_the_checkpoints_that_the_runs_share", "lmc connect --steps")
shown_by(
    "test_a_study_s_flags_reach_its_runs_and_its_measurements",
    *(f"lmc study --{flag}" for flag in ("out", "studies", "finetune-steps", "align", "parameterization")),
    *(f"lmc study --{flag}" for flag in ("refine-steps", "split", "points", "batches")),
)
shown_by("test_variants_are_whole_models_or_redrawn_parts_of_one", "lmc study --variant")
shown_by(
    "test_forks_share_their_start_and_are_connected_at_their_ends",
    *(f"lmc study --{flag}" for flag in ("forks", "seeds", "json")),
    "run.keep_steps",
)

ROUTER, EXPERTS = "layers.0.ffn.router.", "layers.0.ffn.experts."


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    """B has nearly A's router, and nearly its experts in reverse, so that the two suggest different pairs."""
    root = tmp_path_factory.mktemp("compared")
    for split, size in (("train", 999), ("valid", 600), ("test", 31)):
        write(root / f"text/{split}.txt", ("the cat sat. " * 99)[:size])
    data = {"data.dataset": "text", "data.path": str(root / "text")}
    config = tiny_config({"model.moe.experts": 2, "model.moe.layers": [0]}, data, vocab_size=256)
    a, b = (randomized(build(config), seed) for seed in (0, 1))
    b |= {name: 1.01 * a[name] for name in a if name.startswith(ROUTER)}
    b |= {name: 1.01 * a[name][::-1] for name in a if name.startswith(EXPERTS)}
    write_run(root / "a", config, BYTES, a), write_run(root / "b", config, BYTES, b)

    @cache
    def run(command, *words):
        def aligning(plan, runs, *rest):
            aligned = align(plan, runs, *rest)
            moved = [name for name, array in runs[1].items() if not np.array_equal(array, aligned.weights[1][name])]
            facts["moved"] = {".".join(name.split(".")[1:3]) for name in moved}
            return aligned

        @contextmanager
        def drawing(self, seed, training=ComparedModels.training):
            with training(self, seed) as batches:
                yield (drawn.append(batch.tokens.tolist()) or batch for batch in batches)

        facts, drawn = {}, []
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(root)
            patch.setattr(barriers, "align", aligning), patch.setattr(merge, "align", aligning)
            patch.setattr(ComparedModels, "training", drawing)
            patch.setattr(merge, "write_run", lambda *_: None)
            patch.setattr("lmc.connectivity.figure.draw_paths", lambda panels, accuracy: {"png": b""})
            text = output(command, *["--points=3"] * (command == "connect"), *words)
            facts |= json.loads(text) if "--json" in words else {}
            facts["files"] = sorted(path.name for path in Path("report").glob("*"))
        return facts | {"text": text, "training batches": len(drawn), "drawn": drawn}

    return run


BOTH, PAIR = ["connect", "merge"], "a b --out result --batches 1"
FILES = ["connectivity-barriers.csv", "connectivity.csv", "connectivity.json", "connectivity.png"]
UNITS = "--symmetries units --layers 1"


@pytest.mark.slow
@cases(
    {
        "--symmetries heads units --symmetries heads": {"moved": {"0.attention", "1.attention"}},
        "--symmetries heads units --without heads": {"moved": {"0.ffn", "1.ffn"}},
        "--symmetries heads units --layers 1": {"moved": {"1.attention", "1.ffn"}},
        "--symmetries experts --expert-cost gate": {"moved": set()},
        f"{UNITS} --align activations": {"training batches": 4096 // 64, "moved": {"1.ffn"}},
        f"{UNITS} --align learned --refine-steps 1 --refine-steps 3": {"training batches": (4096 + 2048) // 64 + 3},
        f"{UNITS} --json --batches 2": {"tokens": 2 * 64},
        f"{UNITS} --json --split test": {"tokens": 30},
        f"{UNITS} --json": {"text": Has('"symmetries": ["units"]')},
    },
    PAIR,
    BOTH,
)
def test_alignment_and_scoring(case, compared):
    case.assert_shown(compared)


@pytest.mark.slow
@cases({f"{UNITS} --align learned --refine-steps 1 --seed 1": {}}, PAIR, BOTH)
def test_the_seed_decides_the_batches_of_a_fit(case, compared):
    assert (
        compared(*case.words)["drawn"] == compared(*case.words, "--json")["drawn"] != compared(*case.control)["drawn"]
    )


@cases(
    {
        "--json --points 5": {"t": [0, 0.25, 0.5, 0.75, 1]},
        "--out report": {"text": Has("report/connectivity.png"), "files": FILES},
    },
    f"{PAIR} {UNITS}",
    ["connect"],
)
def test_reports(case, compared):
    case.assert_shown(compared)
