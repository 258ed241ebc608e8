"""The modules that PEFT adapts, and their factors in its layout and in ours.

Some are several of our projections fused. Read in, those projections share one LoRA factor. Written out, their own
factors are stacked into one of a higher rank. In between, A is [experts, rank, inputs] and B [experts, outputs, rank],
with one expert for a dense module.
"""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from lmc.config import ModelConfig
from lmc.model.adapters import FUSED_TARGETS
from lmc.model.decoder import Decoder
from lmc.model.parameters import Spec, specs
from lmc.weights.huggingface.lazy_weights import Arrays
from lmc.weights.huggingface.weight_names import Link, TensorLayout, WeightNames, links, weight_name

PREFIX = "base_model.model."
LINEAR_FACTORS, LOOKUP_FACTORS = (".lora_A.weight", ".lora_B.weight"), (".lora_embedding_A", ".lora_embedding_B")
LORA_BIAS, MAGNITUDE, IA3 = ".lora_B.bias", ".lora_magnitude_vector", ".ia3_l"
GATE_UP, DOWN = ".gate_up_proj", ".down_proj"  # since transformers 5, one parameter each for all routed experts
Factors = tuple[np.ndarray, np.ndarray]
# A loaded model's names, where its files or earlier versions of transformers have others.
RENAMED = {
    r"\.block_sparse_moe\.": ".mlp.",
    r"^language_model\.model\.": "model.language_model.",
    r"^(embed_out|language_model\.lm_head)\b": "lm_head",
    r"^(model\.)?vision_tower\.(vision_model\.)?": "model.vision_tower.",
    r"^multi_modal_projector\.": "model.multi_modal_projector.",
    r"\.attention\.attention\.([qkv])\w+": r".attention.\1_proj",
    r"\.attention\.output\.dense": ".attention.o_proj",
}


def in_memory(name: str) -> str:
    """PEFT goes by the names that transformers gives a loaded model."""
    for old, new in RENAMED.items():
        name = re.sub(old, new, name)
    return name


def table_module(names: WeightNames, table: str) -> str:
    """Their name for our `embed` or `head`."""
    return in_memory(module_of(weight_name(names, table)))


def weight_links(names: WeightNames, model: ModelConfig) -> dict[str, Link]:
    """The model's tensors, with * for an expert's number."""
    return {in_memory(link.layout.name): link for link in links(names, specs(Decoder(model))).values()}


def in_decoder(name: str) -> bool:
    return name.startswith(("layers.", "embed.", "positions.", "head.", "final_norm."))


def adaptable(linked: Mapping[str, Link], fused_experts: bool) -> dict[str, Link]:
    """The modules that can take an adapter, with their matrices. None fits a matrix that is transformed."""
    found: dict[str, Link] = {}
    for name, link in linked.items():
        if link.spec.role not in ("kernel", "router", "embedding") or link.layout.transforms or link.layout.shape:
            continue
        if link.layout.stacked:  # whose factors lie as those of other fused experts do
            found[name] = Link(link.layout._replace(stacked=False), link.members, expert=0)
            continue
        if link.expert is None or not fused_experts:
            found[module_of(name)] = link
            continue
        name = name.partition(".*")[0] + (DOWN if scales_input(link) else GATE_UP)
        members = link.members | (found[name].members if name in found else {})
        found[name] = Link(TensorLayout(name), dict(sorted(members.items())), link.expert)
    return found


def experts_in(link: Link) -> int:
    return 1 if link.expert is None else link.spec.shape[0]


def is_dense(link: Link) -> bool:
    return link.spec.role == "kernel" and link.expert is None


def is_lookup(link: Link) -> bool:
    return link.spec.role == "embedding" and target_of(link) != "head"


def factor_endings(link: Link) -> tuple[str, str]:
    return LOOKUP_FACTORS if is_lookup(link) else LINEAR_FACTORS


def outputs_and_inputs(link: Link) -> tuple[int, ...]:
    return link.shape[::-1] if link.layout.inputs_first or is_lookup(link) else link.shape


