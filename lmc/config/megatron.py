"""The flags of Megatron's LLaVA and MIMO trainers that are not simply other names for options of ours."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from lmc.config.files import read_yaml
from lmc.config.model import ModelConfig
from lmc.config.schema import Config
from lmc.config.section import Section, option, validated
from lmc.errors import UserError

log = logging.getLogger(__name__)

OptionLayer = dict[str, Any]  # of options, by dotted name
Provider = Literal["mock", "llava_vlm", "video_llava_vlm", "llava_avlm"]
PLACEHOLDERS = ("<image>", "<video>", "<audio>")


def _under(prefix: str, **options: Any) -> OptionLayer:
    return {f"{prefix}.{name}": value for name, value in options.items()}


def _llama(layers: int, width: int, heads: int, kv_heads: int | None, ffn_width: int, base: float) -> OptionLayer:
    sizes = _under("model", layers=layers, width=width, heads=heads, kv_heads=kv_heads, ffn_width=ffn_width)
    kind = _under("model", norm="rms", activation="silu", gated_mlp=True, bias=False, tie_embeddings=False, dropout=0)
    return sizes | kind | {"model.positions": "rope"} | _under("model.rope", base=base, pairing="halves")


def _projector(width: int, norm: str, bias: bool = False) -> OptionLayer:
    return _under("model.image.projector", width=width, norm=norm, bias=bias)


_QWEN = _under("model", attention_bias=True, attention_out_bias=False, norm_eps=1e-6)
LANGUAGE_MODELS = {
    "mistral_7b": _llama(32, 4096, 32, 8, 14336, 1e6) | _projector(14336, "none"),
    "llama3_8b": _llama(32, 4096, 32, 8, 14336, 5e5) | _projector(14336, "rms"),
    "llama3.1_8b": _llama(32, 4096, 32, 8, 14336, 5e5) | _projector(4096, "layer", bias=True),
    "llama3.1_70B": _llama(80, 8192, 64, 8, 28672, 5e5) | _projector(8192, "layer", bias=True),
    "llama3.2_1b": _llama(16, 2048, 32, 8, 8192, 5e5) | _projector(2048, "layer") | {"model.tie_embeddings": True},
    "yi-34b": _llama(60, 7168, 56, 8, 20480, 5e6) | _projector(20480, "layer"),
    "qwen2.5_7B": _llama(28, 3584, 28, 4, 18944, 1e6) | _QWEN | _projector(3584, "rms"),
    "qwen2.0_72B": _llama(80, 8192, 64, 8, 29568, 1e6) | _QWEN | _projector(29568, "layer"),
}

_SMALL = {"layers": 1, "width": 128, "heads": 4, "ffn_width": 512}
_LLAVA = (
    _llama(32, 4096, 32, None, 11008, 1e4)
    | {"model.vocab_size": 32256, "data.length": 4096, "data.batch_size": 128}
    | _under("model.image", height=336, resize="crop")
    | _under("model.image.encoder", kind="clip", patch=14, feature_layer=-2, drop_class_tokens=True)
    | _under("optim", learning_rate=1e-3, min_learning_rate=2e-5, warmup_steps=150, steps=2200, beta2=0.95)
    | {"optim.freeze": ("decoder", "image.encoders")}
)
PROVIDERS = {
    "mock": _under("model", **_SMALL, vocab_size=50304, positions="learned", max_positions=2048)
    | _under("model.image.encoder", **_SMALL, kind="clip")
    | _under("model.image.projector", width=512, bias=False)
    | {"data.length": 512, "data.batch_size": 4, "optim.steps": 100},
    "llava_vlm": _LLAVA,
    "video_llava_vlm": _LLAVA | {"model.video.pool": True},
    "llava_avlm": _LLAVA
    | {"model.audio.encoder.kind": "whisper", "optim.freeze": ("decoder", "image.encoders", "audio.encoders")},
}


class Flags(Section):
    """`expand` turns these into ordinary options, which are all that a run's config holds."""

    model_provider: Provider | None = option(None, "MIMO's model, with its frozen parts and its schedule")
    dataset_provider: Provider | None = option(None, "MIMO's data: mock, or else WebDataset shards")
    language_model_checkpoint: str | None = option(None, "Start from this model's decoder alone")
    hf_assign_unused_tokens: tuple[str, ...] = option((), "PLACEHOLDER,ID items; the id has no part in lmc")
    language_model_type: str | None = option(None, "A decoder and its projector, such as mistral_7b or qwen2.5_7B")
    vision_model_type: str | None = option(None, "clip, siglip, internvit, radio, dinov2 or huggingface")
    pixel_shuffle: bool = option(False, "Join each 2 x 2 patches into one token")
    image_seq_length: int | None = option(None, "Tokens of a tile, which are checked against the tower's", gt=0)
    use_tiling: bool = option(False, "Cut pictures into tiles")
    use_area_weighted_aspect_ratio: bool = option(False, "Choose the tiles by area as well as shape")
    freeze_lm: bool | None = option(None, "Freeze the decoder")
    freeze_vit: bool | None = option(None, "Freeze the vision towers")
    recompute_granularity: Literal["full", "selective"] | None = option(None, "compute.remat full or matmuls")
    recompute_vision: bool = option(False, "Recompute the towers as the decoder is, or else fully")
    position_embedding_type: Literal["learned_absolute", "rope"] | None = option(None, "The decoder's positions")
    rotary_percent: float = option(1.0, "Share of each head that rotates", gt=0, le=1)
    use_rope_scaling: bool = option(False, "Llama 3.1's scaling, by 8 from 8,192 tokens")
    untie_embeddings_and_output_weights: bool = option(False, "Give the output head a table of its own")
    seq_length: int | None = option(None, "Tokens in a row, unless --decoder-seq-length gives them", gt=0)
    max_position_embeddings: int | None = option(None, "Context length; raised to that of a row", gt=0)
    encoder_tensor_model_parallel_size: int = option(0, "Encoders always use all of mesh.tensor", ge=0)
    encoder_pipeline_model_parallel_size: int = option(0, "Encoders always run on every stage's devices", ge=0, le=1)
    online_evaluation_config: str | None = option(None, "A YAML file of TextVQA questions and sampling, as answers.*")


