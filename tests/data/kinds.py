"""A small example of every kind of data, and what a run makes of each: its fingerprint, default folder and rows.

The files depend on no library's version. With a release on PYTHONPATH, `python tests/data/kinds.py` prints its record.
"""

import gzip
import hashlib
import io
import json
import os
import shlex
import sys
import tarfile
import tempfile
import wave
from contextlib import closing, redirect_stdout
from itertools import islice
from pathlib import Path

import numpy as np
import yaml

from lmc.config import Config
from lmc.config.files import dump_config
from lmc.parallel.mesh import build_mesh
from lmc.training.prepare import prepare
from tests.support import load_config

MODEL = "--n_layer 1 --n_head 2 --n_embd 16 --n_inner 16 --batch-size 8 --max_step 10 --seed 3"
ROWS = "--tgt_len 64"
TASK = {"taskname": "echo", "prompt_template": "{text} = {label}", "answer_field": "label", "truncate_field": "text"}
TASKS = f"--dataset tasks --data.task_templates '{json.dumps(TASK | {'answer_only_loss': True})}'"
SIGHT = "--model.image.encoder.kind siglip --model.image.height 8 --model.image.encoder.patch 4"
HEARING = "--model.audio.encoder.kind whisper --model.audio.seconds 0.08"
STREAM = "--data.streaming --data.stream_buffer 20"
KINDS = {
    "text": f"--dataset text --data-path a.txt {ROWS}",
    "text in default rows": "--dataset text --data-path a.txt",
    "text in order, with context": "--dataset text --data-path a.txt --data.shuffle false --tgt_len 16 --ext_len 8",
    "text as characters": f"--dataset text --data-path a.txt --tokenizer char {ROWS} --data.eval_stride 24",
    "text as subwords": f"--dataset text --data-path a.txt --tokenizer subwords --special-tokens <tool> {ROWS}",
    "gzipped UTF-16 text": f"--dataset text --data-path packed.txt.gz {ROWS}",
    "a folder of books": f"--dataset text --data-path books {ROWS}",
    "a folder of splits": f"--dataset text --data-path corpus {ROWS}",
    "a folder of splits and another file": f"--dataset text --data-path untidy {ROWS}",
    "a pair of tables": f"--dataset text --data-path pair {ROWS}",
    "wt103": f"--dataset wt103 --data-path corpus {ROWS}",
    "wt2": f"--dataset wt2 --data-path corpus {ROWS}",
    "ptb": f"--dataset ptb --data-path corpus {ROWS}",
    "words in one file": "--dataset wt2 --data-path a.txt --tgt_len 16",
    "lm1b": f"--dataset lm1b --data-path lm1b {ROWS}",
    "enwik8": f"--dataset enwik8 --data-path raw/enwik8 {ROWS}",
    "text8": f"--dataset text8 --data-path raw/text8 {ROWS}",
    "documents": f"--dataset text --data-path documents.jsonl {ROWS}",
    "packed documents": "--dataset text --data-path documents.jsonl --packing-buffer-size 16 --tgt_len 32",
    "documents in JSON": f"--dataset text --data-path documents.json --data.text_field label {ROWS}",
    "documents in CSV": f"--dataset text --data-path documents.csv --tokenizer char {ROWS}",
    "documents in TSV": f"--dataset text --data-path documents.tsv {ROWS}",
    "documents in Parquet": f"--dataset text --data-path hub/data/train-00000-of-00001.parquet {ROWS}",
    "documents with a bad one": f"--dataset text --data-path faulty.jsonl --data.skip_bad 1 {ROWS}",
    "chats": "--dataset chat --data-path chats.jsonl --tgt_len 128",
    "chats that are cut": "--dataset chat --data-path long --tgt_len 128",
    "chats in default rows": "--dataset chat --data-path long",
    "packed chats": "--dataset chat --data-path chats.jsonl --packing-buffer-size 16",
    "chats by a template": "--dataset chat --data-path chats.jsonl --tokenizer subwords --tgt_len 128",
    "chats by name": "--dataset chat --data-path chats.jsonl --data.prompt_format mistral --tgt_len 128",
    "tasks": f"{TASKS} --data-path tasks.jsonl --tgt_len 32",
    "a mixture": "--data.mixture a.txt=2 documents.jsonl=1 chat:chats.jsonl=1 --tgt_len 128",
    "hf files": "--dataset hf --data-path chats.jsonl --tgt_len 128",
    "hf folder": f"--dataset hf --data-path hub {ROWS}",
    "hf saved": f"--dataset hf --data-path saved {ROWS}",
    "hf splits": f"--dataset hf --data-path pair --data.splits train=my_test valid=my_train {ROWS}",
    "streamed files": f"--dataset hf --data-path documents.jsonl {STREAM} {ROWS}",
    "streamed chats": f"--dataset hf --data-path long {STREAM}",
    "streamed folder": f"--dataset hf --data-path streamed {STREAM} {ROWS}",
    "tfds": f"--dataset tfds --data-path tfds {ROWS}",
    "pictures": f"--dataset chat --data-path media/pictures.jsonl {SIGHT} --tgt_len 96",
    "tiles": f"--dataset chat --data-path media/pictures.jsonl {SIGHT} --model.image.tiling aspect "
    "--model.image.max_tiles 2 --packing-buffer-size 16",
    "pictures elsewhere": f"--dataset chat --data-path captions.jsonl --data.media_root media {SIGHT} --tgt_len 96",
    "sounds": f"--dataset chat --data-path media/sounds.jsonl {HEARING} --tgt_len 96",
    "videos": f"--dataset chat --data-path media/videos.jsonl {SIGHT} --model.video.frames 2 --tgt_len 96",
    "shards": f"--dataset webdataset --data-path shards {SIGHT} --tgt_len 128",
    "one shard": f"--dataset webdataset --data-path shards/train-0.tar {SIGHT} --tgt_len 128",
    "a blend": f"--dataset webdataset --data-path blend.yaml {SIGHT} --tgt_len 128",
    "mock": f"--dataset mock {HEARING} --tgt_len 64",
}
WORDS = "The a cat dog sat ran on under mat hill and then slept naïve 東京 42 end. <unk>".split()  # noqa: SIM905