def transposed(a: np.ndarray, b: np.ndarray) -> Factors:
    """The factors of the transposed update. Our head is a table, like the embedding, and theirs a projection."""
    return b.swapaxes(1, 2), a.swapaxes(1, 2)


def split_factors(link: Link, a: np.ndarray, b: np.ndarray) -> Arrays:
    """Our parameters, each of which still needs its own shape."""
    if target_of(link) == "head":
        a, b = transposed(a, b)
    owner = module_of(module_of(link.first)) if len(link.members) > 1 else module_of(link.first)
    return {f"{owner}.lora_a": a.swapaxes(1, 2)} | split_outputs(link, b, "lora_b")


def split_outputs(link: Link, columns: np.ndarray, leaf: str) -> Arrays:
    """Each projection's part of an array of [experts, outputs, any]."""
    if len(link.members) == 1:
        return {f"{module_of(link.first)}.{leaf}": columns.swapaxes(1, 2)}
    narrow = _narrowed(link, columns.shape[-1])
    return {f"{module_of(name)}.{leaf}": np.stack([narrow.part(x, name) for x in columns]) for name in link.members}


def joined_factors(link: Link, values: Arrays) -> Factors:
    """Each projection's part of B is zero outside its own ranks."""
    owners = {}
    for module in map(module_of, link.members):
        if f"{module}.lora_b" in values:
            owners[module] = f"{module}.lora_a" if f"{module}.lora_a" in values else f"{module_of(module)}.lora_a"
    factors, experts = list(dict.fromkeys(owners.values())), experts_in(link)
    rank = values[factors[0]].shape[-1]
    a = np.concatenate([values[factor].reshape(experts, -1, rank) for factor in factors], -1).swapaxes(1, 2)
    parts = []
    for name, spec in link.members.items():
        module, part = module_of(name), np.zeros((experts, len(factors), rank, width_of(spec)), np.float32)
        if module in owners:
            part[:, factors.index(owners[module])] = values[f"{module}.lora_b"].reshape(experts, rank, -1)
        parts.append(part.reshape(experts, len(factors) * rank, -1))
    b = joined_outputs(link, parts)
    return transposed(a, b) if target_of(link) == "head" else (a, b)


def joined_outputs(link: Link, parts: list[np.ndarray]) -> np.ndarray:
    """The inverse of `split_outputs`, from each projection's [experts, any, outputs]."""
    if len(parts) == 1:
        return parts[0].swapaxes(1, 2)
    narrow = _narrowed(link, parts[0].shape[1])
    return np.stack([narrow.join(expert) for expert in zip(*parts, strict=True)])


def width_of(spec: Spec) -> int:
    return math.prod(_outputs(spec))


def _outputs(spec: Spec) -> tuple[int, ...]:
    return spec.shape[max(spec.inputs, default=0) + 1 :]


def _narrowed(link: Link, rank: int) -> Link:
    """The layout of one expert's [outputs, rank] matrix beside the module's own."""
    members = {name: replace(spec, shape=(rank, *_outputs(spec)), inputs=(0,)) for name, spec in link.members.items()}
    return Link(link.layout._replace(inputs_first=False), members)


def target_of(link: Link) -> str:
    """The module's name in `adapter.targets`."""
    first, parts = module_of(link.first), tuple(name.split(".")[-2] for name in link.members)
    return next((f"{module_of(first)}.{name}" for name, members in FUSED_TARGETS.items() if members == parts), first)


def shortest(chosen: Collection[str], among: Collection[str]) -> list[str]:
    """Names of modules, without the layer's number where the module is chosen in every layer that has it."""
    inner = {name: re.sub(r".*\.\d+\.", "", name) for name in among}
    not_everywhere = {inner[name] for name in among if name not in chosen}
    return sorted({name if inner[name] in not_everywhere else inner[name] for name in chosen})


def scales_input(link: Link) -> bool:
    return target_of(link).endswith(".down")


def module_of(name: str) -> str:
    return name.rpartition(".")[0]
