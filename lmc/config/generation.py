"""The keys of transformers' generation_config.json that decide a reply, each with its default there."""

from typing import Any

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt


class GenerationSettings(BaseModel):
    """Those that lmc honours."""

    do_sample: bool = False
    temperature: float = Field(1.0, ge=0, allow_inf_nan=False)
    top_k: int = 50
    top_p: float = Field(1.0, gt=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, gt=0, allow_inf_nan=False)
    no_repeat_ngram_size: NonNegativeInt = 0
    max_new_tokens: PositiveInt | None = None
    max_length: PositiveInt = 20
    min_new_tokens: NonNegativeInt = 0
    min_length: NonNegativeInt = 0
    stop_strings: str | list[str] = []
    bad_words_ids: list[tuple[NonNegativeInt, ...]] = []
    suppress_tokens: list[NonNegativeInt] = []
    begin_suppress_tokens: list[NonNegativeInt] = []


HONOURED = {name: field.default for name, field in GenerationSettings.model_fields.items()}
UNIMPLEMENTED_SAMPLING = {"typical_p": 1.0, "epsilon_cutoff": 0.0, "eta_cutoff": 0.0, "top_h": None}
UNIMPLEMENTED: dict[str, Any] = {"num_beams": 1, "num_return_sequences": 1, "penalty_alpha": 0.0, "guidance_scale": 1.0}
UNIMPLEMENTED |= {"encoder_repetition_penalty": 1.0, "encoder_no_repeat_ngram_size": 0, "token_healing": False}
UNIMPLEMENTED |= dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "constraints"))
UNIMPLEMENTED |= dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty", "max_time"))
UNIMPLEMENTED |= dict.fromkeys(("dola_layers", "watermarking_config"))
BEAM_SEARCH = {"length_penalty": 1.0, "early_stopping": False, "num_beam_groups": 1, "diversity_penalty": 0.0}
TOKEN_IDS = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
DEFAULTS: dict[str, Any] = TOKEN_IDS | HONOURED | UNIMPLEMENTED_SAMPLING | UNIMPLEMENTED | BEAM_SEARCH


def off_default(settings: dict[str, Any], defaults: dict[str, Any] = DEFAULTS) -> dict[str, Any]:
    """Those of `defaults` to which `settings` give another value. Old configs spell every default out."""
    return {key: settings[key] for key in defaults if settings.get(key) not in (None, defaults[key])}
