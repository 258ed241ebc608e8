"""How models are to be merged. Nothing here imports JAX."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from lmc.config.patterns import select
from lmc.connectivity.options import METHODS, PARAMETERIZATIONS, Alignment
from lmc.connectivity.request import FITTING_FLAGS, alignments, check_choices, is_whole
from lmc.errors import UserError

DENSITIES = {"ties": 0.2, "dare": 0.5, "dare-ties": 0.5}  # the methods that thin differences, with their defaults
ON_BASE = ("task", *DENSITIES)
MERGES = ("average", "slerp", *ON_BASE)
ADDING = ("task", "dare")  # their weights are factors, where the others' are shares
RANDOM = ("dare", "dare-ties")

Gradient = tuple[float, ...]  # values at evenly spaced depths, from the first layer to the last
Rules = Iterable[tuple[str, list[Any]]]  # patterns of names, each with a gradient for each model


@dataclass(frozen=True)
class PerArray:
    """A number for each model in each array."""

    flag: str
    default: tuple[Gradient, ...]
    rules: tuple[tuple[str, tuple[Gradient, ...]], ...]

    @classmethod
    def parse(cls, flag: str, count: int, default: Sequence[Any], rules: Rules) -> Self:
        def gradients(where: str, values: Sequence[Any]) -> tuple[Gradient, ...]:
            if len(values) != count:
                raise UserError(f"{where} needs one number for each of the {count} models; got {len(values)}.")
            return tuple(_gradient(where, value) for value in values)

        parsed = tuple((pattern, gradients(f"{flag}-for {pattern}", values)) for pattern, values in rules)
        return cls(flag, gradients(flag, default), parsed)

    @property
    def numbers(self) -> list[float]:
        """All that were given."""
        rows = [self.default, *(row for _, row in self.rules)]
        return [number for row in rows for gradient in row for number in gradient]

    @property
    def varies(self) -> bool:
        return bool(self.rules) or any(len(gradient) > 1 for gradient in self.default)

    def by_name(self, names: Collection[str], layers: int) -> dict[str, list[float]]:
        """The last pattern that matches a name wins."""
        rows = dict.fromkeys(names, self.default)
        for pattern, row in self.rules:
            rows |= dict.fromkeys(select([pattern], names, f"{self.flag}-for"), row)
        return {name: [_at(gradient, _depth(name, layers)) for gradient in row] for name, row in rows.items()}


def _gradient(flag: str, value: Any) -> Gradient:
    parts = value.split(":") if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
    try:
        gradient = tuple(map(float, parts))
    except (TypeError, ValueError):
        gradient = ()
    if not gradient or not all(map(math.isfinite, gradient)):
        raise UserError(f"{flag} takes finite numbers, or gradients over the layers such as 1:0.5; got {value}.")
    return gradient


def _depth(name: str, layers: int) -> float:
    """From 0 to 1. What comes before the layers is as deep as the first, and what follows them as the last."""
    part, number = name.split(".")[:2]
    if part == "layers":
        return int(number) / (layers - 1) if layers > 1 else 0.5
    return 1.0 if part in ("final_norm", "head") else 0.0


def _at(gradient: Gradient, depth: float) -> float:
    place = depth * (len(gradient) - 1)
    before, after = gradient[math.floor(place)], gradient[math.ceil(place)]
    return before + (after - before) * (place % 1)


@dataclass(frozen=True)
class Merge:
    """The flags of `lmc merge`, checked alike for the command and for Python."""

    method: str
    weights: PerArray  # for each model but the base
    densities: PerArray  # the share of each difference that is kept
    scale: float  # of the whole change to the base
    seed: int  # of DARE's masks, and of the batches on which routers are fitted
    fit_routers: bool
    parameterization: str
    alignment: Alignment | None

    @property
    def needs_base(self) -> bool:
        return self.method in ON_BASE

    @classmethod
    def parse(cls, count: int, flags: Mapping[str, Any]) -> Self:
        """For `count` models, not counting a base. A flag that was not given is None."""
        method, form = flags["method"], flags["parameterization"]
        _check_method(count, method, flags)
        weights = _weights(count, method, flags)
        check_choices("--parameterization", [form], PARAMETERIZATIONS)
        if form == "products" and (method != "average" or count != 2 or weights.varies):
            raise UserError(
                "--parameterization products sets two models' heads side by side, in one ratio. So it needs two "
                "models, --method average, and one weight for each."
            )
        scale, seed = 1.0 if flags["scale"] is None else flags["scale"], flags["seed"] or 0
        if not (isinstance(scale, int | float) and math.isfinite(scale)):
            raise UserError(f"--scale must be a finite number; got {scale}.")
        if not is_whole(seed, 0):
            raise UserError(f"--seed needs a whole number of at least 0; got {seed}.")
        densities, alignment = _densities(count, method, flags), _alignment(count, method, flags)
        return cls(method, weights, densities, float(scale), seed, flags["fit_routers"], form, alignment)


def _check_method(count: int, method: str, flags: Mapping[str, Any]) -> None:
    check_choices("--method", [method], MERGES)
    for flag, methods in (("base", ON_BASE), ("scale", ON_BASE), ("density", DENSITIES), ("density_for", DENSITIES)):
        if flags[flag] is not None and method not in methods:
            raise UserError(f"--{flag.replace('_', '-')} needs --method {' or '.join(methods)}.")
    if method in ON_BASE and not flags["base"]:
        raise UserError(f"--method {method} needs --base, the model from which the others were fine-tuned.")
    if count + (method in ON_BASE) < 2:
        raise UserError("Give at least two models to merge.")
    if count > 2 and method == "slerp":
        raise UserError("--method slerp joins two models. For more, use --method average.")


def _weights(count: int, method: str, flags: Mapping[str, Any]) -> PerArray:
    default = [1] * count if flags["weights"] is None else flags["weights"]
    weights = PerArray.parse("--weights", count, default, flags["weights_for"] or ())
    if method not in ADDING and (min(weights.numbers) < 0 or (0 in weights.numbers and not weights.varies)):
        raise UserError(
            "--weights must be above 0, or 0 in only a part of a model. "
            f"Only --method {' or '.join(ADDING)} can subtract a model."
        )
    return weights


def _densities(count: int, method: str, flags: Mapping[str, Any]) -> PerArray:
    default = DENSITIES.get(method, 1) if flags["density"] is None else flags["density"]
    rules = [
        (pattern, values * count if len(values) == 1 else values) for pattern, values in flags["density_for"] or ()
    ]
    densities = PerArray.parse("--density", count, [default] * count, rules)
    for number in densities.numbers:
        if not 0 < number <= 1:
            raise UserError(f"--density must be above 0 and at most 1; got {number:g}.")
    return densities


def _alignment(count: int, method: str, flags: Mapping[str, Any]) -> Alignment | None:
    """Fine-tunes of one base share its basis, so by default they are not aligned."""
    align = flags["align"] or ("none" if method in ON_BASE else "weights")
    check_choices("--align", [align], (*METHODS, "none"))
    fitting = {flag: flags.get(flag) for flag in FITTING_FLAGS}
    if align not in FITTING_FLAGS["seed"]:
        seed = fitting.pop("seed")
        if seed is not None and method not in RANDOM and not flags["fit_routers"]:
            raise UserError(
                "--seed needs --align activations or learned, --method dare or dare-ties, or --fit-routers."
            )
    if align != "none":
        if needed := _gains_need(count, method, align, flags):
            if "gains" in (fitting["symmetries"] or ()):
                raise UserError(f"--symmetries gains makes up for what a mean loses, so it needs {needed}.")
            fitting["without"] = [*(fitting["without"] or ()), "gains"]
        return alignments([align], [flags["parameterization"]], fitting)[0]
    for flag, value in fitting.items():
        if value is not None:
            raise UserError(f"--{flag.replace('_', '-')} needs --align {' or '.join(FITTING_FLAGS[flag])}.")
    return None


def _gains_need(count: int, method: str, align: str, flags: Mapping[str, Any]) -> str | None:
    """What a merge lacks for the symmetry `gains` to help it."""
    if method != "average":
        return "--method average"
    if flags["weights_for"]:
        return "a norm and its readers mixed in one ratio, which --weights-for can undo"
    return "two models, or --align learned" if count > 2 and align != "learned" else None