class OnlineEvaluation(Section):
    """The file of `--online-evaluation-config`. As in Megatron, its defaults sample and `output_path` is not used."""

    task: Literal["TextVQA"]
    gt_path: str
    input_image_path: str
    output_path: str | None = None
    out_seq_length: int = 32
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 0.0
    num_partitions: int = 1
    partition_id: int = 0
    num_samples_per_partition: int = 0


FLAGS = dict(Flags.options())


def with_online_evaluation(layer: OptionLayer) -> OptionLayer:
    """Replace --online-evaluation-config by the `answers` options in its file. `lmc eval` takes this flag too."""
    rest = dict(layer)
    path = rest.pop("online_evaluation_config", None)
    if not path:
        return rest
    keys = {str(key): value for key, value in read_yaml(str(path)).items()}
    try:
        file = validated(OnlineEvaluation, keys)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    if file.num_partitions > 1 or file.partition_id or file.num_samples_per_partition:
        raise UserError(f"{path}: there are no partitions, as all devices share the questions. See --answers.limit.")
    if file.output_path:
        log.info("As in Megatron, output_path is not used: answers.dir says where answers go.")
    sampling = _under("answers", temperature=file.temperature, top_k=file.top_k or None, top_p=file.top_p or None)
    own = _under("answers", path=file.gt_path, media_root=file.input_image_path, max_new_tokens=file.out_seq_length)
    return own | (dict.fromkeys(sampling) if file.top_k == 1 or not file.temperature else sampling) | rest


def given_flags(layers: Sequence[Mapping[str, Any]]) -> Flags:
    return validated(Flags, {name: value for layer in layers for name, value in layer.items() if name in FLAGS})


