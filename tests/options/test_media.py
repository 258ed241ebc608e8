"""What the options of media do to the data. A tile or frame takes 4 tokens."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from pytest import approx

from lmc.data.loader import open_data
from tests.data.media.making import SENSES, beep, chat, encoded, film, folder, grey, texts, valid_batch
from tests.options.cases import Has, cases
from tests.support import load_config

STRIPES = Image.fromarray(np.repeat(np.uint8([[0, 100, 200]] * 8), 8, axis=1))  # three tiles, side by side
FILES = {"a_png": encoded(STRIPES), "a_wav": beep(0.11), "b_wav": beep(1), "a_mp4": film([40, 80, 120, 160, 200])}
SETS = {
    "picture": [chat("<image>", "A", image="a.png")],
    "video": [chat("<video>", "A", video="a.mp4")],
    "sound": [chat("<audio>", "A", audio="a.wav")],
    "speech": [chat("<audio>", "A", audio="b.wav")],
    "caption": [{"image": "a.png", "caption": "old", "about": {"title": "new"}}],
    "question": [{"image": "a.png", "question": "Q", "answer": "A"}],
    "album": [chat("<image>", "A", image=f"{number}.png") for number in range(8)],
}
IMAGE = "--model.image"
TILED = f"{IMAGE}.max_tiles 3 {IMAGE}.tiling aspect"
PACKED = "--data.packing_buffer 9 --data.length 200"


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    root = tmp_path_factory.mktemp("media")
    for name, records in SETS.items():
        folder(root / name, records * 4, **FILES, **{f"{number}_png": grey(number) for number in range(8)})
    folder(root / "elsewhere", [], a_png=grey(33))
    (root / "requests.json").write_text(json.dumps(["Say."]))
    return root


@pytest.fixture(autouse=True)
def here(sets, monkeypatch):
    monkeypatch.chdir(sets)


def loaded(*words):
    config, threads = load_config(words), set(threading.enumerate())
    data = open_data(config.data, config.seed, splits=["valid"], model=config.model)
    batch = valid_batch(data)
    [slots] = [media.slots[0] for media in batch.media.values()]
    return {
        "text": texts(data, batch)[0],
        "slots": slots.shape,
        "shades": slots.reshape(len(slots), -1).mean(1).round().tolist(),
        "top line": slots[0, 0].reshape(slots.shape[2], -1)[:, 0].tolist(),
        "records in a row": int(batch.segments.max()),
        "threads": sum(thread.name.startswith("lmc-media") for thread in set(threading.enumerate()) - threads),
    }


def resized(how):
    return {"top line": np.asarray(STRIPES.resize((8, 8), how))[0].tolist()}


@cases(
    {
        f"{IMAGE}.height 12": {"slots": (1, 12, 12, 3), "text": Has("<image: 9 tokens>")},
        f"{IMAGE}.width 12": {"slots": (1, 8, 12, 3), "text": Has("<image: 6 tokens>")},
        f"{IMAGE}.resize crop": {"top line": [100] * 8},
        f"{IMAGE}.resize crop {IMAGE}.width 16 {IMAGE}.crop_share 0.5": {
            "top line": np.asarray(STRIPES.resize((48, 16)))[4, 16:32].tolist()
        },
        f"{IMAGE}.resample bilinear": resized(Image.Resampling.BILINEAR),
        f"{IMAGE}.resample lanczos": resized(Image.Resampling.LANCZOS),
        TILED: {"refused": None, "shades": [0, 100, 200], "text": Has("<image: 12 tokens>")},
        f"{TILED} {IMAGE}.max_tiles 2": {"slots": (2, 8, 8, 3)},
        f"{TILED} {IMAGE}.thumbnail": {"shades": [0, 100, 200, 100]},
        f"{TILED} {IMAGE}.tile_tags": {"text": Has("<tile_1><image: 4 tokens><tile_2><image: 4 tokens><tile_global")},
        f"{IMAGE}.wrapper internvl": {"text": Has("<img><image: 4 tokens></img>")},
        "--data.path video --model.video.frames 3": {"shades": approx([40, 120, 200], abs=2)},
        "--data.path sound --model.audio.seconds 0.04": {"slots": (3, 4, 5)},
        "--data.media_root elsewhere": {"shades": [33]},
        "--data.path caption --data.field_map caption=about[title]": {"text": Has("[new$]")},
        "--data.path caption --data.caption_prompts requests.json": {"text": Has("\nSay.\n")},
        "--data.path question --data.question_system Hush.": {"text": Has("System:\nHush.\n")},
        f"{PACKED} --data.image_slots 3": {"records in a row": 3},
        f"{PACKED} --data.path video --data.video_slots 6": {"records in a row": 3},
        f"{PACKED} --data.path sound --data.audio_slots 6": {"records in a row": 3},
        "--data.max_pixels 191": {"refused": Has("more than 191 pixels")},
        "--data.path speech --data.max_seconds 0.5": {"refused": Has("more than 0.5 seconds")},
        "--data.path video --data.max_seconds 0.1": {"refused": Has("more than 0.1 seconds")},
    },
    " ".join(f"--{name} {value}" for name, value in SENSES.items())
    + " --data.dataset chat --data.path picture --data.length 99",
)
def test_slots(case):
    case.assert_shown(loaded)


@cases(
    {"--data.workers 1 --data.workers 3": {"threads": 3}},
    " ".join(f"--{name} {value}" for name, value in SENSES.items()) + " --data.dataset chat --data.path album",
)
def test_workers_decode_side_by_side(case, monkeypatch):
    """Each picture takes until all have been handed out, so the pool starts as many threads as it may."""

    def slow_map(self, function, items):
        handed_out = threading.Event()
        futures = [self.submit(lambda item=item: handed_out.wait() and function(item)) for item in items]
        handed_out.set()
        return [future.result() for future in futures]

    monkeypatch.setattr(ThreadPoolExecutor, "map", slow_map)
    case.assert_shown(loaded)
