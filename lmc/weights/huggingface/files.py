"""A model's files, in a folder or on the hub: JSON, and safetensors read a tensor at a time."""

import glob
import hashlib
import json
import os
import re
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, which safetensors asks for by name)
import numpy as np
from etils import epath
from safetensors import SafetensorError, safe_open

from lmc.data.hub import is_hub_name, small_files
from lmc.data.tokenizers.published import FILES as TOKENIZER_FILES
from lmc.errors import UserError, import_extra, suggestion
from lmc.weights.huggingface import mxfp4
from lmc.weights.storage import exists, locate, reading

CONFIG, WEIGHTS, GENERATION = "config.json", "model.safetensors", "generation_config.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
NOTES = "lmc.json"  # in an export: its files, the checkpoint that it holds, and how its prompts are laid out
NOTED_OPTIONS = ("video.", "max_positions")  # of the model, which that file may also hold
PROCESSOR, IMAGE_PROCESSOR = "processor_config.json", "preprocessor_config.json"
VIDEO_PROCESSOR, CHAT_TEMPLATES = "video_preprocessor_config.json", "additional_chat_templates"
SMALL_FILES = (
    *TOKENIZER_FILES,
    *("vocabulary.json", "vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json", "chat_template.json"),
    *(ADAPTER_CONFIG, GENERATION, NOTES, f"{WEIGHTS}.index.json", IMAGE_PROCESSOR, PROCESSOR),
    *(VIDEO_PROCESSOR, f"{CHAT_TEMPLATES}/*.jinja"),
)
MAX_JSON_BYTES = 2**26  # the index of a model with many experts has tens of megabytes
PICKLED = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
FLOATS = ("F64", "F32", "F16", "BF16")


class Folder:
    """A local folder, or NAME or NAME@REVISION on the hub, whose weights are downloaded only when they are needed."""

    def __init__(self, ref: str) -> None:
        path = Path(locate(ref))
        with reading(path):
            self.on_hub = not exists(epath.Path(path))
        self._repository, _, revision = ref.partition("@")
        if os.path.isfile(path):
            raise UserError(f"{ref} is a file. Give the folder that holds the model's {CONFIG} and safetensors.")
        if self.on_hub and not is_hub_name(self._repository):
            beside = glob.glob(os.path.join(glob.escape(str(path.parent)), "*", ""))
            near = suggestion(path.name, (Path(folder).name for folder in beside))
            raise UserError(
                f"There is no folder {ref}.{near} A model is a run folder, a Hugging Face folder, or a hub name "
                "that does not start with the name of a local folder."
            )
        if self.on_hub:
            failure = f"{ref} is not a folder, and the hub did not give a model of that name"
            fetch = partial(small_files, self._repository, SMALL_FILES, revision or None)
            path = _from_hub(fetch, failure, "Check the name, or the connection.")
        self.path = path  # the hub's cache names a snapshot after its commit
        self.name = f"{self._repository}@{path.name}" if self.on_hub else str(path)

    def files(self, tensors: "Tensors") -> dict[str, epath.Path]:
        """Those that lmc reads, with the config last."""
        small = [name for name in SMALL_FILES if name != CONFIG and self.has(name)]
        small += [f"{CHAT_TEMPLATES}/{path.name}" for path in self.chat_templates()]
        names = [*(path.name for path in tensors.paths), *small, CONFIG]
        return {name: epath.Path(self.path, name) for name in names}

    def has(self, name: str) -> bool:
        return (self.path / name).is_file()

    def has_weights(self) -> bool:
        """Whether they can be read without a download."""
        return not self.on_hub or any(self.path.glob("model*.safetensors"))

    def chat_templates(self) -> list[Path]:
        return sorted(self.path.glob(f"{CHAT_TEMPLATES}/*.jinja"))

    def json(self, name: str) -> dict[str, Any]:
        """In UTF-8, UTF-16 or UTF-32, which the decoder tells apart."""
        where = f"{self.name}/{name}"
        try:
            if (self.path / name).stat().st_size > MAX_JSON_BYTES:
                raise UserError(f"{where} is over {MAX_JSON_BYTES // 2**20} MiB, the limit for a model's JSON file.")
            content = json.loads((self.path / name).read_bytes())
        except FileNotFoundError:
            raise UserError(f"{self.name} is neither a run nor a Hugging Face model: it has no {name}.") from None
        except (OSError, ValueError, RecursionError) as error:
            raise UserError(f"{where} cannot be read ({error}). Repair it, or fetch it again.") from None
        if not isinstance(content, dict):
            raise UserError(f"{where} must hold a JSON object.")
        return content

    def optional(self, name: str) -> dict[str, Any]:
        """As `json`, but a missing file is empty."""
        return self.json(name) if self.has(name) else {}

    def image_processor(self) -> dict[str, Any]:
        """The settings by which transformers prepares this model's pictures."""
        return self.optional(PROCESSOR).get("image_processor") or self.optional(IMAGE_PROCESSOR)

    def settings(self) -> dict[str, Any]:
        return self.json(CONFIG) | {"image_processor": self.image_processor()}

    def first_bytes(self, tensor: str) -> bytes | None:
        """Of a tensor on the hub, if it is there, without downloading its file."""
        name = self.optional(f"{WEIGHTS}.index.json").get("weight_map", {tensor: WEIGHTS}).get(tensor)
        if name is None:
            return None
        hub = import_extra("huggingface_hub", "hf").HfFileSystem()
        with hub.open(f"{self.name}/{name}", block_size=2**16) as file:
            size = min(int.from_bytes(file.read(8), "little"), MAX_JSON_BYTES)
            entry = json.loads(file.read(size)).get(tensor)
            if entry is None:
                return None
            start, stop = entry["data_offsets"]
            file.seek(start, os.SEEK_CUR)
            return bytes(file.read(min(stop - start, 2**12)))

    def weights(self, name: str) -> Path:
        """A safetensors file. From the hub, it is of the same revision as the config."""
        if self.has(name):
            return self.path / name
        pickles = "Pickled weights (.bin, .pt) can run code and are never read: convert them to safetensors."
        if self.on_hub:
            fetch = partial(import_extra("huggingface_hub", "hf").hf_hub_download, revision=self.path.name)
            failure = f"The hub did not give {name} of {self.name}"
            return _from_hub(lambda: fetch(self._repository, name), failure, f"Check the connection. {pickles}")
        pickled = any(file.suffix.lower() in PICKLED for file in self.path.iterdir())
        raise UserError(f"{self.name} has no {name}. {pickles if pickled else 'Fetch or copy the model again.'}")


