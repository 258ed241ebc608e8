"""What whole vision-language models share: a language model of another family, with a tower beside it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from lmc.config import ModelConfig
from lmc.config.media import AudioConfig, ImageConfig, VideoConfig
from lmc.data.tokenizers import Tokenizer
from lmc.errors import UserError
from lmc.model.decoder import Decoder
from lmc.model.parameters import specs
from lmc.weights.huggingface.config_json import Options, Settings, write_activation
from lmc.weights.huggingface.counterpart import find_counterpart
from lmc.weights.huggingface.encoders import FILTERS, SIZES, UNUSED_IN_TOWER, tower_names
from lmc.weights.huggingface.family import Architecture, Conversion, Family, find_family
from lmc.weights.huggingface.files import IMAGE_PROCESSOR
from lmc.weights.huggingface.lazy_weights import Arrays, LazyWeights
from lmc.weights.huggingface.weight_names import with_prefixes

PLACEHOLDER = "<image>"


class VisionLanguage(Family, ABC):
    """Its `names` are the projector's. Its settings hold the image processor's too, as `image_processor`."""

    decoder_prefixes: dict[str, str]  # the start of the language model's own names -> that within the whole
    tower_prefixes: dict[str, str]  # for each kind of tower
    module_prefixes: dict[str, str] = {}  # the start of names in files -> that of the modules once loaded
    placeholder_key: str  # of config.json
    wrapper = "none"  # as `model.image.wrapper`
    markers: tuple[str, ...] = ()  # the tokens that its processor puts around a picture

    @abstractmethod
    def read_parts(self, settings: Settings) -> tuple[Settings, Options]:
        """The language model's config, and the options of `model.image`."""

    @abstractmethod
    def write_parts(self, model: ModelConfig, text: Settings) -> tuple[Settings, dict[str, Settings]]:
        """The nearest config.json, given the language model's, and the processor's files by name."""

    def describe(self, settings: Settings) -> Architecture:
        text, image = self.read_parts(settings)
        ImageConfig().replace(image).check("its tower")
        decoder = find_family(text).describe(text)
        model = decoder.model.replace({f"image.{name}": value for name, value in image.items()})

        tower = model.image.encoders[0]
        own = with_prefixes(tower_names(tower), {"": self.tower_prefixes[tower.kind]})
        names = with_prefixes(decoder.names, self.decoder_prefixes) | self.names
        names |= {f"image.encoders.0.{name}": theirs for name, theirs in own.items()}
        return Architecture(model, names, f"{decoder.ignored}|{UNUSED_IN_TOWER}", self.prefixes)

    def write_whole(self, model: ModelConfig) -> Conversion | None:
        if self.wrapper not in ("none", model.image.wrapper):  # so unlike the model that its reasons would mislead
            return None
        no_media = {"image": ImageConfig(), "video": VideoConfig(), "audio": AudioConfig()}
        lacking, text, *_ = find_counterpart(model.model_copy(update=no_media))
        if model.audio.on:
            lacking.append("model.audio")
        if model.image.encoder.kind not in self.tower_prefixes:
            lacking.append(f"model.image.encoder.kind {model.image.encoder.kind}")
        if lacking:
            return Conversion(lacking)
        settings, files = self.write_parts(model, text)
        try:
            read = self._read_back(settings, files)
        except (UserError, ValueError) as error:
            return Conversion([f"model.image ({str(error).rstrip('.')})"])
        ours, theirs = _behaviour(model), _behaviour(read.model)
        lacking = [f"model.image.{name} {value}" for name, value in ours.items() if value != theirs[name]]
        return Conversion(lacking, settings, with_prefixes(read.names, self.module_prefixes), files=files)

    def convert(self, weights: LazyWeights, tokenizer: Tokenizer) -> Conversion | None:
        """transformers looks the placeholder up, so a vocabulary that lacks it gains a token, with the average row."""
        marked = tokenizer.with_tokens([PLACEHOLDER])
        rows = max(weights.model.vocab_size or 0, marked.vocab_size)
        whole = self.write_whole(weights.model.model_copy(update={"vocab_size": rows}))
        if whole is None:
            return None
        lacking, settings, files = whole.lacking, whole.settings, whole.files
        lacking += [f"a tokenizer without {marker}" for marker in self.markers if marker not in tokenizer.specials]
        if lacking:
            return Conversion(lacking)
        settings[self.placeholder_key] = marked.specials[PLACEHOLDER]
        read = self._read_back(settings, files)
        # transformers' CLIP ends in a norm that LLaVA never applies, and reports it if the files lack it.
        complete = _completed(weights, read.model.replace({"image.encoder.final_norm": True}))
        return Conversion([], settings, read.names, complete, marked, files)

    def _read_back(self, settings: Settings, files: Mapping[str, Settings]) -> Architecture:
        return self.describe(settings | {"image_processor": files[IMAGE_PROCESSOR]})


def write_tower(image: ImageConfig) -> Settings:
    """What the configs of all towers have."""
    tower = image.encoders[0]
    return {theirs: getattr(tower, ours) for theirs, ours in SIZES.items()} | {
        "image_size": image.height,
        "patch_size": tower.patch,
        "hidden_act": write_activation(tower.activation).replace("gelu_new", "gelu_pytorch_tanh"),  # as towers spell it
        "layer_norm_eps": tower.norm_eps,
    }


def write_pixels(image: ImageConfig) -> Settings:
    """What the configs of all image processors have."""
    tower, resample = image.encoders[0], next(number for number, name in FILTERS.items() if name == image.resample)
    return {"resample": resample, "image_mean": list(tower.mean), "image_std": list(tower.std)}


def _behaviour(model: ModelConfig) -> dict[str, Any]:
    """The options that decide what the decoder sees of a picture, with defaults worked out."""
    image, tower = model.image, model.image.encoders[0]
    values = image.flat() | image.spelt_out() | {"width": image.shape[1], "more_encoders": len(image.more_encoders)}
    values |= {
        "encoder.position_grid": tower.position_grid or image.patches(tower)[0],
        "encoder.feature_layer": None if tower.feature_layer is None and tower.final_norm else tower.depth,
        "projector.width": image.projector.width or model.width,
    }
    training = ("encoder.dropout", "encoder.position_jitter")
    return {name: value for name, value in values.items() if name not in training}


def _completed(weights: LazyWeights, model: ModelConfig) -> LazyWeights:
    """With a row for the placeholder, and the initial value of each parameter that only `model` has."""
    wanted = specs(Decoder(model))

    def fetch(names: Iterable[str]) -> Arrays:
        names = set(names)
        arrays = weights.fetch(names & weights.specs.keys())
        for name in names:
            shape, held = wanted[name].shape, arrays.get(name)
            if held is None:
                arrays[name] = np.full(shape, wanted[name].init[1], np.float32)
            elif held.shape != shape:
                arrays[name] = np.concatenate([held, held.mean(0, keepdims=True)])
        return arrays

    return LazyWeights(model, weights.adapter, wanted, fetch)
