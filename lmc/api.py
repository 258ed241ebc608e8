"""What the commands do, as functions. JAX is imported only by those that need it, and none prints or exits."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from lmc.config import Config, ModelConfig
from lmc.config.loading import flatten
from lmc.errors import UserError
from lmc.training.layering import layered, options_in

if TYPE_CHECKING:
    from lmc.data.tokenizers import Tokenizer
    from lmc.inference.activations import Forward
    from lmc.inference.replies import Completion
    from lmc.inference.serving import Served
    from lmc.model.parameters import Params
    from lmc.training.run import Result
    from lmc.weights.huggingface.export import Exported
    from lmc.weights.source import Source

Location = str | os.PathLike[str]
Options = Mapping[str, Any]  # dotted or nested, in any spelling that YAML takes
Gradient = float | str | Iterable[float]  # a number, or values from the first layer to the last: (1, 0) or "1:0"


def _flat(options: Options | None) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: plain(inner) for key, inner in value.items()}
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    return flatten(plain(options or {}))


def load_config(*layers: Location | Options) -> Config:
    """The defaults, then each recipe, YAML file, run or mapping of options in turn."""
    return layered([_flat(layer) if isinstance(layer, Mapping) else options_in(os.fspath(layer)) for layer in layers])


def train(config: Config) -> "Result":
    """Train, or resume the run. The result's `model` names its best checkpoint, for `load_model`."""
    from lmc.training import run

    return run.train(config)


class Model:
    """What `load_model` returns. Its weights are read when they are first needed."""

    def __init__(self, served: "Served", options: Options) -> None:
        self._served, self._options = served, options

    @property
    def config(self) -> ModelConfig:
        return self._served.source.model

    @property
    def tokenizer(self) -> "Tokenizer":
        return self._served.tokenizer

    @property
    def params(self) -> "Params":
        """The weights by name, on the mesh. Replace entries, or the whole dict, to change the model in memory."""
        if self._served.params is None:
            self._served.params = dict(self._served.stored)
        return self._served.params

    @params.setter
    def params(self, params: "Params") -> None:
        from lmc.weights.edits import find_edits

        find_edits(self._served.stored, params)  # refuses names and shapes that the model lacks
        self._served.params = params

    @property
    def _source(self) -> "Source":
        from lmc.weights.edits import with_edits

        return with_edits(self._served.source, self._served.edits)


def load_model(
    model: Location, options: Options | None = None, *, base: Location | None = None, adapter: bool = True
) -> Model:
    """Open a run, a Hugging Face or PEFT folder, or a hub name. `options` choose the mesh and the types."""
    from lmc.inference.serving import Served
    from lmc.parallel import hosts
    from lmc.weights.opening import open_together

    flat = _flat(options)
    hosts.join(Config().replace({name: value for name, value in flat.items() if name.startswith("hosts.")}).hosts)
    source = open_together(os.fspath(model), None if base is None else os.fspath(base), adapter)
    return Model(Served(source, flat), flat)


def evaluate(model: Model, options: Options | None = None, *, split: str | None = None) -> dict[str, Any]:
    """What `lmc eval --json` prints. `options`, such as data.path, go on top of the run's own."""
    from lmc.inference.evaluation import score_model

    flat = _flat(options)
    for name in flat:
        if name.partition(".")[0] not in ("data", "objective", "answers", "mesh", "compute"):
            raise UserError(f"{name} does not apply to evaluation.")
    if split not in (None, "valid", "test"):
        raise UserError(f"The split is valid or test; got {split}.")
    return score_model(model._source, dict(model._options) | flat, split)


def generate(
    model: Model,
    prompts: str | Mapping[str, Any] | Iterable[str | Mapping[str, Any]],
    *,
    max_new_tokens: int | None = 128,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int = 0,
    stop: str | Iterable[str] = (),
    chat: bool | None = None,
    batch_size: int = 8,
    generation_config: bool = True,
) -> list["Completion"]:
    """A completion for each prompt, which is a text as for `--prompt` or a record as in `--input`.

    What is None comes from the model's own generation settings, unless `generation_config` is off.
    """
    from lmc.inference.generation_config import DecodingRequest
    from lmc.inference.sampling import Sampling

    stops = (stop,) if isinstance(stop, str) else stop
    sampling = Sampling(temperature, top_k, top_p, min_p)
    request = DecodingRequest(max_new_tokens, sampling, repetition_penalty, seed, stops, batch_size)
    decoding = request.for_model(model._served.source) if generation_config else request.decoding
    served, given = model._served, [prompts] if isinstance(prompts, str | Mapping) else prompts
    encoded = [served.typed_prompt(prompt, chat, f"Prompt {number}") for number, prompt in enumerate(given, 1)]
    return list(served.generate(encoded, decoding))


def forward(
    model: Model, prompt: str | Mapping[str, Any], *, chat: bool | None = None, activations: Iterable[str] = ()
) -> "Forward":
    """Logits, hidden states, attention weights and routing for one prompt, with any `activations` that match."""
    from lmc.inference.activations import forward as run

    served, patterns = model._served, (activations,) if isinstance(activations, str) else tuple(activations)
    return run(*served.loaded, served.mesh, served.typed_prompt(prompt, chat, "The prompt"), patterns)


