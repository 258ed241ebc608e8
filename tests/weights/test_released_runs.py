"""Run folders that released versions wrote, which every later one must open. Never regenerate them."""

import json
import shutil
from pathlib import Path

import pytest

from tests.runs import checkpoints, metrics

FIXTURES = Path(__file__).parent.parent / "fixtures"
DATA = [f"--data-path={FIXTURES}/text.txt", "--mesh.data=1"]


@pytest.mark.parametrize(("name", "base_flags"), [("language", ()), ("adapter", ("--base", "--init-from"))])
def test_a_released_run_scores_as_it_did_and_resumes(command, tmp_path, name, base_flags):
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    base = [f"{flag}={FIXTURES}/language" for flag in base_flags]
    status, out, err = command("eval", folder, *DATA, *base[:1], "--json")
    assert status == 0, err
    assert json.loads(out)["loss"] == pytest.approx(metrics(folder)[-1]["eval_loss"], rel=1e-5)

    status, _, err = command("train", folder / "config.yaml", f"--run-dir={folder}", *DATA, *base[1:], "--max_step=21")
    assert status == 0 and "Resuming from step 20" in err and "21" in checkpoints(folder), err
