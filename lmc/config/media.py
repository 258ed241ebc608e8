"""A model's modalities: how media are prepared, the encoders that read them, and how many tokens they take."""

from typing import Any, Literal

from lmc.config.section import Section, option

Activation = Literal["gelu_tanh", "gelu", "quick_gelu", "silu", "relu", "relu2"]
SAMPLE_RATE, HOP = 16_000, 160  # Whisper's: samples a second, and between the frames of a spectrogram
MAX_SIDE, MAX_WIDTH = 4096, 2**20

CLIP_COLOURS = {"mean": (0.48145466, 0.4578275, 0.40821073), "std": (0.26862954, 0.26130258, 0.27577711)}
IMAGENET_COLOURS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_PLAIN: dict[str, Any] = {
    "activation": "gelu",
    "norm": "layer",
    "norm_eps": 1e-6,
    "qkv_bias": True,
    "qk_norm": False,
    "layer_scale": False,
    "patch": 16,
    "patch_bias": True,
    "class_tokens": 1,
    "first_norm": False,
    "final_norm": False,
    "position_resize": "bicubic",
    "position_jitter": False,
}


def _sizes(layers: int, width: int, heads: int, ffn_width: int) -> dict[str, Any]:
    return {"layers": layers, "width": width, "heads": heads, "ffn_width": ffn_width}


# What each kind of encoder is, unless an option or a checkpoint says otherwise.
PRESETS: dict[str, dict[str, Any]] = {
    "clip": _PLAIN
    | _sizes(24, 1024, 16, 4096)
    | CLIP_COLOURS
    | {"activation": "quick_gelu", "norm_eps": 1e-5, "patch_bias": False, "first_norm": True},
    "siglip": _PLAIN
    | _sizes(27, 1152, 16, 4304)
    | {"mean": (0.5,) * 3, "std": (0.5,) * 3, "activation": "gelu_tanh", "class_tokens": 0, "final_norm": True},
    "internvit": _PLAIN
    | _sizes(45, 3200, 25, 12800)
    | IMAGENET_COLOURS
    | {"norm": "rms", "qkv_bias": False, "qk_norm": True, "layer_scale": True},
    "radio": _PLAIN
    | _sizes(32, 1280, 16, 5120)
    | CLIP_COLOURS
    | {"activation": "gelu_tanh", "patch_bias": False, "class_tokens": 8}
    | {"position_grid": 128, "position_resize": "corners", "position_jitter": True},
    "dinov2": _PLAIN | _sizes(12, 768, 12, 3072) | IMAGENET_COLOURS | {"layer_scale": True, "final_norm": True},
    "whisper": _sizes(6, 512, 8, 2048) | {"positions": 1500},
}


class EncoderConfig(Section):
    """What vision and audio encoders share. An option left unset comes from the checkpoint, or else from `kind`."""

    kind: str | None = None
    layers: int | None = option(None, "Transformer blocks", gt=0, le=1024)
    width: int | None = option(None, "Width of the residual stream", gt=0, le=MAX_WIDTH)
    heads: int | None = option(None, "Attention heads", gt=0, le=2**16)
    ffn_width: int | None = option(None, "Hidden units in an MLP", gt=0, le=MAX_WIDTH)
    dropout: float = option(0.0, "Dropout on attention weights and residual branches", ge=0, lt=1)
    feature_layer: int | None = option(
        None, "Take the stream after this many blocks, or counting back from -1; default the encoder's own output"
    )

    def filled(self) -> Any:
        """The same encoder, with every option that `kind` decides spelt out."""
        preset = PRESETS.get(self.kind or "", {})
        return self.model_copy(update={name: value for name, value in preset.items() if getattr(self, name) is None})

    @property
    def depth(self) -> int:
        """The blocks that run."""
        layers: int = self.filled().layers
        return layers if self.feature_layer is None else self.feature_layer % (layers + 1)

    def check(self, name: str) -> None:
        own = self.filled()
        if own.width % own.heads:
            raise ValueError(f"{name}.width ({own.width}) must divide by {name}.heads ({own.heads})")
        if own.feature_layer is not None and not -own.layers - 1 <= own.feature_layer <= own.layers:
            raise ValueError(f"{name}.feature_layer is {own.feature_layer}, but the encoder has {own.layers} layers")


