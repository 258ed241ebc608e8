import json

import numpy as np
import pytest

from tests.data.media.making import beep, opened, shades, texts, valid_batch
from tools.prepare_digits import main


@pytest.fixture
def mnist(tmp_path):
    bright = np.full((2, 28, 28), 200, np.uint8)
    np.savez(tmp_path / "mnist.npz", x_train=bright // 2, y_train=[1, 2], x_test=bright[:1], y_test=[7])
    return f"--mnist={tmp_path / 'mnist.npz'}"


def test_pictures_and_recordings_keep_their_splits_labels_and_credit(tmp_path, mnist):
    (tmp_path / "recordings").mkdir()
    for name in ("3_theo_4.wav", "9_theo_5.wav"):
        (tmp_path / "recordings" / name).write_bytes(beep())
    main([str(tmp_path / "out"), mnist, f"--spoken={tmp_path / 'recordings'}"])
    data = opened(tmp_path / "out")
    assert [text[7:12] + text[text.index("[") :] for text in texts(data)] == ["image[seven$]", "audio[three$]"]
    assert shades(valid_batch(data), 0) == [200] and next(data.reports()).counts["records read"] == 3
    assert all(name in (tmp_path / "out/CREDITS.txt").read_text() for name in ("LeCun", "CC BY-SA"))
    with pytest.raises(SystemExit):
        main([str(tmp_path / "out"), mnist])


def test_each_clip_moves_the_way_that_its_answer_says(tmp_path, mnist):
    main([str(tmp_path / "out"), mnist, "--moving=20"])
    batch = valid_batch(opened(tmp_path / "out", {"model.image.height": 48, "model.image.encoder.patch": 48}), 4)
    records = map(json.loads, (tmp_path / "out/valid.jsonl").read_text().splitlines())
    for record, frames in zip(records, batch.media["video"].slots[..., 0], strict=True):
        first, last = (np.argwhere(frame > 100).mean(0) for frame in frames)
        down, right = np.sign(np.round((last - first) / 4))
        moved = {(0, -1): "left", (0, 1): "right", (-1, 0): "up", (1, 0): "down"}[down, right]
        assert record["conversations"][1]["value"] == moved
