"""Finds what is trained in a rendered chat.

An answer is what the template adds to its own prompt for that turn, up to the end marker. Templates rewrite earlier
turns, so that prompt need not begin the whole chat. The two are lined up at the last fragment that they share.
"""

import os
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from lmc.data.records import BadRecord
from lmc.data.templates.tracing import Found, Fragment, Traced
from lmc.data.templates.turns import Turn

UNFINDABLE = "the chat template rewrites its turns, so the answers cannot be found: set data.prompt_format"
STEPS = 2  # Some templates write the first call or result unlike the later ones.
Extent = tuple[int, int]


class Answer(NamedTuple):
    stretches: list[Extent]  # that are trained
    unended: Extent | None = None  # where it has no end marker, the white space in whose place one belongs
    as_prompted: bool = True  # whether its prompt ends as the text before it does


class AnswerFinder:
    def __init__(
        self,
        turns: Sequence[Turn],
        fragments: Sequence[Fragment],
        render: Callable[[Sequence[int], bool], Traced],
        whole: Traced,
        markers: re.Pattern[str],
        end: str,
        end_token: str,
    ) -> None:
        """`render` lays out the turns with some indices, as a prompt or not. `end` is the usual end marker."""
        self._turns, self._fragments, self._render = turns, fragments, render
        self._text, self._markers, self._end, self._end_token = whole.text, markers, end, end_token
        self._found = whole.found
        self._places, self._own = defaultdict[int, list[Found]](list), defaultdict[int, list[Found]](list)
        for found in whole.found:
            if not self._places[found.number]:  # A call's name may come again, above its result.
                self._own[fragments[found.number].turn].append(found)
            self._places[found.number].append(found)

    def answers(self) -> Iterator[Answer]:
        # Rendering only the latest question and the steps just before an answer keeps a long chat's cost linear.
        question, answered = 0, list[int]()
        for index, turn in enumerate(self._turns):
            if turn.role == "user" and self._own[index]:
                question, answered = index, []
            if turn.is_trained and turn.role != "assistant":
                yield self._other_turn(index)
            elif turn.is_trained and len(answered) > STEPS:
                yield self._answer([*range(question, answered[0]), *range(answered[-STEPS], index)], index)
            elif turn.is_trained:
                yield self._answer(range(question, index), index)
            if turn.role == "assistant":
                answered.append(index)

    def _answer(self, before: Sequence[int], index: int) -> Answer:
        own = self._own[index]
        try:
            start, as_prompted = self._reach(self._render(before, True))
        except BadRecord:  # No prompt is possible, as when the assistant speaks first.
            if not own:
                raise
            start, as_prompted = own[0].start, True
        if not (own or as_prompted):
            raise BadRecord(UNFINDABLE)
        if not as_prompted and any(found.stop == start for found in self._own[index - 1]):
            start = own[0].start  # The prompt even closes the turn before differently, so it tells nothing.
        start, last = (min(start, own[0].start), own[-1].stop) if own else (start, start)
        stop, complete = len(self._text), True
        if index < len(self._turns) - 1:
            stop, complete = self._reach(self._render([*before, index], False))
        stop, unended = self._ending(last, max(stop, last), complete)
        first, after = (bisect_left(self._found, place, key=lambda found: found.start) for place in (start, stop))
        for other in (self._fragments[found.number].turn for found in self._found[first:after]):
            if other > index:
                raise BadRecord(
                    f"the chat template writes turn {other + 1} into the answer of turn {index + 1}, where it would be "
                    "trained: set data.prompt_format"
                )
        return Answer(self._without_untrained(index, start, stop), unended, as_prompted)

    def _reach(self, part: Traced) -> tuple[int, bool]:
        """How far a rendering of some turns agrees with the whole, and whether that is to its end."""
        here = there = 0
        for found in reversed(part.found):
            if places := self._places[found.number]:
                repeats = sum(other.number == found.number for other in part.found)
                here, there = found.stop, places[min(repeats, len(places)) - 1].stop
                break
        tail = part.text[here:]
        if self._text.startswith(tail, there):
            return there + len(tail), True
        size = len(os.path.commonprefix([tail, self._text[there : there + len(tail)]]))  # noqa: RUF071
        for tag in re.finditer(r"<[^<>\s]*>|\[[^\[\]\s]*\]", tail):  # Half a tag is no agreement.
            size = tag.start() if tag.start() < size < tag.end() else size
        return there + size, False

    def _ending(self, last: int, stop: int, complete: bool) -> tuple[int, Extent | None]:
        """An answer's end, given that its own words reach to `last` and its rendering to `stop`."""
        for end in filter(None, (self._end, self._end_token)):
            if (place := self._text.find(end, last, stop)) >= 0:
                return place + len(end), None
        closing = self._text[last:stop].rstrip()
        if self._end and complete and self._markers.search(closing):  # A call may have a marker of its own.
            return last + len(closing), None
        # Some templates end only the last answer with the usual marker, and some let the next header end one.
        if marker := self._markers.match(self._text, stop if closing or not complete else last):
            return marker.end(), None
        return last + len(closing), (last + len(closing), stop)

    def _without_untrained(self, index: int, start: int, stop: int) -> list[Extent]:
        if not self._turns[index].untrained:
            return [(start, stop)]
        content = [found for found in self._own[index] if self._fragments[found.number].field == "content"]
        shifts = {found.start - self._fragments[found.number].offset for found in content}
        if len(shifts) != 1:
            raise BadRecord(f"the chat template rewrites turn {index + 1}, so the parts that train cannot be found")
        shift, stretches = shifts.pop(), []
        last = content[-1].stop
        words = self._turns[index].content
        last += len(os.path.commonprefix([words[last - shift :], self._text[last:stop]]))  # noqa: RUF071
        for low, high in self._turns[index].untrained:
            stretches.append((start, min(low + shift, last)))
            start = max(start, min(high + shift, last))
        return [(low, high) for low, high in [*stretches, (start, stop)] if low < high]

    def _other_turn(self, index: int) -> Answer:
        """A turn that its record asks to train, though it is not an answer: its words, and a marker right after."""
        if not (own := self._own[index]):
            raise BadRecord(UNFINDABLE)
        marker = self._markers.match(self._text, own[-1].stop)
        return Answer([(own[0].start, marker.end() if marker else own[-1].stop)])