class VisionConfig(EncoderConfig):
    kind: Literal["clip", "siglip", "internvit", "radio", "dinov2"] | None = option(
        None, "The vision tower, which turns images and video on and supplies the defaults of the other options"
    )
    patch: int | None = option(None, "Side of a patch in pixels", gt=0, le=MAX_SIDE)
    drop_class_tokens: bool = option(False, "Pass on the patches alone")
    class_tokens: int | None = option(None, "Learned tokens in front of the patches", ge=0, le=64)
    position_grid: int | None = option(
        None, "Side of the position table, which is resized to the patches; default theirs", gt=0, le=1024
    )
    position_resize: Literal["bicubic", "bilinear", "corners"] | None = option(
        None, "How that table is resized; the last two are RADIO's, as transformers and as Megatron run it"
    )
    position_jitter: bool | None = option(None, "In training, take positions from a random window of the table")
    activation: Activation | None = option(None, "Activation in the MLPs")
    norm: Literal["layer", "rms"] | None = option(None, "LayerNorm or RMSNorm")
    norm_eps: float | None = option(None, "Added to the variance in norms", gt=0)
    first_norm: bool | None = option(None, "A norm before the first block")
    final_norm: bool | None = option(None, "A norm after the last block")
    qkv_bias: bool | None = option(None, "Biases in queries, keys and values")
    qk_norm: bool | None = option(None, "RMS-normalise queries and keys, across all heads")
    layer_scale: bool | None = option(None, "Multiply each residual branch by a learned vector")
    patch_bias: bool | None = option(None, "A bias in the patch embedding")
    mean: tuple[float, ...] | None = option(None, "Subtracted from red, green and blue in [0, 1]")
    std: tuple[float, ...] | None = option(None, "Then divides red, green and blue")


class WhisperConfig(EncoderConfig):
    kind: Literal["whisper"] | None = option(
        None, "The audio encoder, which turns audio on and supplies the defaults of the other options"
    )
    positions: int | None = option(None, "Rows of the position table, 50 for each second", gt=0, le=2**16)


class ProjectorConfig(Section):
    kind: Literal["affine", "mlp"] = option("mlp", "One linear layer, or two with an activation between them")
    width: int | None = option(None, "Hidden units of an mlp; default model.width", gt=0, le=MAX_WIDTH)
    activation: Activation = option("gelu", "Activation of an mlp")
    norm: Literal["none", "layer", "rms"] = option("none", "A norm on the encoder's features, before all else")
    bias: bool = option(True, "Biases in the linear layers")


class Modality(Section):
    """Encoders, whose tokens follow one another, and the projector that takes them to the decoder's width."""

    encoder: EncoderConfig
    more_encoders: tuple[EncoderConfig, ...]
    projector: ProjectorConfig = ProjectorConfig()

    @property
    def on(self) -> bool:
        return self.encoder.kind is not None

    @property
    def encoders(self) -> list[Any]:
        """Every encoder, filled in; none if the modality is off."""
        return [encoder.filled() for encoder in (self.encoder, *self.more_encoders)] if self.on else []

    def spelt_out(self) -> dict[str, Any]:
        """The encoders' options as a run saves them, so that they mean the same if a preset ever changes."""
        if not self.on:
            return {}
        first, *more = self.encoders
        return {f"encoder.{name}": value for name, value in first} | {"more_encoders": tuple(more)}

    def check(self, name: str) -> None:
        """The checks that must wait until checkpoints have supplied the encoders."""
        if not all(encoder.kind for encoder in self.more_encoders):
            raise ValueError(f"each of {name}.more_encoders needs a kind")
        for number, encoder in enumerate(self.encoders):
            encoder.check(f"{name}.more_encoders" if number else f"{name}.encoder")
        if len(widths := sorted({encoder.width for encoder in self.encoders})) > 1:
            raise ValueError(f"the encoders of {name} share a projector, so they need one width; got {widths}")
        if self.projector.kind == "affine" and (self.projector.width or self.projector.activation != "gelu"):
            raise ValueError(f"{name}.projector.width and activation need {name}.projector.kind mlp")


