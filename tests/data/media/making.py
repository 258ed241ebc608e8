"""Small media files, and data sets that name them."""

import io
import json
import tarfile
from contextlib import closing

import av
import numpy as np
from PIL import Image

from lmc.config import Config
from lmc.data.loader import open_data
from lmc.data.media.audio import wav_bytes
from lmc.data.media.files import Limits
from lmc.data.report import read_row
from tests.modalities import tower, whisper

# A tile or frame takes 4 tokens, a video 2 frames, and an audio window of 0.08 s up to 4 tokens.
SENSES = tower("siglip") | whisper() | {"model.video.frames": 2}
LIMITS = Limits(Config().data.max_pixels, Config().data.max_seconds)


def encoded(picture, format="PNG", **options):
    picture.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def grey(level, size=(8, 8)):
    return encoded(Image.new("L", size, level))


def tone(seconds, hertz=440, rate=16000):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def beep(seconds=0.05):
    return wav_bytes(tone(seconds), 16000)


def sound(channels, rate, container, codec):
    """A file of [channels, samples] floats."""
    with io.BytesIO() as buffer:
        with av.open(buffer, "w", container) as file:
            layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(channels)]
            track = file.add_stream(codec, rate, layout=layout, options={"strict": "experimental"})
            frame = av.AudioFrame.from_ndarray(np.asarray(channels, np.float32), "fltp", layout)
            frame.rate, frame.pts = rate, 0
            file.mux(track.encode(frame))
            file.mux(track.encode())
        return buffer.getvalue()


def film(levels, container="mp4", codec="libx264", size=(16, 16), **options):
    """Frames of these shades of grey, at 25 a second."""
    with io.BytesIO() as buffer:
        with av.open(buffer, "w", container) as file:
            track = file.add_stream(codec, 25, options={"crf": "4", "threads": "1"} | options)
            track.width, track.height = size
            for level in levels:
                file.mux(track.encode(av.VideoFrame.from_ndarray(np.full((*size[::-1], 3), level, np.uint8), "rgb24")))
            file.mux(track.encode())
        return buffer.getvalue()


def chat(*texts, **fields):
    turns = [{"from": ("human", "gpt")[number % 2], "value": text} for number, text in enumerate(texts)]
    return {"conversations": turns} | fields


def folder(path, records, valid=None, **files):
    """A data set whose files are given by keyword: `a_png` is a.png. It validates on its own records by default."""
    path.mkdir(exist_ok=True)
    for name, content in files.items():
        (path / name.replace("_", ".")).write_bytes(content)
    for split, listed in (("train", records), ("valid", valid or records)):
        (path / f"{split}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in listed))
    return path


def shard(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def opened(path, model=None, given=None, seed=0, splits=None, pairs=False, **options):
    options = {"dataset": "chat", "path": str(path), "length": 128, "batch_size": 4} | options
    config = Config().replace(SENSES | (model or {}) | {f"data.{name}": value for name, value in options.items()})
    return open_data(config.data, seed, given, splits, model=config.model, pairs=pairs)


def train_batch(data, step=0, rows=None):
    with closing(data.train_batches(step, rows or range(data.config.batch_size))) as batches:
        return next(batches)


def valid_batch(data, rows=8):
    return next(data.eval_batches("valid", rows, range(rows)))


def texts(data, batch=None):
    """Each record of a batch as text, with what is trained in brackets."""
    batch = batch or valid_batch(data)
    return [
        "".join(f"[{span.text}]" if span.trained else span.text for span in spans).replace("<|endoftext|>", "$")
        for row in range(len(batch.tokens))
        for spans in read_row(batch, row, data.tokenizer)
    ]


def shades(batch, row, kind="image", segment=None):
    """The shade of each tile or frame that a row's tokens point to, in reading order."""
    index = batch.media[kind].index[row]
    index = index[(index >= 0) & (segment is None or batch.segments[row] == segment)]
    return [round(batch.media[kind].slots[row, slot].mean()) for slot in index[::4] // 4]
