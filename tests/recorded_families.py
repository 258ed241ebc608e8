"""transformers' logits for tiny models with seeded weights, kept so that the quick tier needs no PyTorch.

python -m tests.recorded_families    # records them again
"""

import json
import re
import tempfile
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from lmc.weights.huggingface.tokenizer import tokenizer_files
from tests.exports import LETTERS
from tests.parity.reference import IDS, reloaded, saved, their_logits

FILE = Path(__file__).parent / "fixtures/family-logits.jsonl"
FAMILIES = ("qwen3", "qwen3_moe", "gemma3_text", "gemma3", "olmo2", "olmo3", "olmoe", "smollm3", "gpt_neox", "gpt_oss")
ROW, KEPT = IDS[:1, :16], np.s_[0, 3::4]  # The row is longer than any of the windows.


def seeded(name, shape):
    noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape)
    return (0.2 * noise + bool(re.search(r"norm\.weight$", name))).astype(np.float32)


def write_model(record, folder):
    """A folder as transformers saves it, and its tensors."""
    tensors = {name: seeded(name, shape) for name, shape in record["shapes"].items()}
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for name, content in (
        tokenizer_files(LETTERS, None) | {"config.json": json.dumps(record["config"]).encode()}
    ).items():
        (folder / name).write_bytes(content)
    return tensors


def recorded():
    return {record["config"]["model_type"]: record for record in map(json.loads, FILE.read_text().splitlines())}


def record_of(family, scratch):
    saved(family, scratch / "saved")
    files = sorted((scratch / "saved").glob("*.safetensors"))
    shapes = {name: tensor.shape for file in files for name, tensor in load_file(file).items()}
    record = {"config": json.loads((scratch / "saved/config.json").read_text()), "shapes": shapes}
    write_model(record, scratch / "seeded")
    return record | {"logits": their_logits(reloaded(scratch / "seeded"), ROW)[KEPT].astype(float).round(6).tolist()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        records = [record_of(family, Path(root, family)) for family in FAMILIES]
    FILE.write_text("".join(f"{json.dumps(record, separators=(',', ':'))}\n" for record in records))
