"""How models are to be aligned and merged. Nothing here imports JAX."""

from dataclasses import dataclass

from lmc.errors import UserError, suggestion

METHODS = ("weights", "activations", "learned")
PARAMETERIZATIONS = ("factors", "products")
EXPERT_COSTS = ("gate", "expert", "units")
FEW_EXPERTS = 8  # the units cost solves an assignment for every pair of experts
KINDS = {
    "residual-rotation": "an orthogonal map of the residual stream, after folding its norms",
    "residual-order": "a permutation of the residual stream, signed under RMSNorm",
    "latents": "an orthogonal map of each MLA latent, after folding its norm",
    "heads": "the order of heads and key/value groups",
    "head-maps": "the query/key and value/output maps inside each head, and MLA's rotary key",
    "experts": "the order of routed experts, with their router",
    "units": "the order of hidden units in MLPs, routed and shared experts, and Houlsby adapters",
    "scales": "the scale of each gated or ReLU unit",
    "norm-scales": "the length of what a norm reads: each head's queries and keys under qk_norm, and each MLA latent",
    "gains": "a factor on each gain of a norm, which the kernels that read it undo",
    "lora": "the basis between LoRA's two factors",
}


@dataclass(frozen=True)
class Alignment:
    """The flags of `lmc connect` and `lmc merge` that choose an alignment."""

    method: str = "weights"
    symmetries: tuple[str, ...] | None = None  # None is all
    without: tuple[str, ...] = ()
    layers: tuple[int, ...] | None = None  # leaves the residual stream alone, unless `symmetries` names it
    expert_cost: str | None = None  # "units" for up to FEW_EXPERTS, else "gate"
    steps: int = 600  # of learned refinement
    seed: int = 0  # of its training batches and its places on the path
    parameterization: str = "factors"  # what is interpolated in each head

    def __post_init__(self) -> None:
        for kind in (*(self.symmetries or ()), *self.without):
            if kind not in KINDS:
                raise UserError(
                    f"There is no symmetry '{kind}'.{suggestion(kind, KINDS)} They are: {', '.join(KINDS)}."
                )

    def allows(self, kind: str, layer: int | None) -> bool:
        if kind in self.without or (self.symmetries is not None and kind not in self.symmetries):
            return False
        return self.layers is None or layer in self.layers or (layer is None and self.symmetries is not None)