def _lines(count, seed, longest=8):
    digests = (hashlib.sha256(f"{seed} {number}".encode()).digest() for number in range(count))
    return [" ".join(WORDS[byte % len(WORDS)] for byte in own[1 : 3 + own[0] % longest]) for own in digests]


def _text(count, seed):
    return "".join(line + "\n" for line in _lines(count, seed))


def _jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def _chats(count, seed, repeats=1):
    pairs = zip(_lines(count, seed, 4), _lines(count, seed + 1, 4), strict=True)
    turns = ([{"role": "user", "content": q}, {"role": "assistant", "content": a * repeats}] for q, a in pairs)
    return [{"messages": own} for own in turns]


def _picture(number, kind="BMP"):
    from PIL import Image

    frames = [Image.new("L", (8 + 8 * (number % 2), 8), (10 * number + step) % 250) for step in (0, 100)]
    moving = {"save_all": True, "append_images": frames[1:]} if kind == "GIF" else {}
    frames[0].save(buffer := io.BytesIO(), kind, **moving)
    return buffer.getvalue()


def _sound(number):
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((np.arange(500 + 100 * number) % (20 + number) * 300).astype("<i2").tobytes())
    return buffer.getvalue()


def _shard(numbers):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for number in numbers:
            fields = json.dumps({"question": f"Shade {number}?", "answer": WORDS[number % 9]}).encode()
            for name, content in ((f"{number}.bmp", _picture(number)), (f"{number}.json", fields)):
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def _subwords():
    merges = [["a", "t"], ["h", "e"], ["c", "at"], ["T", "he"], ["o", "n"]]
    specials = ["<unk>", "<s>", "</s>"]
    symbols = [*specials, *sorted(set("".join(WORDS) + " \n:userassistant")), *map("".join, merges)]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    model = {"type": "BPE", "unk_token": "<unk>", "vocab": {s: n for n, s in enumerate(symbols)}, "merges": merges}
    added = [{"id": number, "content": token} | flags for number, token in enumerate(specials)]
    template = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    return {
        "subwords/tokenizer.json": json.dumps({"added_tokens": added, "model": model, "decoder": {"type": "Fuse"}}),
        "subwords/tokenizer_config.json": json.dumps({"eos_token": "</s>", "chat_template": template}),
    }


