"""The sources of a model that reads media."""

import re
from contextlib import suppress
from dataclasses import replace

from lmc.config.data import DataConfig
from lmc.config.model import ModelConfig
from lmc.data.cache import Cache
from lmc.data.files import existing
from lmc.data.media.mock import mock_parts
from lmc.data.media.samples import FIELDS, listed_media
from lmc.data.media.shards import open_shards
from lmc.data.parts import Part
from lmc.data.records import BadRecord
from lmc.data.sources import Source, open_source, with_validation
from lmc.errors import UserError


def open_media_sources(config: DataConfig, model: ModelConfig, cache: Cache, whole_file: bool) -> list[Source]:
    """As `open_source` for each source. A blend gives several, and a table with a media column is read as chats."""
    sources = []
    for dataset, path, weight in config.sources:
        if dataset == "mock":
            sources.append(Source(dataset, path, weight, mock_parts(_mock_kinds(path, model))))
        elif dataset == "webdataset":
            sets = open_shards(existing(path))
            validates = "valid" in sets[0][1] and not whole_file
            for share, parts in sets:
                parts = parts if validates else with_validation(parts, cache, whole_file)
                sources.append(Source(dataset, path, weight * share, parts))
        else:
            source = open_source(dataset, path, weight, config, cache, whole_file)
            if any(part.kind == "documents" and _has_media(part, config) for part in source.parts.values()):
                source = source._replace(parts={s: replace(part, kind="chat") for s, part in source.parts.items()})
            sources.append(source)
    return sources


def _has_media(part: Part, config: DataConfig) -> bool:
    """Whether a table has a media column, which its first rows may leave empty."""
    for record in part.read():
        with suppress(BadRecord):
            columns = record.fields.keys() & {name for names in FIELDS.values() for name in names}
            return bool(config.field_map or columns or listed_media(record.fields))
    return False


def _mock_kinds(path: str, model: ModelConfig) -> list[str]:
    kinds = re.split(r"[,+ ]+", path) if path else [kind for kind in model.slot_tokens if kind != "video"]
    if not set(kinds) <= set(model.slot_tokens):
        raise UserError(
            f"For mock data, data.path lists the media to make, from {','.join(model.slot_tokens)}: not {path}"
        )
    return kinds
