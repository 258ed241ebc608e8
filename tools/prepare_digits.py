"""Build the data of the `digits` and `moving-digits` recipes from MNIST and the Free Spoken Digit Dataset.

    python tools/prepare_digits.py data/digits --mnist mnist.npz --spoken free-spoken-digit-dataset.tar.gz
    python tools/prepare_digits.py data/moving --mnist mnist.npz --moving 1200

The folder gets train.jsonl and valid.jsonl, the files that they name, and the sources' credits.
"""

import argparse
import json
import re
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import av
import numpy as np
from PIL import Image

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
STEPS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}  # in rows and columns
CANVAS, FRAMES = 64, 12
RECORDING = re.compile(r"(\d)_[A-Za-z]+_(\d+)\.wav", re.IGNORECASE)
MNIST_CREDIT = "Pictures: the MNIST database, by Yann LeCun, Corinna Cortes and Christopher Burges.\n"
SPOKEN_CREDIT = (
    "Recordings: the Free Spoken Digit Dataset, by its contributors, under CC BY-SA 4.0.\n"
    "https://github.com/Jakobovski/free-spoken-digit-dataset\n"
)
Sample = tuple[str, dict[str, Any]]  # a split, and a record for it


def chat(kind: str, name: str, question: str, answer: str) -> dict[str, Any]:
    turns = [{"from": "human", "value": f"<{kind}>\n{question}"}, {"from": "gpt", "value": answer}]
    return {"conversations": turns, kind: name}


def read_mnist(path: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Pictures and labels by split, from Keras's mnist.npz or one with train_images, valid_labels and so on."""
    with np.load(path) as arrays:
        if "x_train" in arrays:
            return {"train": (arrays["x_train"], arrays["y_train"]), "valid": (arrays["x_test"], arrays["y_test"])}
        return {split: (arrays[f"{split}_images"], arrays[f"{split}_labels"]) for split in ("train", "valid")}


def pictures(mnist: Path, out: Path) -> Iterator[Sample]:
    for split, (images, labels) in read_mnist(mnist).items():
        (out / "images" / split).mkdir(parents=True)
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            name = f"images/{split}/{number:05}.png"
            Image.fromarray(image).save(out / name)
            yield split, chat("image", name, "Which digit?", NAMES[label])


def _files(source: Path) -> Iterator[tuple[PurePosixPath, bytes]]:
    if source.is_dir():
        for path in sorted(source.rglob("*.wav")):
            yield PurePosixPath(path.relative_to(source)), path.read_bytes()
        return
    with tarfile.open(source) as archive:
        for member in archive:
            if member.isfile() and (file := archive.extractfile(member)):
                yield PurePosixPath(member.name), file.read()


def recordings(source: Path, out: Path) -> Iterator[Sample]:
    """Files under train/ or valid/ keep that split. Otherwise takes 0 to 4 validate, as the data set's authors ask."""
    found = {}
    for path, content in _files(source):
        if match := RECORDING.fullmatch(path.name):
            own = path.parent.name
            split = own if own in ("train", "valid") else "valid" if int(match[2]) < 5 else "train"
            name = f"audio/{split}/{path.name}"
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            (out / name).write_bytes(content)
            found[name] = split, chat("audio", name, "Which digit?", NAMES[int(match[1])])
    if not found:
        raise ValueError(f"{source} holds no file named like 7_jackson_32.wav")
    return (found[name] for name in sorted(found))


def moving_frames(image: np.ndarray, direction: str, rng: np.random.Generator) -> np.ndarray:
    """The digit sliding 8 to 20 pixels. Opposite directions have the same paths, so only the order tells them apart."""
    canvas = np.pad(image, [(0, CANVAS - size) for size in image.shape])
    travel = np.array(STEPS[direction]) * rng.integers(8, 21)
    start = rng.integers(np.maximum(0, -travel), CANVAS - np.array(image.shape) - np.maximum(0, travel) + 1)
    places = np.rint(np.linspace(start, start + travel, FRAMES)).astype(int)
    return np.stack([np.roll(canvas, tuple(place), (0, 1)) for place in places])


def write_video(path: Path, frames: np.ndarray) -> None:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=12, options={"threads": "1", "preset": "veryfast"})
        stream.height, stream.width = frames.shape[1:]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "gray")))
        container.mux(stream.encode())


def videos(mnist: Path, count: int, out: Path) -> Iterator[Sample]:
    """`count` clips to train on and a fifth as many to validate, each of a digit from MNIST's own split."""
    rng = np.random.default_rng(0)
    for split, (images, _) in read_mnist(mnist).items():
        (out / "videos" / split).mkdir(parents=True)
        for number in range(count if split == "train" else -(-count // 5)):
            name, direction = f"videos/{split}/{number:05}.mp4", list(STEPS)[number % len(STEPS)]
            write_video(out / name, moving_frames(images[rng.integers(len(images))], direction, rng))
            yield split, chat("video", name, "Which way?", direction)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--mnist", type=Path, metavar="FILE.npz", help="MNIST, as Keras publishes it")
    other = parser.add_mutually_exclusive_group()
    other.add_argument("--spoken", type=Path, metavar="PATH", help="the spoken digits: a folder or a tar archive")
    other.add_argument("--moving", type=int, metavar="N", help="write N MP4 clips of moving digits instead")
    args = parser.parse_args(argv)
    if not (args.mnist or args.spoken):
        parser.error("give --mnist, --spoken or both")
    if args.moving is not None and args.moving < 1:
        parser.error("--moving takes a positive number of clips")
    for path in (args.mnist, args.spoken):
        if path and not path.exists():
            parser.error(f"there is no file or folder {path}")
    if args.out.exists() and (args.out.is_file() or any(args.out.iterdir())):
        parser.error(f"{args.out} is not an empty folder")
    try:
        if args.moving:
            samples = list(videos(args.mnist, args.moving, args.out))
        else:
            samples = list(pictures(args.mnist, args.out)) if args.mnist else []
            samples += recordings(args.spoken, args.out) if args.spoken else []
    except (OSError, KeyError, ValueError, EOFError, tarfile.TarError, zipfile.BadZipFile) as error:
        parser.error(f"cannot build {args.out}: {error}")
    for split in ("train", "valid"):
        lines = [json.dumps(record) + "\n" for name, record in samples if name == split]
        (args.out / f"{split}.jsonl").write_text("".join(lines))
        print(f"{args.out / split}.jsonl: {len(lines):,} records")
    (args.out / "CREDITS.txt").write_text(MNIST_CREDIT * bool(args.mnist) + SPOKEN_CREDIT * bool(args.spoken))


if __name__ == "__main__":
    main()
