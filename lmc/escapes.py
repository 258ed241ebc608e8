"""Names in data and models may hold what a terminal takes for commands. Messages spell those characters out."""

import logging
import re

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tabs and line breaks


def spelt_out(text: str) -> str:
    return CONTROLS.sub(lambda control: repr(control[0])[1:-1], text)


class LogCleaner(logging.Handler):
    """On a logger, it cleans each record on its way to the program's own handlers."""

    def emit(self, record: logging.LogRecord) -> None:
        record.msg, record.args = spelt_out(record.getMessage()), None
        alone = logging.getLogger("lmc").handlers == [self] and not logging.root.handlers
        if alone and logging.lastResort and record.levelno >= logging.lastResort.level:
            logging.lastResort.handle(record)  # as Python would, were this handler not here
