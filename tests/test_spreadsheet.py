"""CSV for spreadsheets."""

import csv
import io

import pytest

from lmc.spreadsheet import as_csv


def cells(rows):
    return list(csv.reader(io.StringIO(as_csv(rows), newline="")))


@pytest.mark.parametrize("text", ["=1+1", "+1", "-2+3", "@SUM(A1)", "\t=1", "\r=1", " =1"])
def test_text_is_never_a_formula(text):
    assert cells([{text: text}]) == [[f"'{text}"], [f"'{text}"]]


def test_numbers_stay_numbers_and_cells_stay_whole():
    rows = [{"a": -1.5, "b": 'x,"y"\r=1'}, {"a": float("nan"), "c": [1, "é"]}]
    assert cells(rows) == [["a", "b", "c"], ["-1.5", 'x,"y"\r=1', ""], ["", "", '[1, "é"]']]