def expand(flags: Flags, layers: Sequence[Mapping[str, Any]]) -> list[OptionLayer]:
    """The same layers of options, with each flag replaced by what it means where it was last given.

    Presets go beneath all else, and an option outranks a flag in the same file or command line.
    """
    plain = [{name: value for name, value in layer.items() if name not in FLAGS} for layer in layers]
    if not flags.model_fields_set:
        return plain
    values = {name: value for layer in plain for name, value in layer.items()}
    if flags.language_model_checkpoint:
        if values.get("init.base"):
            raise UserError("--language-model-checkpoint and --init-from both name the decoder: give one.")
        values["init.base"] = flags.language_model_checkpoint
    presets = _presets(flags, values)
    values = presets | values
    for name, meaning in _meanings(flags, values).items():
        if name in flags.model_fields_set:
            last = max(number for number, layer in enumerate(layers) if name in layer)
            if name == "seq_length" and "data.length" in plain[last]:
                log.info("The decoder's length sets the rows; --seq-length, a tile's length, is worked out.")
            plain[last] = meaning | plain[last]
    return [presets, *plain, _freezing(flags, values), _placeholders(flags, values)]


def check(flags: Flags, config: Config) -> None:
    """Check the flags that set no option against the finished config."""
    wanted, image = flags.image_seq_length, config.model.image
    if wanted:
        if config.init.base or config.init.image or config.init.projector:
            log.info("The pretrained parts decide how many tokens a tile takes, and not --image-seq-length.")
        elif wanted != image.tokens():
            raise UserError(f"--image-seq-length is {wanted}, but these tiles take {image.tokens()} tokens: drop it.")
    tensor, own = config.mesh.tensor, flags.encoder_tensor_model_parallel_size
    if own > tensor:
        raise UserError(
            f"--encoder-tensor-model-parallel-size ({own}) exceeds --tensor-model-parallel-size ({tensor})."
        )
    if 0 < own < tensor:
        log.info("The encoders use all %d devices of mesh.tensor, not %d.", tensor, own)
    if flags.encoder_pipeline_model_parallel_size:
        log.info("The encoders get no stage of their own: every stage's devices encode a share of the media.")


def _presets(flags: Flags, values: OptionLayer) -> OptionLayer:
    """Defaults for the model and the data, less those that a pretrained part decides."""
    presets: OptionLayer = {}
    described = any(values.get(name) for name in ("init.base", "init.image", "model.image.encoder.kind"))
    provider = flags.model_provider
    if flags.dataset_provider and not (provider or described or flags.language_model_type or flags.vision_model_type):
        provider = "mock"
    if provider:
        if flags.dataset_provider == "llava_avlm" and provider != "llava_avlm":
            raise UserError(f"--dataset-provider llava_avlm has audio, which --model-provider {provider} cannot hear.")
        presets = PROVIDERS[provider] | {"init.allow_missing_projector": True}
        if values.get("data.path") or values.get("data.mixture"):
            presets["data.dataset"] = "chat"
        else:
            presets |= {"data.dataset": "mock"} | ({"data.path": "video"} if provider == "video_llava_vlm" else {})
        if provider == "video_llava_vlm":
            presets["data.video_slots"] = values.get("model.video.frames", ModelConfig().video.frames)
    if flags.dataset_provider not in (None, "mock"):
        presets.pop("data.path", None)
        presets["data.question_system"] = ""
    if kind := flags.language_model_type:
        if kind.startswith("huggingface") and not values.get("init.base"):
            raise UserError(f"--language-model-type {kind} needs --language-huggingface-model-name-or-path.")
        if not kind.startswith("huggingface") and kind not in LANGUAGE_MODELS:
            raise UserError(f"--language-model-type takes {', '.join(LANGUAGE_MODELS)} or huggingface; got {kind}.")
        presets |= LANGUAGE_MODELS.get(kind, {}) | ({} if described else {"model.image.encoder.kind": "clip"})
    if values.get("init.base"):
        media = ("model.image.", "model.video.", "model.audio.")
        presets = {n: v for n, v in presets.items() if n.startswith(media) or not n.startswith("model.")}
    if values.get("init.image"):
        sizes = [f"encoder.{name}" for name in ("kind", "patch", *_SMALL)]
        presets = {
            n: v for n, v in presets.items() if n.removeprefix("model.image.") not in ("height", "resize", *sizes)
        }
    return presets