def write_files(folder):
    """All that KINDS read."""
    documents = [{"text": line, "label": f"label {number // 6}"} for number, line in enumerate(_lines(60, 1))]
    table = "text,label\n" + "".join(f"{record['text']},{record['label']}\n" for record in documents)
    splits = {"train.txt": _text(200, 2), "valid.txt": _text(30, 3), "test.txt": _text(20, 4)}
    captions = [{"image": f"{number}.bmp", "caption": line} for number, line in enumerate(_lines(20, 5, 3))]
    trained = [{"path": "shards", "weight": 3}, {"path": "energon", "subflavors": {"is_llava_training": True}}]
    files = {
        "a.txt": _text(200, 0),
        "packed.txt.gz": gzip.compress(_text(200, 0).replace("\n", "\r\n").encode("utf-16")),
        **{f"books/{name}.txt": _text(60, name) for name in ("emma", "kim", "she")},
        **{f"{place}/{name}": text for place in ("corpus", "untidy", "lm1b") for name, text in splits.items()},
        "untidy/all.txt": "".join(splits.values()),
        "lm1b/1b_word_vocab.txt": "\n".join(["<S>", "<UNK>", *WORDS[:12]]),
        "pair/my_train.csv": table,
        "pair/my_test.csv": "text\n" + _text(30, 6),
        "raw/enwik8": _text(200, 7),
        "raw/text8": _text(200, 8).replace("\n", " ").lower(),
        "documents.jsonl": _jsonl(documents),
        "documents.json": json.dumps(documents, indent=1),
        "documents.csv": table,
        "documents.tsv": table.replace(",", "\t"),
        "faulty.jsonl": _jsonl([*documents[:9], {"txet": "?"}, *documents[9:]]),
        "chats.jsonl": _jsonl(_chats(40, 9)),
        "long/train.jsonl": _jsonl(_chats(40, 11, repeats=20)),
        "long/valid.jsonl": _jsonl(_chats(6, 13)),
        "tasks.jsonl": _jsonl({"taskname": "echo"} | record for record in documents),
        "streamed/README.md": "---\nconfigs:\n- config_name: en\n  data_files: en/*\n---\n",
        "streamed/en/0.jsonl": _jsonl(documents[:30]),
        "streamed/en/1.jsonl": _jsonl(documents[30:]),
        "captions.jsonl": _jsonl(captions),
        "media/pictures.jsonl": _jsonl(captions),
        "media/sounds.jsonl": _jsonl({"audio": f"{n}.wav", "text": WORDS[n % 9]} for n in range(20)),
        "media/videos.jsonl": _jsonl({"video": f"{n}.gif", "text": WORDS[n % 9]} for n in range(20)),
        **{f"media/{number}.bmp": _picture(number) for number in range(20)},
        **{f"media/{number}.gif": _picture(number, "GIF") for number in range(20)},
        **{f"media/{number}.wav": _sound(number) for number in range(20)},
        "shards/train-0.tar": _shard(range(20)),
        "shards/val-0.tar": _shard(range(20, 24)),
        "energon/part-0.tar": _shard(range(30, 40)),
        "energon/.nv-meta/split.yaml": "split_parts: {train: [part-0.tar]}\nexclude: [part-0.tar/31]\n",
        "blend.yaml": json.dumps({"splits": {"train": {"datasets": trained}, "val": {"datasets": trained[:1]}}}),
    }
    for name, content in (files | _subwords()).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    _write_with_libraries(folder, documents)


def _write_with_libraries(folder, documents):
    import datasets
    import tensorflow_datasets as tfds

    (folder / "hub/data").mkdir(parents=True)
    for name, records in (("train", documents[:50]), ("validation", documents[50:])):
        datasets.Dataset.from_list(records).to_parquet(folder / f"hub/data/{name}-00000-of-00001.parquet")
    datasets.Dataset.from_list(documents).save_to_disk(folder / "saved")

    class Notes(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        name, VERSION = "notes", tfds.core.Version("1.0.0")

        def _info(self):
            features = tfds.features.FeaturesDict({name: tfds.features.Text() for name in documents[0]})
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            yield from enumerate(documents)

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    Notes(data_dir=folder / "tfds", file_format="array_record").download_and_prepare()


def command_of(kind):
    return shlex.split(f"{MODEL} {KINDS[kind]}")


def prepared(words):
    """The resolved config and the data of `lmc train WORDS`."""
    config = load_config(words)
    config, _, data, *_ = prepare(config, build_mesh(config.mesh))
    return config, data


def _digest(batches):
    """Of every id, weight and place. A picture counts by its shade, which any decoder gives alike."""
    values = []
    for batch in batches:
        values += [leaf.tolist() for leaf in batch[:5]]
        for kind, media in sorted((batch.media or {}).items()):
            shades = None if kind == "audio" else media.slots.mean((2, 3, 4)).round().tolist()
            values += [kind, media.index.tolist(), media.slots.shape, shades]
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


def observed(config, data):
    found = {"folder": Path(config.run.dir).name, "fingerprint": data.fingerprint}
    for start in (0, 40):
        with closing(data.train_batches(start, range(8))) as batches:
            found[f"steps from {start}"] = _digest(islice(batches, 4))
    return found | {split: _digest(data.eval_batches(split, 4, range(4))) for split in data.splits if split != "train"}


def _saved(config):
    """Its config.yaml, without the folder or what every run has alike."""

    def changes(tree, usual):
        inner = {k: changes(v, usual.get(k, {})) if isinstance(v, dict) else v for k, v in tree.items()}
        return {k: v for k, v in inner.items() if v != {} and v != usual.get(k)}

    tree = yaml.safe_load(dump_config(config.replace({"run.dir": None})).replace(f"{Path.cwd()}/", ""))
    kept = changes(tree, Config().model_dump(mode="json"))
    return kept | {"data": kept["data"] | {"length": config.data.length}}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
        os.chdir(scratch)
        write_files(Path.cwd())
        runs = {kind: prepared(command_of(kind)) for kind in KINDS}
        records = {kind: observed(config, data) | {"config": _saved(config)} for kind, (config, data) in runs.items()}
    lines = [f"{json.dumps(kind)}: {json.dumps(record)}" for kind, record in records.items()]
    print("{\n" + ",\n".join(lines) + "\n}")
