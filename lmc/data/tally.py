"""What tokenising finds out about a split: how many records were bad, cut or left out, and where the first lie."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from lmc.data.records import BadRecord, Record
from lmc.errors import UserError

SHOWN = 5  # records behind each count whose places are kept
MOST_UNUSED = 50  # names of fields
SKIPPED = "bad records skipped"
TRUNCATED = "records truncated"
TOO_LONG = "records left out as too long"
REDUCED = "records with fewer tiles"
NO_TARGETS = "records left with nothing to train on"
IN_WINDOWS = "records scored in several windows"
T = TypeVar("T")


class Tally:
    """Allows `skip_bad` bad records, and keeps these `facts` as JSON:

    | Fact | Holds |
    |---|---|
    | `counts`, `places` | For each event, how many records met it, and the places of the first few |
    | `formats` | For each format that read a record, whether it made chats |
    | `unused` | The fields that no format read, as keys |
    | `files` | The size and time of each medium's file |
    | `longest` | The least row length that lays every record out alike |
    | `overlong`, `first_overlong` | How many records do not fit a row, and the place of the first |
    """

    def __init__(self, skip_bad: int, facts: dict[str, Any] | None = None) -> None:
        self.skip_bad, self.facts = skip_bad, {} if facts is None else facts
        self.counts: Counter[str] = Counter()
        self.places: dict[str, list[str]] = {}
        self.facts.update(counts=self.counts, places=self.places, formats={}, unused={}, files={})
        self.facts.update(longest=0, overlong=0)

    def note(self, event: str, place: str) -> None:
        self.counts[event] += 1
        if self.counts[event] <= SHOWN:
            self.places.setdefault(event, []).append(place)

    def note_format(self, name: str, made_chat: bool) -> None:
        self.facts["formats"][name] = self.facts["formats"].get(name, False) or made_chat

    def note_unused(self, fields: Iterable[str]) -> None:
        if len(self.facts["unused"]) < MOST_UNUSED:
            self.facts["unused"] |= dict.fromkeys(fields)

    def note_length(self, length: int) -> None:
        self.facts["longest"] = max(self.facts["longest"], length)

    def note_overlong(self, place: str, count: int = 1) -> None:
        self.facts["overlong"] += count
        self.facts.setdefault("first_overlong", place)

    def skip(self, fault: str) -> None:
        self.note(SKIPPED, fault)
        if self.counts[SKIPPED] > self.skip_bad:
            too_many = f"That is more than data.skip_bad ({self.skip_bad}). The first: {self.places[SKIPPED][0]}"
            advice = too_many if self.skip_bad else "Fix it, or allow N bad records with --data.skip_bad N"
            raise UserError(f"{fault}{'' if fault.endswith(('.', '?')) else '.'} {advice}")

    def add(self, later: Mapping[str, Any]) -> None:
        """Take in the facts of a later part of the same split, which has no media."""
        self.counts.update(later["counts"])
        for event, places in later["places"].items():
            self.places[event] = [*self.places.get(event, ()), *places][:SHOWN]
        for name, made_chat in later["formats"].items():
            self.note_format(name, made_chat)
        self.note_unused(later["unused"])
        self.note_length(later["longest"])
        if later["overlong"]:
            self.note_overlong(later["first_overlong"], later["overlong"])

    def converted(self, records: Iterable[Record], convert: Callable[[Record], T]) -> Iterator[T]:
        """What `convert` makes of each record that is not bad."""
        for record in records:
            self.counts["records read"] += 1
            try:
                yield convert(record)
            except BadRecord as error:
                self.skip(f"{record.where}: {error}")
            except UserError as error:
                raise UserError(f"{record.where}: {error}") from None
