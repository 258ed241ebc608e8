"""The settings that a new run inherits: its base's, or else those of the tokenizer that it names."""

from lmc.config import Config
from lmc.data.tokenizers import Tokenizer, Vocabulary
from lmc.data.tokenizers.published import download_tokenizer
from lmc.weights.inherited import Inherited
from lmc.weights.run_folder import RunFolder
from lmc.weights.source import Source
from lmc.weights.storage import exists, is_remote, locate


def first_inherited(config: Config, base: Source | None, tokenizer: Tokenizer) -> Inherited | None:
    if base:
        return base.inherited.for_context(base.model.max_positions, config.model.max_positions)
    name = None if config.data.bpe_size else config.data.tokenizer
    if not name or isinstance(tokenizer, Vocabulary):
        return None
    found = _settings_beside(name, config.data.revision_of.get(name))
    # Those of generation belong to the other model's weights.
    own = Inherited(tokenizer=found.tokenizer, chat_templates=found.chat_templates)
    return own.for_context(1, config.model.max_positions)


def _settings_beside(tokenizer: str, revision: str | None) -> Inherited:
    from lmc.weights.huggingface.auxiliary_configs import read_inherited
    from lmc.weights.huggingface.files import Folder

    run = RunFolder(tokenizer)
    if is_remote(run.path) or (run.has_begun() and exists(run.tokenizer)):
        return run.inherited()
    folder = tokenizer if exists(locate(tokenizer)) else str(download_tokenizer(tokenizer, revision))
    return read_inherited(Folder(folder))
