"""Training a whole LLaVA on JPEG files, against transformers' model of the same shape on ready tensors."""

import json
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.loops import train_lmc, train_torch
from benchmarks.report import Row
from benchmarks.setting import Bench
from benchmarks.turns import Clock, Side
from lmc.config.merging import merge

ROWS, LENGTH, SIDE, PATCH, VOCABULARY = 8, 256, 224, 16, 320
PICTURES, PICTURE_SIZE = 64, (500, 375)
# Of both the tower and the decoder, by lmc's name and by transformers'.
SIZES = {("layers", "num_hidden_layers"): 4, ("heads", "num_attention_heads"): 4}
SIZES |= {("width", "hidden_size"): 256, ("ffn_width", "intermediate_size"): 1024}
OPTIONS = {f"{part}.{name}": size for part in ("model", "model.image.encoder") for (name, _), size in SIZES.items()} | {
    "model.vocab_size": VOCABULARY,
    "model.positions": "rope",
    "model.rope.pairing": "halves",
    "model.norm": "rms",
    "model.bias": False,
    "model.gated_mlp": True,
    "model.activation": "silu",
    "model.tie_embeddings": False,
    "model.dropout": 0.0,
    "model.image.height": SIDE,
    "model.image.encoder.kind": "clip",
    "model.image.encoder.patch": PATCH,
    "model.image.encoder.drop_class_tokens": True,
    "data.dataset": "chat",
    "data.tokenizer": "byte",
    "data.batch_size": ROWS,
    "data.length": LENGTH,
}


def llava(bench: Bench) -> list[Row]:
    """LLaVA: a CLIP tower and a Llama, each 4 layers of width 256; 8 rows of 256, of which 196 are a picture"""
    options = OPTIONS | {"data.path": str(_write_chats(bench.scratch / "llava"))}
    return bench.race(
        Side("lmc", partial(_train, options=options, scratch=bench.scratch), keep_memory=True),
        Side("lmc's loader alone", partial(_load, options=options, scratch=bench.scratch), keep_memory=True),
        *bench.torch_sides(partial(train_torch, build=_build, draw=_draw)),
    )


def _write_chats(folder: Path) -> Path:
    """Smooth random pictures, which compress about as well as photographs."""
    from PIL import Image

    folder.mkdir()
    rng, lines = np.random.default_rng(0), []
    for number in range(PICTURES):
        coarse = Image.fromarray(rng.integers(0, 256, (48, 64, 3), np.uint8))
        coarse.resize(PICTURE_SIZE).save(folder / f"{number}.jpg")
        turns = [{"from": "human", "value": "<image>\nWhich one?"}, {"from": "gpt", "value": f"Number {number}."}]
        lines.append(json.dumps({"conversations": turns, "image": f"{number}.jpg"}) + "\n")
    (folder / "train.jsonl").write_text("".join(lines))
    return folder


def _decode_every_time() -> None:
    """As with a data set of real size. These few pictures would stay in memory after their first use."""
    from lmc.data.rows import collate

    collate.KEPT_BYTES = 0


def _train(clock: Clock, options: dict[str, Any], scratch: Path) -> None:
    _decode_every_time()
    train_lmc(clock, options, scratch)


def _load(clock: Clock, options: dict[str, Any], scratch: Path) -> None:
    """Each tick opens the loader anew, or it would read ahead during the other sides' turns."""
    from lmc.data.loader import open_data

    _decode_every_time()
    config = merge([options, {"data.cache_dir": str(scratch / "tokens")}])
    data, steps = open_data(config.data, config.seed, model=config.model), 16
    clock.facts["flops_per_token"] = 0
    while True:
        with closing(data.train_batches(0, range(ROWS), None)) as batches:
            tokens = sum(batch.tokens.size for batch in islice(batches, steps))
        clock.tick(tokens)


def _build() -> Any:
    from transformers import LlavaConfig, LlavaForConditionalGeneration

    sizes = {name: size for (_, name), size in SIZES.items()}
    config = LlavaConfig(
        vision_config=sizes | {"model_type": "clip_vision_model", "image_size": SIDE, "patch_size": PATCH},
        text_config=sizes | {"model_type": "llama", "vocab_size": VOCABULARY},
        image_token_index=VOCABULARY - 1,
        vision_feature_layer=-1,
    )
    return LlavaForConditionalGeneration(config)


def _draw(model: Any) -> dict[str, Any]:
    import torch

    tokens = torch.randint(VOCABULARY - 1, (ROWS, LENGTH))
    tokens[:, : (SIDE // PATCH) ** 2] = VOCABULARY - 1
    return {"input_ids": tokens, "labels": tokens, "pixel_values": torch.randn(ROWS, 3, SIDE, SIDE)}