def _from_hub(fetch: Callable[[], str], failure: str, advice: str) -> Path:
    try:
        return Path(fetch())
    except UserError:
        raise
    except Exception as error:  # The hub's client raises its own errors, its HTTP library's and the system's.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UserError(f"{failure} ({reason.rstrip('.')}). {advice}") from None


class Tensors:
    """The tensors of one safetensors file, or of the shards that its index lists. MXFP4 is seen unpacked."""

    def __init__(self, folder: Folder, name: str = WEIGHTS) -> None:
        self.where, index = folder.name, f"{name}.index.json"
        names = [name]
        if folder.has(index) and not folder.has(name):
            listed = folder.json(index).get("weight_map")
            names = sorted(set(map(str, listed.values()))) if isinstance(listed, dict) else []
            if not names or any(Path(shard).name != shard for shard in names):
                raise UserError(f"The weight_map of {folder.name}/{index} must name files in the same folder.")
        self.paths = [folder.weights(shard) for shard in names]
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.metadata: dict[str, str] = {}
        self._places: dict[str, Path] = {}
        for path in self.paths:
            with _open(path) as file:
                self.metadata |= file.metadata() or {}
                for key in file.keys():  # noqa: SIM118
                    if key in self._places:
                        raise UserError(f"{key} is in both {self._places[key]} and {path}. Fetch the model again.")
                    self._places[key], self.shapes[key] = path, tuple(file.get_slice(key).get_shape())
        self.shapes = mxfp4.unpacked_shapes(self.shapes)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._places:
            return mxfp4.unpack(*(self._read(name + ending, ("U8",)) for ending in (mxfp4.BLOCKS, mxfp4.SCALES)))
        return self._read(name, FLOATS)

    def _read(self, name: str, kinds: tuple[str, ...]) -> np.ndarray:
        # A file that stayed open would keep every page that was read in this process's memory.
        with _open(self._places[name]) as file:
            kind = file.get_slice(name).get_dtype()
            if kind not in kinds:
                raise UserError(
                    f"{name} in {self.where} has the type {kind}. Quantised weights are read only in MXFP4."
                )
            return np.asarray(file.get_tensor(name))

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256("".join(sorted(map(_digest, self.paths))).encode()).hexdigest()


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "np")
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is damaged or incomplete ({error}). Fetch or copy it again.") from None


def _digest(path: Path) -> str:
    stored = path.resolve()
    if stored.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", stored.name):
        return stored.name  # the hub's cache names a large file after its SHA-256
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def relative_name(base: str, export: Path) -> str:
    """How an export names a local base. Exports get shared, so it is ../NAME where a path would reveal too much."""
    if not os.path.isabs(base):
        return base
    place = Path(os.path.realpath(Path(base).parent), Path(base).name)
    shared = Path(os.path.commonpath([place, export]))
    if shared == Path(shared.root) or Path.home().name in place.parent.relative_to(shared).parts:
        return f"../{place.name}"
    return os.path.relpath(place, export)


def name_from_here(base: str) -> str | None:
    """PEFT follows a local base's path from the working directory. Given only if it lies within, and names no home."""
    place, here = Path(os.path.realpath(Path(base).parent), Path(base).name), Path.cwd()
    if not (os.path.isabs(base) and place.is_relative_to(here)) or here == Path(here.root):
        return None
    path = place.relative_to(here)
    return None if Path.home().name in path.parent.parts else f"./{path}"


def full_name(base: str, export: Path) -> str:
    """The inverse of `relative_name`."""
    if base.partition("/")[0] != "..":
        return base
    return os.path.normpath(os.path.join(os.path.realpath(export), base))
