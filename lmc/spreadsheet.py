"""Tables as CSV that a spreadsheet opens safely: numbers stay numbers, and no text is taken for a formula."""

import csv
import io
import json
import math
from collections.abc import Mapping, Sequence

FORMULA_STARTS = ("=", "+", "-", "@")


def as_csv(rows: Sequence[Mapping[str, object]]) -> str:
    """A column for each key, in order of appearance. None, NaN and infinities are empty, and lists are JSON."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    writer = csv.writer(text)  # its lines end in CR LF, so it quotes a cell that holds either
    if columns:
        writer.writerow(map(_cell, columns))
        writer.writerows([_cell(row.get(name)) for name in columns] for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False)
    if value is None or isinstance(value, int | float):
        return value
    text = str(value)
    is_formula = text.startswith(("\t", "\r", "\n")) or text.lstrip().startswith(FORMULA_STARTS)
    return f"'{text}" if is_formula else text