def _meanings(flags: Flags, values: OptionLayer) -> dict[str, OptionLayer]:
    """For each flag, the options that it would set."""
    tower = flags.vision_model_type or ""
    if tower.startswith("huggingface") and not values.get("init.image"):
        raise UserError(f"--vision-model-type {tower} needs --vision-huggingface-model-name-or-path.")
    if flags.use_area_weighted_aspect_ratio and not flags.use_tiling:
        raise UserError("--use-area-weighted-aspect-ratio needs --use-tiling.")
    tiling = "area" if flags.use_area_weighted_aspect_ratio else "aspect" if flags.use_tiling else "none"
    remat = {"full": "full", "selective": "matmuls", None: "none"}[flags.recompute_granularity]
    decoder_remat = remat if flags.recompute_granularity else values.get("compute.remat", "none")
    tower_remat = decoder_remat if decoder_remat != "none" else "full"
    rope = {"model.positions": "rope"} | ({} if values.get("init.base") else {"model.rope.pairing": "halves"})
    scaling = _under("model.rope", scaling="llama3", factor=8, original_length=8192)
    alone = _under("init", base=flags.language_model_checkpoint, base_media=False, allow_missing_projector=True)
    return {
        "dataset_provider": {"data.dataset": "mock" if flags.dataset_provider == "mock" else "webdataset"},
        "language_model_checkpoint": alone,
        "vision_model_type": {} if tower.startswith("huggingface") else {"model.image.encoder.kind": tower},
        "pixel_shuffle": {"model.image.pixel_shuffle": 1 + flags.pixel_shuffle},
        "use_tiling": {"model.image.tiling": tiling},
        "recompute_granularity": {"compute.remat": remat},
        "recompute_vision": {"compute.remat_image": tower_remat if flags.recompute_vision else "none"},
        "position_embedding_type": rope if flags.position_embedding_type == "rope" else {"model.positions": "learned"},
        "rotary_percent": {"model.rope.dim": _rotated(flags.rotary_percent, values)},
        "use_rope_scaling": scaling if flags.use_rope_scaling else {},
        "untie_embeddings_and_output_weights": {"model.tie_embeddings": not flags.untie_embeddings_and_output_weights},
        "seq_length": {"data.length": flags.seq_length},
        "max_position_embeddings": {"model.max_positions": _positions(flags, values)},
    }


def _rotated(share: float, values: OptionLayer) -> int:
    if share == 1:
        return 0
    if values.get("init.base"):
        raise UserError("--rotary-percent must be 1 with a pretrained decoder, which decides what rotates.")
    sizes = {name: values[f"model.{name}"] for name in ("width", "heads", "head_size") if f"model.{name}" in values}
    rotated = int(validated(ModelConfig, sizes).ordinary_head_size * share) // 2 * 2
    if not rotated:
        raise UserError(f"--rotary-percent {share} leaves no pair of values in a head to rotate.")
    return rotated


def _positions(flags: Flags, values: OptionLayer) -> int | None:
    length = str(values.get("data.length") or flags.seq_length)
    if flags.max_position_embeddings and length.isdecimal() and int(length) > flags.max_position_embeddings:
        log.warning("--max-position-embeddings is raised to %s, the length of a row.", length)
        return int(length)
    return flags.max_position_embeddings


def _placeholders(flags: Flags, values: OptionLayer) -> OptionLayer:
    tokens = []
    for item in flags.hf_assign_unused_tokens:
        token, _, number = item.rpartition(",")
        if token not in PLACEHOLDERS or not number.isdecimal():
            raise UserError(
                f"--hf-assign-unused-tokens takes placeholders, such as '<audio>,32002'; got '{item}'. "
                "--special-tokens adds other tokens, at the next free ids."
            )
        log.info("%s gets the next free id, not %s: media are placed by position, never by id.", token, number)
        tokens.append(token)
    return {"data.special_tokens": [*(values.get("data.special_tokens") or ()), *tokens]} if tokens else {}


def _freezing(flags: Flags, values: OptionLayer) -> OptionLayer:
    """The two flags add to `optim.freeze`, or take from it."""
    # Under an adapter the decoder is frozen already, and its pattern would also match the adapter.
    asked = {"decoder": False if values.get("adapter.kind") else flags.freeze_lm, "image.encoders": flags.freeze_vit}
    asked = {pattern: frozen for pattern, frozen in asked.items() if frozen is not None}
    if not asked:
        return {}
    patterns = dict.fromkeys(values.get("optim.freeze") or (), True) | asked
    return {"optim.freeze": [pattern for pattern, frozen in patterns.items() if frozen]}
