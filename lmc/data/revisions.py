"""Pinning a run's data sets and tokenizer on the hub to commits, so that their names keep their meaning."""

import os
import re

from lmc.config.data import DATA_SET, DataConfig
from lmc.data.hub import is_hub_name
from lmc.data.sources.libraries import data_set_commit, is_hub_data_set
from lmc.data.tokenizers.published import download_tokenizer
from lmc.errors import UserError, suggestion

COMMIT = re.compile(r"[0-9a-f]{40}")  # as opposed to a branch or a tag, which can move


def pinned_revisions(config: DataConfig, earlier: DataConfig | None, has_tokenizer: bool) -> list[str]:
    """`data.revisions`, with a commit for each name. A run that goes on keeps those that it had `earlier`.

    If it `has_tokenizer` of its own or from a base, the hub is not asked about that.
    """
    own = [(kind, path) for kind, path, _ in config.sources]
    places = [*own, *config.valid_sources.values()]
    names = [DATA_SET + path for kind, path in places if kind == "hf" and is_hub_data_set(path)]
    tokenizer = config.tokenizer or "byte"
    if tokenizer not in ("char", "byte") and not os.path.exists(os.path.expanduser(tokenizer)):
        names += filter(is_hub_name, [tokenizer])
    if unknown := config.revision_of.keys() - set(names):
        name = min(unknown)
        raise UserError(
            f"data.revisions names {name}, which the run does not take from the hub.{suggestion(name, names)} "
            "A bare --data.revisions clears it."
        )
    had = earlier.revision_of if earlier else {}
    commits = {name: revision for name, revision in (config.revision_of | had).items() if name in names}
    for name in [name for name in names if not COMMIT.fullmatch(commits.get(name, ""))]:
        if name != tokenizer:
            path = name.removeprefix(DATA_SET)
            commits[name] = data_set_commit(path, config.subset if ("hf", path) in own else None, commits.get(name))
        elif not has_tokenizer:
            commits[name] = download_tokenizer(name, commits.get(name)).name
    return [f"{name}={commit}" for name, commit in sorted(commits.items()) if COMMIT.fullmatch(commit)]


def check_stream_unmoved(config: DataConfig, earlier: DataConfig) -> None:
    """A stream's fingerprint covers only its start, and its saved place means nothing in another commit."""
    for name, commit in earlier.revision_of.items() if config.streaming else ():
        if name.startswith(DATA_SET) and config.revision_of.get(name, commit) != commit:
            raise UserError(
                f"The stream's saved place is in another commit. To resume, give --data.revisions {name}={commit}. "
                "For a new run, give another --run-dir."
            )
