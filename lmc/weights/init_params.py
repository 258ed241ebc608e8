"""A new run's first weights: read from the models under `init`, or drawn."""

from collections.abc import Collection, Iterable

from lmc.config import Config
from lmc.config.patterns import matches
from lmc.model.adapters import first_magnitudes
from lmc.model.decoder import Decoder
from lmc.model.mup import initial_specs
from lmc.model.parameters import Params, initialize, specs
from lmc.weights.init_media import find_parts, read_parts, usable
from lmc.weights.loading import read_resized
from lmc.weights.redrawing import redrawn
from lmc.weights.source import Abstract, Source
from lmc.weights.upcycling import read_upcycled, upcycled_names


def _from_decoder(config: Config, source: Source, names: Iterable[str]) -> list[str]:
    saved = {*specs(Decoder(source.model, source.adapter)), "head.table"}  # a tied head is the embedding
    kept = [name for name in names if (name in saved or matches("added", name)) and not redrawn(config, name)]
    return [name for name in kept if matches("decoder", name)]


def _saved_mtp(source: Source, names: Iterable[str]) -> list[str]:
    """A run's MTP modules are no part of the model that it opens as, but its checkpoints have them."""
    saved = specs(Decoder(source.config.model)) if source.config and source.config.model.mtp_depth else {}
    return [name for name in names if name.startswith("mtp.") and name in saved]


def unsupplied(config: Config, source: Source | None, names: Collection[str]) -> set[str]:
    """The parameters among `names` that no model under `init` supplies."""
    missing = set(names) - set(_from_decoder(config, source, names) + _saved_mtp(source, names) if source else ())
    missing -= set(upcycled_names(config, names))
    parts = usable(config.model, find_parts(config, source)) if missing else {}
    return {name for name in missing if not name.startswith(tuple(f"{prefix}." for prefix in parts))}


def initial_params(config: Config, model: Decoder, source: Source | None, abstract: Abstract) -> Params:
    """Each parameter in `abstract`, read from the model that supplies it if it is kept, and drawn otherwise."""
    params = read_parts(config, source, abstract)
    if source is not None:
        params |= read_resized(source, {name: abstract[name] for name in _from_decoder(config, source, abstract)})
        params |= read_upcycled(config, source, abstract)
        if names := _saved_mtp(source, abstract):
            params |= source.read({name: abstract[name] for name in names})
    fresh = initial_specs(model, config.optim)
    missing = {name: spec for name, spec in fresh.items() if name in abstract and name not in params}
    drawn = initialize(missing, config.initial_seed, {name: abstract[name].sharding for name in missing})
    params |= {name: value.astype(abstract[name].dtype) for name, value in drawn.items()}
    magnitudes = [name for name in drawn if matches("lora_magnitude", name)]
    return params | first_magnitudes(model, params, magnitudes) if magnitudes else params
