"""The options that a run takes over from its base: the architecture, and any adapter."""

from lmc.config import Config
from lmc.config.aliases import with_spellings
from lmc.config.model import TRAINING_ONLY, check_layers
from lmc.config.patterns import matches
from lmc.data.tokenizers import load_tokenizer
from lmc.errors import UserError
from lmc.model.adapters import is_adapter
from lmc.weights.init_media import account_for_parts, find_parts, media_options
from lmc.weights.opening import open_model
from lmc.weights.redrawing import Options, redrawn_options
from lmc.weights.source import Source
from lmc.weights.upcycling import upcycled_options


def apply_base(config: Config) -> tuple[Config, Source | None]:
    """Open the models under `init`, and take over their architectures and, if the base is an adapter, that too."""
    init = config.init
    source = open_model(init.base) if init.base else None
    parts = find_parts(config, source)
    if source or parts:
        changes = _from_base(config, source) if source else {}
        config = _checked(config.replace(changes | media_options(config, source, parts)))
    return account_for_parts(config, source, parts), source


def decided_by_bases(name: str) -> bool:
    """Whether `apply_base` may change an option."""
    free = ("adapter.output", "init.allow_missing_projector", "init.fork")
    return name.startswith(("model.", "adapter.", "init.", "optim.train")) and name not in free


def apply_saved(config: Config, saved: Config) -> Config:
    """What `apply_base` made of these options when the run `saved` began. No model is opened."""
    changes = {name: value for name, value in saved.flat().items() if decided_by_bases(name)}
    if config.init.base:
        changes |= _row_length(config, saved.model.max_positions or 0)
    return _checked(config.replace(changes))


def _checked(config: Config) -> Config:
    try:
        config.check_against_model()
    except ValueError as error:
        raise UserError(with_spellings(str(error))) from None
    return config


def _from_base(config: Config, source: Source) -> Options:
    _check_tokenizer(config, source)
    model, redraw = _architecture(config, source)
    changes = {f"model.{name}": value for name, value in model.items()} | _adapter(config, source, model["vocab_size"])
    return changes | {"init.base": source.name, "init.redraw": redraw} | _row_length(config, model["max_positions"])


def _row_length(config: Config, positions: int) -> Options:
    """By default, rows are no longer than the base knows."""
    data = config.data
    if "length" in data.model_fields_set or positions <= data.context:
        return {}
    return {"data.length": min(data.length, positions - data.context), "data.fit_length": data.fits_length}


def _check_tokenizer(config: Config, source: Source) -> None:
    name, own = config.data.tokenizer, source.tokenizer
    same_bpe = config.data.bpe_size and source.config and name == source.config.data.tokenizer
    if not name or name == own.unit or same_bpe:
        return
    if name in ("char", "byte") or config.data.bpe_size or load_tokenizer(name).fingerprint != own.fingerprint:
        raise UserError(f"--tokenizer {name} is not the tokenizer of {source.name}, whose own is used: leave it out.")


def _architecture(config: Config, source: Source) -> tuple[Options, str | None]:
    """The base's model options with those that the user may change, and the part of the studied layers to redraw."""
    base, given, studied = source.model.explicit(), config.model.flat(given=True), config.init.layers
    media = ("image.", "video.", "audio.")  # these come with the encoders: see `lmc.weights.init_media`
    model = {name: value for name, value in base.flat().items() if not name.startswith(media)}
    given = {name: value for name, value in given.items() if not name.startswith(media)}
    try:
        check_layers("init.layers", studied, base.layers)
    except ValueError as error:
        raise UserError(with_spellings(str(error))) from None
    if "dropout" in given:
        model |= {"attention_dropout": None, "embedding_dropout": None}
    if config.adapter.unties:
        model["tie_embeddings"] = False
    free = TRAINING_ONLY + (("max_positions",) if base.positions != "learned" else ())
    model |= {name: given.pop(name) for name in free if name in given}
    if (given.get("vocab_size") or 0) > model["vocab_size"]:
        model["vocab_size"] = given.pop("vocab_size")

    if config.init.upcycle:
        model |= upcycled_options(config, source)
    redraw: str | None = config.init.redraw
    if studied:
        redraw, changes = redrawn_options(base, given, studied, redraw)
        model |= changes
        if "attention" in changes:
            given.pop("attention", None)  # it was meant for the redrawn layers alone
    if given.get("ffn") == ("moe" if model["moe.experts"] else "mlp") and not model["ffn"]:
        del given["ffn"]  # it only names what the base has by default
    _refuse_contradictions("model", given, model, source)
    return model, redraw


def _adapter(config: Config, source: Source, vocab_size: int) -> Options:
    if not (source.adapter.kind or config.adapter.kind):
        return {}
    frozen_rows = (source.model.vocab_size or 0) - source.adapter.new_tokens
    if config.data.special_tokens:  # new tokens may take unused rows of the table, which must then train too
        frozen_rows = min(frozen_rows, source.tokenizer.vocab_size)
    if not source.adapter.kind:
        return {"adapter.new_tokens": vocab_size - frozen_rows}

    # Training goes on from an adapter's weights, on its base.
    own = source.adapter.flat() | {"output": config.adapter.output, "new_tokens": vocab_size - frozen_rows}
    if "dropout" in config.adapter.model_fields_set:
        own["dropout"] = config.adapter.dropout
    own["new_parts"] = config.adapter.new_parts  # `account_for_parts` decides these
    _refuse_contradictions("adapter", config.adapter.flat(given=True), own, source)
    # The base's weights in the adapter's files go on training. Encoders may be stored there although they were frozen.
    stored = sorted(name for name in source.names or () if not is_adapter(name))
    trained = [name for name in stored if not (matches("balance_bias", name) or matches("encoders", name))]
    train = tuple(dict.fromkeys((*config.optim.train, *trained)))
    return {f"adapter.{name}": value for name, value in own.items()} | {"optim.train": train}


def _refuse_contradictions(section: str, given: Options, actual: Options, source: Source) -> None:
    wrong = [
        f"{section}.{name} is {value}, but {actual.get(name)} in the base"
        for name, value in given.items()
        if value != actual.get(name) and value is not None
    ]
    if wrong:
        raise UserError(
            with_spellings(f"{'; '.join(wrong)}.") + f" The architecture comes from {source.name}: leave these out. "
            "MoE and MLA options may apply to the layers that --lmc-layer-indices redraws. "
            "--init.upcycle gives a dense base experts."
        )
