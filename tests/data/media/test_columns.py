"""Media in the columns of Hugging Face and TFDS data sets."""

import io

import numpy as np
import pytest

from tests.data.media.making import beep, grey, opened, shades, texts, train_batch, valid_batch

IMAGE = "User:\n<image: 4 tokens>\nDescribe the image.\n\nAssistant:\n"


def parquet(folder, rows):
    import pyarrow
    import pyarrow.parquet

    for split in ("train", "validation"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{split}.parquet")
    return folder


@pytest.fixture
def datasets(tmp_path_factory, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))
    return datasets


def test_parquet_columns_hold_the_files(tmp_path, datasets):
    rows = [
        {"photo": {"bytes": grey(40 + n), "path": None}, "audio": {"bytes": beep()}, "text": f"t{n}"} for n in (0, 1)
    ]
    data = opened(parquet(tmp_path, rows), dataset="hf", field_map=["image=photo"], tokenizer="char")
    assert texts(data)[1] == IMAGE.replace("\nD", "\n<audio: 3 tokens>\nD") + "[t1$]"
    assert shades(valid_batch(data), 1) == [41] and data.tokenizer.vocab_size == 101


def test_a_saved_data_set_gives_its_class_names(tmp_path, datasets):
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["dark", "light"]))
    columns = {"image": [{"bytes": grey(level), "path": None} for level in (5, 250)], "label": [0, 1]}
    split = datasets.Dataset.from_dict(columns, features)
    datasets.DatasetDict(train=split, validation=split).save_to_disk(tmp_path)
    data = opened(tmp_path, dataset="hf")
    assert texts(data) == [IMAGE + "[dark$]", IMAGE + "[light$]"] and shades(valid_batch(data), 1) == [250]


def test_a_stream_keeps_its_slots_and_its_records_their_pictures(tmp_path, datasets):
    rows = [{"image": {"bytes": grey(n)}, "caption": str(n)} for n in range(35)]
    data = opened(parquet(tmp_path, rows), dataset="hf", streaming=True, stream_buffer=10, batch_size=35)
    batch = train_batch(data)
    assert texts(data, batch) == [f"{IMAGE}[{shades(batch, row)[0]}$]" for row in range(35)]
    assert sorted(batch.media["image"].slots.mean((1, 2, 3, 4))) == list(range(35))


def test_tfds_pictures_sounds_and_labels_are_read(tmp_path, monkeypatch):
    tfds = pytest.importorskip("tensorflow_datasets")
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)

    class Shades(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(names=["dark", "light"])}
            features["audio"] = tfds.features.Tensor(shape=(), dtype=np.str_)  # a file's bytes
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, manager):
            return {"train": self._generate_examples(), "validation": self._generate_examples()}

        def _generate_examples(self):
            yield 0, {"image": io.BytesIO(grey(250)), "label": 1, "audio": beep()}

    Shades(data_dir=tmp_path, file_format="array_record").download_and_prepare()
    data = opened(tmp_path, dataset="tfds")
    assert texts(data) == [IMAGE.replace("\nD", "\n<audio: 3 tokens>\nD") + "[light$]"]
    assert shades(valid_batch(data), 0) == [250]
