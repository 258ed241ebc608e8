"""Text that is safe for its reader: no characters that a terminal takes for commands, and no NaN in JSON."""

import json
import logging
import re

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tabs and line breaks


def spelt_out(text: str) -> str:
    return CONTROLS.sub(lambda control: repr(control[0])[1:-1], text)


def as_json(value: object) -> str:
    """JSON has no NaN or infinity, so they become null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None))


class LogCleaner(logging.Handler):
    """On a logger, it cleans each record on its way to the program's own handlers."""

    def emit(self, record: logging.LogRecord) -> None:
        record.msg, record.args = spelt_out(record.getMessage()), None
        alone = logging.getLogger("lmc").handlers == [self] and not logging.root.handlers
        if alone and logging.lastResort and record.levelno >= logging.lastResort.level:
            logging.lastResort.handle(record)  # as Python would, were this handler not here