class ImageConfig(Modality):
    encoder: VisionConfig = VisionConfig()
    more_encoders: tuple[VisionConfig, ...] = option((), "Further towers that read the same tiles (in YAML)")
    height: int = option(224, "Height of a tile or frame in pixels", gt=0, le=MAX_SIDE)
    width: int | None = option(None, "Width of a tile or frame; default its height", gt=0, le=MAX_SIDE)
    resize: Literal["stretch", "crop"] = option(
        "stretch", "Fit an untiled picture by stretching it, or by scaling it to cover the tile and keeping the centre"
    )
    crop_share: float = option(
        1.0, "The share of the shorter side that a crop keeps, such as DINOv2's 224 of 256", ge=0.25, le=1
    )
    resample: Literal["bicubic", "bilinear", "lanczos"] = option("bicubic", "The filter that resizes pictures")
    tiling: Literal["none", "aspect", "area", "smolvlm"] = option(
        "none", "Cut a picture into the grid nearest in aspect ratio, one that also weighs area, or SmolVLM's"
    )
    max_tiles: int = option(1, "Most tiles of a picture, not counting its thumbnail", gt=0, le=256)
    thumbnail: bool = option(False, "Follow several tiles with the whole picture")
    tile_tags: bool = option(False, "Put <tile_1>, <tile_2> ... <tile_global_thumbnail> before the tiles, as text")
    wrapper: Literal["none", "nvlm", "internvl", "smolvlm"] = option(
        "none", "Text around a picture: <Image></Image>, <img></img>, or SmolVLM's marks for rows and columns"
    )
    pixel_shuffle: int = option(1, "Join each square of this many patches a side into one token", gt=0, le=16)

    @property
    def shape(self) -> tuple[int, int]:
        """A tile's height and width."""
        return self.height, self.width or self.height

    def patches(self, encoder: VisionConfig) -> tuple[int, int]:
        """The rows and columns of patches in a tile. Pixels left over at the bottom and right are not read."""
        patch = encoder.filled().patch
        return self.shape[0] // patch, self.shape[1] // patch

    def tokens(self, pool: int = 1) -> int:
        """The tokens of one tile, without its tag; with `pool`, of a frame whose tokens are averaged in squares."""
        total, side = 0, self.pixel_shuffle * pool
        for encoder in self.encoders:
            rows, columns = self.patches(encoder)
            kept = 0 if encoder.drop_class_tokens or pool > 1 else encoder.class_tokens
            total += kept + (rows // side) * (columns // side)
        return total

    def check(self, name: str) -> None:
        super().check(name)
        if self.tiling != "none" and self.shape[0] != self.shape[1]:
            raise ValueError(f"{name}.tiling needs square tiles; got {self.shape[0]} x {self.shape[1]}")
        if self.tiling == "none" and (self.max_tiles > 1 or self.thumbnail):
            raise ValueError(f"{name}.max_tiles and {name}.thumbnail need {name}.tiling")
        if self.tiling != "none" and self.resize == "crop":
            raise ValueError(f"tiles cover the whole picture: with {name}.tiling, set {name}.resize to stretch")
        if self.crop_share < 1 and self.resize != "crop":
            raise ValueError(f"{name}.crop_share needs {name}.resize crop")
        if self.tile_tags and self.wrapper == "smolvlm":
            raise ValueError(f"{name}.wrapper smolvlm marks the tiles itself: leave out {name}.tile_tags")
        for encoder in self.encoders:
            self._check_tower(name, encoder)

    def _check_tower(self, name: str, encoder: VisionConfig) -> None:
        rows, columns = self.patches(encoder)
        if not rows * columns:
            raise ValueError(f"{name}.encoder.patch ({encoder.patch}) exceeds the tile, {self.shape}")
        if encoder.drop_class_tokens and not encoder.class_tokens:
            raise ValueError(f"{name}.encoder.drop_class_tokens: this {encoder.kind} tower has none to drop")
        if len(encoder.mean or ()) != 3 or len(encoder.std or ()) != 3 or min(encoder.std or ()) <= 0:
            raise ValueError(f"{name}.encoder.mean and std take three numbers each, and std must be positive")
        if self.pixel_shuffle > 1 and encoder.class_tokens and not encoder.drop_class_tokens:
            raise ValueError(f"{name}.pixel_shuffle needs {name}.encoder.drop_class_tokens")
        if rows % self.pixel_shuffle or columns % self.pixel_shuffle:
            raise ValueError(f"{name}.pixel_shuffle ({self.pixel_shuffle}) must divide the {rows} x {columns} patches")


class VideoConfig(Section):
    """Frames are untiled pictures, and pass through the towers and the projector of `model.image`."""

    frames: int = option(8, "Evenly spaced frames that stand for a video", gt=0, le=1024)
    pool: bool = option(False, "Average each frame's tokens in squares of 2 x 2, and drop its class tokens")


class AudioConfig(Modality):
    encoder: WhisperConfig = WhisperConfig()
    more_encoders: tuple[WhisperConfig, ...] = option((), "Further encoders that read the same clips (in YAML)")
    seconds: float = option(30.0, "The window to which a clip is padded; a shorter one is faster", ge=0.02, le=30)
    mels: int = option(80, "Bands of the log-mel spectrogram", gt=0, le=512)

    @property
    def window_tokens(self) -> int:
        """What one encoder makes of a whole window: 50 tokens a second."""
        return round(self.seconds * SAMPLE_RATE / (2 * HOP))

    @property
    def frames(self) -> int:
        """Frames in a window's spectrogram."""
        return 2 * self.window_tokens

    @property
    def samples(self) -> int:
        """Samples in a window."""
        return self.frames * HOP

    def kept(self, samples: int) -> list[int]:
        """Which of a window's features stand for a clip of this many samples: the first few of each encoder's."""
        count = min(samples // (2 * HOP) + 1, self.window_tokens)
        return [number * self.window_tokens + i for number in range(len(self.encoders)) for i in range(count)]

    def check(self, name: str) -> None:
        super().check(name)
        if abs(self.seconds * 50 - self.window_tokens) > 1e-6:
            raise ValueError(f"{name}.seconds must be a multiple of 0.02, which is one token; got {self.seconds}")
        if any(encoder.positions < self.window_tokens for encoder in self.encoders):
            raise ValueError(f"{name}.seconds ({self.seconds}) exceeds the encoder's positions, 50 for each second")
        if any(encoder.width % 2 or encoder.width < 4 for encoder in self.encoders):
            raise ValueError(f"Whisper's sinusoids need an even {name}.encoder.width of at least 4")
