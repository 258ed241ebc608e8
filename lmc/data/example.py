"""What a format makes of a record: spans of text or media, each trained or not."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lmc.data.media.files import Medium

REJECTED = "records left out as examples of bad answers"


class Span(NamedTuple):
    text: str = ""
    trained: bool = False
    literal: bool = False  # The text is the record's own, so a marker that is spelt out in it stays ordinary text.
    medium: Medium | None = None  # stands in place of the text, and is never trained
    expendable: bool = False  # Where an example is too long, this span loses its end first.


class Example(NamedTuple):
    """Its last run of trained spans is the answer, and all before that is the prompt."""

    spans: Sequence[Span]
    references: Sequence[str] = ()  # the answers that count as right; by default the text of its own
    question: str | None = None  # a chat's last question; None if no chat template laid it out
    start_ids: Sequence[int] | None = None  # by default the tokenizer's
    stop_ids: Sequence[int] = ()  # the tokens that end an answer, besides the tokenizer's end token
    keep_whole: bool = False  # If it is too long for a training row, leave it out rather than cut its end off.
    notes: Sequence[str] = ()  # what to count it among, such as REJECTED, which also keeps it out of every row
    unused: Sequence[str] = ()  # the fields of its record that had no say
    rejected: Any = None  # where pairs are wanted, the Example of the same prompt with a worse answer
