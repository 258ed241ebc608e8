"""Reading an adapter's own weights: LoRA's factors, with DoRA's magnitudes or a bias, and IA3's vectors."""

from collections.abc import Callable, Mapping

import numpy as np

from lmc.errors import UserError
from lmc.weights.huggingface.config_json import Options, Settings
from lmc.weights.huggingface.lazy_weights import Arrays, LazyWeights
from lmc.weights.huggingface.peft import modules as peft
from lmc.weights.huggingface.peft.settings import REPEATABLE, initialisation, rank_and_scale
from lmc.weights.huggingface.peft.tensors import AdapterTensors
from lmc.weights.huggingface.weight_names import Link

Reading = tuple[Options, Callable[[str], Arrays]]  # the adapter's options, and a reader of one module's parameters


def read_adapter(file: AdapterTensors, settings: Settings, chosen: Mapping[str, Link], base: LazyWeights) -> Reading:
    return _read_lora(file, settings, chosen, base) if settings["peft_type"] == "LORA" else _read_ia3(file, chosen)


def _read_lora(file: AdapterTensors, settings: Settings, chosen: Mapping[str, Link], base: LazyWeights) -> Reading:
    """A model has one rank and one scale here: narrower factors are padded with zeros, and B takes up other scales."""
    dora, biased, init = bool(settings.get("use_dora")), bool(settings.get("lora_bias")), initialisation(settings)
    ranks, scales = {}, {}
    for name, link in chosen.items():
        if init in REPEATABLE and not peft.is_dense(link):
            raise UserError(f"init_lora_weights is {init}, which lmc implements for dense projections, not for {name}.")
        (outputs, inputs), (a, b), pieces = peft.outputs_and_inputs(link), peft.factor_endings(link), _each(name, link)
        for piece in pieces:
            ranks[piece], scales[piece] = rank_and_scale(settings, piece)
            stacked = ranks[piece] * peft.experts_in(link) // len(pieces)
            file.expect({piece + a: (stacked, inputs), piece + b: (outputs, stacked)})
            file.expect({piece + peft.MAGNITUDE: (outputs,)} if dora else {})
            file.expect({piece + peft.LORA_BIAS: (outputs,)} if biased else {})
    rank, scale = max(ranks.values(), default=1) * (2 if init in REPEATABLE else 1), max(scales.values(), default=1)

    def factors(piece: str, link: Link) -> peft.Factors:
        a, b = (file[piece + ending] for ending in peft.factor_endings(link))
        a = a.reshape(-1, ranks[piece], a.shape[1])
        b = b.reshape(len(b), ranks[piece], -1).transpose(2, 0, 1) * (scales[piece] / scale)
        if init in REPEATABLE:  # as many ranks again make up for what the base lost
            first_a, first_b = _taken_from_base(base, link, init, ranks[piece], scales[piece])
            a, b = np.concatenate([a, first_a[None]], 1), np.concatenate([b, -first_b[None] / scale], 2)
        none, more = (0, 0), (0, rank - a.shape[1])
        return np.pad(a, (none, more, none)), np.pad(b, (none, none, more))

    def read(name: str) -> Arrays:
        link, pieces = chosen[name], _each(name, chosen[name])
        a, b = zip(*(factors(piece, link) for piece in pieces), strict=True)
        values = peft.split_factors(link, np.concatenate(a), np.concatenate(b))
        if dora:
            values |= peft.split_outputs(link, _columns(file, pieces, peft.MAGNITUDE), "lora_magnitude")
        if biased:
            bias = _columns(file, pieces, peft.LORA_BIAS) * (scales[name] / scale)
            values |= peft.split_outputs(link, bias, "lora_bias")
        return values

    options = {"kind": "dora" if dora else "lora", "rank": rank, "alpha": scale * rank, "lora_bias": biased}
    return options | {"dropout": settings.get("lora_dropout") or 0.0}, read


def _taken_from_base(base: LazyWeights, link: Link, init: str, rank: int, scale: float) -> peft.Factors:
    """The factors of what PEFT subtracts from a matrix as it makes or loads the adapter."""
    kernels = base.fetch(link.members)
    weight = link.join([kernels[name] for name in link.members])
    weight = weight.T if link.layout.inputs_first else weight
    if init == "olora":
        q, r = np.linalg.qr(weight)
        return r[:rank], q[:, :rank] * scale
    u, values, v = np.linalg.svd(weight, full_matrices=False)
    roots = np.sqrt(values[:rank])
    return v[:rank] * roots[:, None], u[:, :rank] * roots


def _read_ia3(file: AdapterTensors, chosen: Mapping[str, Link]) -> Reading:
    for name, link in chosen.items():
        (outputs, inputs), inward = peft.outputs_and_inputs(link), peft.scales_input(link)
        for key in (piece + peft.IA3 for piece in _each(name, link)):
            if key in file and (file.shape(key)[:1] == (1,)) != inward:
                raise UserError(f"feedforward_modules: lmc scales only the input of an MLP's last layer; see {name}.")
            file.expect({key: (1, inputs) if inward else (outputs, 1)})

    def read(name: str) -> Arrays:
        return peft.split_outputs(chosen[name], _columns(file, _each(name, chosen[name]), peft.IA3), "ia3")

    return {"kind": "ia3"}, read


def _each(name: str, link: Link) -> list[str]:
    """Before transformers 5, each routed expert had modules of its own."""
    return [name.replace("*", str(expert)) for expert in range(peft.experts_in(link))] if "*" in name else [name]


def _columns(file: AdapterTensors, pieces: list[str], ending: str) -> np.ndarray:
    return np.stack([file[piece + ending].reshape(-1, 1) for piece in pieces])
