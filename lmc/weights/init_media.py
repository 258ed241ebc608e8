"""Where a run's encoders and projectors come from: its base, other models, or random initialisation."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lmc.config import Config, ModelConfig
from lmc.config.media import EncoderConfig, ImageConfig, Modality
from lmc.config.patterns import matches
from lmc.errors import UserError
from lmc.model.parameters import Params
from lmc.weights.opening import open_model
from lmc.weights.run_source import is_run
from lmc.weights.source import Abstract, Source

log = logging.getLogger(__name__)

MODALITIES = ("image", "audio")
# Options of a pretrained encoder that leave its weights as they are.
FREE = ("dropout", "feature_layer", "drop_class_tokens", "mean", "std", "position_resize", "position_jitter")
# Options of a modality that describe the input that its encoder knows.
INPUT = ("height", "width", "resize", "crop_share", "resample", "mels", "seconds")


class SavedPart(NamedTuple):
    """One encoder or projector of a saved model."""

    name: str  # of the model
    modality: Modality  # as that model has it
    read: Callable[[Abstract], Params]
    prefix: str = ""  # of the part's parameters, as `read` knows them
    number: int = 0  # of an encoder, within the modality
    width: int = 0  # of the decoder that a projector feeds


def find_parts(config: Config, base: Source | None) -> dict[str, SavedPart]:
    """What the models under `init` offer, by the prefix that it would take, such as `image.encoders.0`."""
    parts = {}
    sources = [base] if base and config.init.base_media else []
    if config.init.projector:
        sources.append(open_model(config.init.projector))
        if not sources[-1].model.slot_tokens:
            raise UserError(f"init.projector: {config.init.projector} reads only text, so it has no projector.")
    for name in MODALITIES:
        refs = getattr(config.init, name)
        for number, ref in enumerate(refs):
            parts[f"{name}.encoders.{number}"] = _open_encoder(ref, name, number)
        if base and config.init.base_media and not refs:
            for number in range(len(getattr(base.model, name).encoders)):
                parts[f"{name}.encoders.{number}"] = _part_of(base, f"{name}.encoders.{number}", number)
        for source in sources:
            if getattr(source.model, name).on:
                parts[f"{name}.projector"] = _part_of(source, f"{name}.projector")
    return parts


def _open_encoder(ref: str, name: str, number: int) -> SavedPart:
    if not is_run(ref):
        from lmc.weights.huggingface.encoders import open_encoder
        from lmc.weights.huggingface.files import CONFIG, Folder
        from lmc.weights.huggingface.native import MODEL_TYPE

        folder = Folder(ref)
        if folder.json(CONFIG).get("model_type") != MODEL_TYPE:
            return SavedPart(folder.name, *open_encoder(folder, name))
    source = open_model(ref)
    count = len(getattr(source.model, name).encoders)
    if not count:
        raise UserError(f"init.{name}: {ref} has no {name} encoder.")
    number = number if number < count else 0
    return _part_of(source, f"{name}.encoders.{number}", number)


def _part_of(source: Source, prefix: str, number: int = 0) -> SavedPart:
    modality = getattr(source.model, prefix.partition(".")[0])
    return SavedPart(source.name, modality, source.read, f"{prefix}.", number, source.model.width)


def media_options(config: Config, base: Source | None, parts: Mapping[str, SavedPart]) -> dict[str, Any]:
    """Options by dotted name: the user's, over those that come with the parts, over the base's."""
    inherited = base.model if base and config.init.base_media else ModelConfig()
    video = inherited.video.flat() | config.model.video.flat(given=True)
    options: dict[str, Any] = {f"model.video.{key}": value for key, value in video.items()}
    for name in MODALITIES:
        chosen = _modality(name, getattr(config.model, name), getattr(inherited, name), parts)
        options |= {f"model.{name}.{key}": value for key, value in chosen.items()}
        refs = range(len(getattr(config.init, name)))
        options[f"init.{name}"] = tuple(parts[f"{name}.encoders.{number}"].name for number in refs)
    return options


def _modality(name: str, own: Modality, inherited: Modality, parts: Mapping[str, SavedPart]) -> dict[str, Any]:
    given = {key: value for key, value in own.flat(given=True).items() if "encoder" not in key}
    options = inherited.flat()
    if projector := parts.get(f"{name}.projector"):
        stored = projector.modality.flat()
        options |= {key: value for key, value in stored.items() if key.startswith(("projector.", "pixel_shuffle"))}
    if first := parts.get(f"{name}.encoders.0"):
        options |= {key: value for key, value in first.modality.flat().items() if key in INPUT}
    if "height" in given:
        options["width"] = None
    if given.get("tiling") == "none":
        options |= {"max_tiles": 1, "thumbnail": False}
    elif given.get("tiling", options.get("tiling", "none")) != "none":
        options["resize"] = "stretch"
    if (options | given).get("resize") == "stretch":
        options["crop_share"] = 1.0
    options |= given

    asked, encoders = [own.encoder, *own.more_encoders], []
    for number in range(max(len(asked), sum(key.startswith(f"{name}.encoders.") for key in parts))):
        encoder = asked[number] if number < len(asked) else type(own.encoder)()
        part = parts.get(f"{name}.encoders.{number}")
        encoders.append(_pretrained(name, encoder, part, options) if part else encoder)
    return options | {f"encoder.{key}": value for key, value in encoders[0]} | {"more_encoders": tuple(encoders[1:])}


def _pretrained(name: str, asked: EncoderConfig, part: SavedPart, options: Mapping[str, Any]) -> EncoderConfig:
    """The saved encoder, with the changes that its weights allow."""
    stored = part.modality.encoders[part.number]
    if isinstance(part.modality, ImageConfig) and not stored.position_grid:
        rows, columns = part.modality.patches(stored)
        if rows == columns:  # pinned, so that the table is resized for tiles of another size
            stored = stored.replace({"position_grid": rows})
        elif (options["height"], options["width"] or options["height"]) != part.modality.shape:
            raise UserError(f"The tower of {part.name} has positions only for tiles of {part.modality.shape} pixels.")
    given = {key: value for key, value in asked.flat(given=True).items() if value is not None or key == "feature_layer"}
    actual = {f"encoder.{key}": value for key, value in stored} | {"mels": getattr(part.modality, "mels", None)}
    fixed = {f"encoder.{key}": value for key, value in given.items() if key not in FREE} | {"mels": options.get("mels")}
    differing = [key for key in fixed if fixed[key] != actual[key]]
    if differing:
        wrong = "; ".join(f"model.{name}.{key} is {fixed[key]}, but {actual[key]}" for key in differing)
        hint = " If they are a --model-provider's, name that model with --init.image too." * (name == "image")
        raise UserError(f"{wrong} in {part.name}. The encoder comes from there: leave these out.{hint}")
    return stored.replace(given)


def prefixes(model: ModelConfig) -> list[str]:
    """The encoders and projectors that a model has."""
    found = []
    for name in MODALITIES:
        if count := len(getattr(model, name).encoders):
            found += [*(f"{name}.encoders.{number}" for number in range(count)), f"{name}.projector"]
    return found


def usable(model: ModelConfig, parts: Mapping[str, SavedPart]) -> dict[str, SavedPart]:
    """The parts that `model` has a place for. A projector must have been made for the same widths."""

    def form(modality: Modality, width: int) -> Any:
        projector = modality.projector.flat() | {"width": modality.projector.width or width}
        return projector, width, modality.encoders[0].width, getattr(modality, "pixel_shuffle", 1)

    found = {prefix: parts[prefix] for prefix in prefixes(model) if prefix in parts}
    for name in MODALITIES:
        part = found.get(f"{name}.projector")
        if part and form(part.modality, part.width) != form(getattr(model, name), model.width):
            del found[f"{name}.projector"]
    return found


def account_for_parts(config: Config, base: Source | None, parts: Mapping[str, SavedPart]) -> Config:
    """Log where each part comes from, refuse a missing projector, and mark new parts to be trained and saved."""
    found, changes = usable(config.model, parts), dict[str, Any]()
    for prefix in prefixes(config.model):
        if prefix in found:
            log.info("%s comes from %s.", prefix, found[prefix].name)
        elif base or parts:
            if prefix.endswith("projector"):
                _check_missing_projector(config, base, prefix, parts.get(prefix))
            log.info("%s is drawn afresh.", prefix)
    drawn = [prefix for prefix in prefixes(config.model) if prefix not in found]
    if base and (config.adapter.kind or config.init.layers):
        changes["optim.train"] = tuple(dict.fromkeys((*config.optim.train, *drawn)))
    if base and config.adapter.kind:
        held = base.names or ()  # if the base is an adapter, the parameters in its own files
        inherited = [prefix for prefix, part in found.items() if _comes_from_base(base, prefix, part)]
        unchanged = [prefix for prefix in inherited if not any(name.startswith(f"{prefix}.") for name in held)]
        changes["adapter.new_parts"] = tuple(prefix for prefix in prefixes(config.model) if prefix not in unchanged)
    if config.init.projector:
        changes["init.projector"] = open_model(config.init.projector).name
    return config.replace(changes)


def _comes_from_base(base: Source, prefix: str, part: SavedPart) -> bool:
    return part.name == base.name and prefix.endswith(("projector", f".{part.number}"))


def _check_missing_projector(config: Config, base: Source | None, prefix: str, offered: SavedPart | None) -> None:
    if offered:
        problem = f"{prefix} of {offered.name} does not fit: its options or the widths on either side differ."
        if config.init.projector and not (base and offered.name == base.name):
            raise UserError(f"init.projector: {problem}")
    else:
        problem = f"No model under init has {prefix}."
    if not config.init.allow_missing_projector:
        raise UserError(f"{problem} Give --init.projector MODEL, or --init.allow_missing_projector to train a new one.")


def read_parts(config: Config, base: Source | None, abstract: Abstract) -> Params:
    """The parameters in `abstract` that a saved encoder or projector supplies."""
    params: Params = {}
    if any(not matches("decoder", name) for name in abstract):
        for prefix, part in usable(config.model, find_parts(config, base)).items():
            ours = {part.prefix + name[len(prefix) + 1 :]: name for name in abstract if name.startswith(f"{prefix}.")}
            found = part.read({theirs: abstract[name] for theirs, name in ours.items()}) if ours else {}
            params |= {ours[theirs]: value for theirs, value in found.items()}
    return params
