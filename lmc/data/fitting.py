"""Sizing rows to the data, so that no default cuts an answer off with its end marker."""

import logging
from collections.abc import Sequence

from lmc.data.encoding import TOO_LONG, TRUNCATED
from lmc.data.split_rows import SplitRows
from lmc.errors import UserError

log = logging.getLogger(__name__)

MULTIPLE = 128  # which every attention kernel and mesh can divide
LONGEST = 8192  # One stray record must not make every row too large for the devices.


def fitted_length(trained: Sequence[SplitRows], least: int) -> int:
    """The length of rows that hold each of these chats and tasks, which are laid out at the greatest length allowed."""
    for rows in trained:
        if rows.part.stream:
            raise UserError(
                f"The longest record of {rows.source.path} cannot be known, as it is a stream. "
                "Choose the length of a row with --tgt_len N. A longer record then loses its end."
            )
        lost = TRUNCATED if rows.part.kind == "chat" else TOO_LONG
        if count := rows.entry.facts["counts"].get(lost):
            raise UserError(
                f"In {rows.part.name}, {count:,} record(s) do not fit a row of {rows.width:,} tokens, the longest that "
                f"is chosen for this model. The first: {rows.entry.facts['places'][lost][0]}. Shorten or remove them, "
                "or choose the length with --tgt_len N. A longer record then loses its end."
            )
    longest = max(rows.entry.facts["longest"] for rows in trained)
    if longest <= least:
        return least
    length = min(-(-longest // MULTIPLE) * MULTIPLE, trained[0].width)
    log.info("Rows have %d tokens, to hold the longest record. --tgt_len sets another length.", length)
    return length
