"""What the first release made of every kind of data. Its runs are found and resumed by these: never record anew."""

import json
from pathlib import Path

import pytest

from tests.data.kinds import KINDS, command_of, observed, prepared, write_files

RECORDED = json.loads((Path(__file__).parent.parent / "fixtures/released-data.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    datasets = pytest.importorskip("datasets")
    pytest.importorskip("tensorflow_datasets")
    folder = tmp_path_factory.mktemp("kinds")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "datasets")
        patch.chdir(folder)
        write_files(folder)
        yield


@pytest.mark.parametrize("kind", KINDS)
def test_a_command_gives_the_folder_fingerprint_and_rows_that_it_did(files, kind):
    recorded = {name: value for name, value in RECORDED[kind].items() if name != "config"}
    assert observed(*prepared(command_of(kind))) == recorded
