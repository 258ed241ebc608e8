"""What a connection is asked to measure, checked alike for the command and for Python. Nothing here imports JAX."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lmc.connectivity.options import EXPERT_COSTS, METHODS, PARAMETERIZATIONS, Alignment
from lmc.errors import UserError, suggestion

SPLITS = ("valid", "test", "train")
MAX_POINTS = 1001
FITTING_FLAGS = {  # each with the methods that it changes
    "symmetries": METHODS,
    "without": METHODS,
    "layers": METHODS,
    "expert_cost": METHODS,
    "refine_steps": ("learned",),
    "seed": ("activations", "learned"),
}


@dataclass(frozen=True)
class Request:
    alignments: Sequence[Alignment]
    splits: Sequence[str] = ("valid",)
    steps: Sequence[int | str] = ()  # numbers, or "all" alone. With none, each model is taken as it is named.
    points: int = 25
    batches: int | None = 8  # None is all

    def __post_init__(self) -> None:
        check_choices("--split", self.splits, SPLITS)
        if list(self.steps) != ["all"] and not all(is_whole(step, 0) for step in self.steps):
            raise UserError(f"--steps takes numbers of steps, or all alone; got {' '.join(map(str, self.steps))}.")
        if len(set(self.steps)) < len(self.steps):
            raise UserError("--steps names a step twice.")
        if not (is_whole(self.points, 3) and self.points <= MAX_POINTS and self.points % 2):
            raise UserError(f"--points needs an odd number from 3 to {MAX_POINTS}; got {self.points}.")
        if self.batches is not None:
            check_batches(self.batches)


def alignments(methods: Sequence[str], parameterizations: Sequence[str], flags: Mapping[str, Any]) -> list[Alignment]:
    """Each method in each parameterisation, under the FITTING_FLAGS in `flags`. One that changes nothing is refused."""
    check_choices("--align", methods, METHODS)
    check_choices("--parameterization", parameterizations, PARAMETERIZATIONS)
    if flags.get("expert_cost") is not None:
        check_choices("--expert-cost", [flags["expert_cost"]], EXPERT_COSTS)
    options: dict[str, dict[str, Any]] = {method: {} for method in methods}
    for flag, needed in FITTING_FLAGS.items():
        value, spelt = flags.get(flag), "--" + flag.replace("_", "-")
        if value is None:
            continue
        if not options.keys() & needed:
            raise UserError(f"{spelt} needs --align {' or '.join(needed)}.")
        least = {"refine_steps": 1, "seed": 0}.get(flag)
        if least is not None and not is_whole(value, least):
            raise UserError(f"{spelt} needs a whole number of at least {least}; got {value}.")
        for method in options.keys() & needed:
            options[method][flag.removeprefix("refine_")] = tuple(value) if isinstance(value, list) else value
    return [
        Alignment(method, parameterization=form, **options[method]) for method in methods for form in parameterizations
    ]


def is_whole(value: object, least: int) -> bool:
    return isinstance(value, int) and least <= value < 2**31


def check_batches(count: object) -> None:
    if not is_whole(count, 1):
        raise UserError(f"--batches needs a whole number above 0, or all; got {count}.")


def check_choices(flag: str, chosen: Sequence[str], known: Collection[str]) -> None:
    if not chosen:
        raise UserError(f"{flag} needs at least one of {', '.join(known)}.")
    for word in chosen:
        if word not in known:
            raise UserError(f"{flag} takes {', '.join(known)}; got '{word}'.{suggestion(str(word), known)}")
        if chosen.count(word) > 1:
            raise UserError(f"{flag} names {word} twice.")