def export(
    model: Model, out: Location, *, merge: bool = False, dtype: str = "float32", overwrite: bool = False
) -> "Exported":
    """As `lmc export`. The result says which format was written and, if it is lmc's own, why."""
    from lmc.weights.huggingface.export import export as write

    if not merge and (lost := _edits_of_base(model)):
        raise UserError(
            f"{min(lost)} was edited, and belongs to the base, which an adapter leaves out. Give merge=True."
        )
    return write(model._source, out, merge, dtype, overwrite)


def connect(
    models: Iterable[Location | Model],
    options: Options | None = None,
    *,
    align: str | Iterable[str] = "weights",
    parameterization: str | Iterable[str] = "factors",
    split: str | Iterable[str] = "valid",
    steps: int | str | Iterable[int] | None = None,
    points: int = 25,
    batches: int | str = 8,
    symmetries: str | Iterable[str] | None = None,
    without: str | Iterable[str] | None = None,
    layers: int | Iterable[int] | None = None,
    expert_cost: str | None = None,
    refine_steps: int | None = None,
    seed: int | None = None,
    out: Location | None = None,
) -> dict[str, Any]:
    """What `lmc connect --json` prints. `options` choose the data. Its files are written only into a given `out`."""
    from lmc.connectivity.request import Request, alignments

    given = _listed(models)
    if len(given) < 2:
        raise UserError("Give a list of at least two models to connect.")
    flags: dict[str, Any] = {"symmetries": symmetries, "without": without, "layers": layers}
    flags = {name: _listed(value) for name, value in flags.items() if value is not None}
    flags |= {"expert_cost": expert_cost, "refine_steps": refine_steps, "seed": seed}
    chosen = alignments(_listed(align), _listed(parameterization), flags)
    count: Any = None if batches == "all" else batches
    request = Request(chosen, _listed(split), [] if steps is None else _listed(steps), points, count)
    refs, overrides = _compared(given, options)

    from lmc.connectivity import connection

    folder = None if out is None else os.fspath(out)
    report = connection.measure(refs, overrides, request, folder)
    if folder is not None:
        connection.write(report, folder)
    return report


def merge(
    models: Iterable[Location | Model],
    out: Location,
    options: Options | None = None,
    *,
    method: str = "average",
    weights: Iterable[Gradient] | None = None,
    weights_for: Mapping[str, Iterable[Gradient]] | None = None,
    base: Location | Model | None = None,
    scale: float | None = None,
    density: Gradient | None = None,
    density_for: Mapping[str, float | str | Iterable[Gradient]] | None = None,
    fit_routers: bool = False,
    align: str | None = None,
    parameterization: str = "factors",
    split: str = "valid",
    batches: int | str = 8,
    symmetries: str | Iterable[str] | None = None,
    without: str | Iterable[str] | None = None,
    layers: int | Iterable[int] | None = None,
    expert_cost: str | None = None,
    refine_steps: int | None = None,
    seed: int | None = None,
) -> dict[str, Any]:
    """As `lmc merge`: write the run `out`, and return what `--json` prints. `options` choose the data."""
    from lmc.connectivity.merging.options import Merge
    from lmc.connectivity.request import check_batches, check_choices

    flags: dict[str, Any] = {"symmetries": symmetries, "without": without, "layers": layers, "weights": weights}
    flags = {name: None if value is None else _listed(value) for name, value in flags.items()}
    for name, rules in (("weights_for", weights_for), ("density_for", density_for)):
        flags[name] = [(pattern, _listed(values)) for pattern, values in rules.items()] if rules else None
    flags |= {"method": method, "base": base, "scale": scale, "density": density, "fit_routers": fit_routers}
    flags |= {"align": align, "parameterization": parameterization, "expert_cost": expert_cost}
    flags |= {"refine_steps": refine_steps, "seed": seed}
    given = _listed(models)
    how = Merge.parse(len(given), flags)
    check_choices("--split", [split], ("valid", "test"))
    count: Any = None if batches == "all" else batches
    if batches != "all":
        check_batches(batches)
    given += [base] if base else []
    for model in given:
        if isinstance(model, Model) and (lost := _edits_of_base(model)):
            raise UserError(
                f"{min(lost)} was edited, and belongs to the base, which a merged adapter leaves out. "
                "Export the model with merge=True, and merge that."
            )
    refs, overrides = _compared(given, options)

    from lmc.connectivity.merging import merge as merging

    return merging.merge(refs, overrides, how, os.fspath(out), split, count)


def _edits_of_base(model: Model) -> set[str]:
    """Those that an adapter's own files could not hold."""
    source = model._served.source
    return model._served.edits.keys() - (source.names or ()) if source.base else set()


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _compared(models: list[Location | Model], options: Options | None) -> tuple[list["str | Source"], dict[str, Any]]:
    """The models with their edits, and the options of their data: the first model's own, then `options`."""
    flat = _flat(options)
    for name in flat:
        if not name.startswith("data."):
            raise UserError(f"{name} does not apply where models are compared: only the options of the data do.")
    own = models[0]._options if isinstance(models[0], Model) else {}
    own = {name: value for name, value in own.items() if name.startswith(("data.", "compute.frozen_dtype"))}
    return [model._source if isinstance(model, Model) else os.fspath(model) for model in models], own | flat


def harness_model(model: Model, batch_size: int = 8) -> Any:
    """The model as an `lm_eval.api.model.LM`, for `lm_eval.simple_evaluate`."""
    from lmc.inference.harness import HarnessModel

    return HarnessModel(model._served, batch_size)
