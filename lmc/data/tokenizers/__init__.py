"""Text to ids and back: vocabularies of our own, and Hugging Face's tokenizers."""

import json
from pathlib import Path
from typing import Any

from lmc.data.tokenizers.base import END, Tokenizer
from lmc.data.tokenizers.published import load_pretrained
from lmc.data.tokenizers.vocabulary import BYTES, VOCABULARY_FILE, Vocabulary
from lmc.errors import UserError

__all__ = ["BYTES", "END", "VOCABULARY_FILE", "Tokenizer", "Vocabulary", "load_tokenizer"]


def load_tokenizer(folder: Any, revision: str | None = None) -> Tokenizer:
    """The tokenizer in a folder, ours or Hugging Face's, or under a name on the hub. A folder may be an etils path."""
    if isinstance(folder, str) and "://" in folder:
        from etils import epath

        folder = epath.Path(folder)
    path = Path(folder).expanduser() if isinstance(folder, str) else folder
    if (path / "tokenizer").is_dir() and (path / "config.yaml").exists():
        path = path / "tokenizer"
    if not (path / VOCABULARY_FILE).exists():
        return load_pretrained(path if path.exists() else str(folder), revision)
    try:
        return Vocabulary(**json.loads((path / VOCABULARY_FILE).read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{path / VOCABULARY_FILE} is damaged ({error}): restore it from a copy") from None
