"""Files as people save them, and files that are broken."""

import bz2
import csv
import gzip
import io
import json
import lzma
import math
import random

import pytest
from xopen import xopen

from lmc.data import files, records
from lmc.data.records import BadRecord
from lmc.data.sources import readers, tables
from lmc.data.sources.readers import read_records
from lmc.errors import UserError
from tests.data.samples import counts, opened, prose, write

RECORDS = [{"text": 'a "naïve"; one,\n\nin two lines', "id": "007"}, {"text": "東京 😀\u2028]}", "id": "NA"}] * 3


def table(delimiter):
    writer = csv.DictWriter(out := io.StringIO(), ["text", "id"], delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(RECORDS)
    return out.getvalue()


FORMS = {
    "lines.jsonl": "\n\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS),
    "lines.json": "".join(json.dumps(record) + " \n" for record in RECORDS),
    "list.JSON": json.dumps(RECORDS),
    "indented.json": "\n" + json.dumps(RECORDS, indent=2, ensure_ascii=False) + "\n",
    "objects.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "commas.CSV": table(",") + ",\n\n",
    "semicolons.csv": table(";"),
    "hinted.csv": "sep=|\n" + table("|"),
    "spaced.csv": table("|").replace("|", ", "),
    "tabs.tsv": table("\t"),
}
SAVED = {
    "utf-8": str.encode,
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


def values(path):
    return [record.fields for record in read_records(path)]


@pytest.mark.parametrize("name", FORMS)
def test_records_read_the_same_however_they_are_saved_or_chunked(tmp_path, monkeypatch, name):
    for chunk in (13, 23, 2**20):
        monkeypatch.setattr(files, "CHUNK", chunk)
        for how, save in SAVED.items():
            assert values(write(tmp_path / (name + ".gz" * (how == "gzip")), save(FORMS[name]))) == RECORDS, how


def test_text_reads_the_same_however_it_is_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CHUNK", 7)
    paths = [write(tmp_path / f"{how}.txt", save(prose(20))) for how, save in SAVED.items()]
    assert len({opened(path, tokenizer="char").fingerprint for path in paths}) == 1


def test_a_compressed_file_reads_like_a_plain_one_whatever_its_name(tmp_path):
    content = FORMS["tabs.tsv"].encode()
    with xopen(tmp_path / "a.tsv.zst", "wb", threads=0) as file:
        file.write(content)
    assert values(tmp_path / "a.tsv.zst") == RECORDS
    for ending, pack in ((".bz2", bz2.compress), (".XZ", lzma.compress), ("", lzma.compress), (".gz", bytes)):
        joined = pack(content[:30]) + pack(content[30:])
        assert values(write(tmp_path / f"a.tsv{ending}", joined)) == RECORDS, ending


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("café au lait", "cp1252"),
        ("1,naïve résumé", "cp1252"),
        ("Привет, как дела сегодня", "cp1251"),
        ("Zażółć gęślą jaźń, proszę pana", "cp1250"),
        ("今天天气很好。我们去公园散步。", "gbk"),
    ],
)
def test_text_in_a_code_page_is_read_and_named(tmp_path, monkeypatch, text, encoding):
    monkeypatch.setattr(files, "CHUNK", 64)
    monkeypatch.setattr("lmc.charsets.log.warning", lambda *words: named.append(words[1]))
    text, named = "plain\n" * 50 + text + "\n", []
    path = write(tmp_path / "a.txt", text.encode(encoding))
    assert "".join(files.read_text(path)) == text and named == [str(path)]


@pytest.mark.parametrize("order", [1, -1])
def test_utf_8_with_a_damaged_byte_is_never_taken_for_a_code_page(tmp_path, monkeypatch, order):
    monkeypatch.setattr(files, "CHUNK", 64)
    lines = [b"caf\xe9 au lait\n" * 3, b"plain\n" * 5000, "naïve\n".encode()][::order]
    with pytest.raises(UserError, match="byte 0xe9 is not valid UTF-8"):
        list(files.read_text(write(tmp_path / "a.txt", b"".join(lines))))


@pytest.mark.parametrize(
    ("name", "content", "first"),
    [
        ("a.csv", "text;Preis, netto\none two;1,5\nlast;2,5\n", "one two"),
        ("a.csv", "id,text\n1,one two,\n2,last,\n", "one two"),
        ("a.csv", "My export,\nid,text\n1,one two\n2,last\n", "one two"),
        ("a.csv", "# Exported: today\n\nid;text\n1;one, two\n2;last\n", "one, two"),
        ("a.csv", "Our best reviews\n\ntext\none two\nlast\n", "one two"),
        ("a.csv", "id,text,note\n1,one two\n2,last,x\n", "one two"),
        ("a.csv", "text,\none two,a note\nlast,\n", "one two"),
        ("a.csv", ",text\n0,one two\n1,last\n", "one two"),
        ("a.csv", "text\nHello, world; hello\nlast\n", "Hello, world; hello"),
        ("a.tsv", 'text\n"Hello," she said\nlast\n', '"Hello," she said'),
        ("a.tsv", 'text\tid\n"Never closed\t1\nlast\t2\n', '"Never closed'),
    ],
)
def test_tables_as_people_save_them(tmp_path, name, content, first):
    assert [fields["text"] for fields in values(write(tmp_path / name, content))] == [first, "last"]


def test_a_lone_column_may_have_a_name_of_several_words(tmp_path):
    path = write(tmp_path / "a.csv", 'Review text\n"a\tb,\nc"\ngood\nvery good\n')
    assert values(path) == [{"Review text": text} for text in ("a\tb,\nc", "good", "very good")]


def test_the_header_of_a_table_of_questions_may_have_capitals(tmp_path):
    rows = "".join(f"Is it {number}?,yes\n" for number in range(20))
    paths = [
        write(tmp_path / f"{n}.csv", top + rows) for n, top in enumerate(["question,answer\n", "Question,ANSWER\n"])
    ]
    assert len({opened(path, "chat", length=128).fingerprint for path in paths}) == 1


def test_records_under_another_ending_are_read_as_records(tmp_path):
    lines = prose(30).splitlines()
    listed = [{"id": str(number), "text": line} for number, line in enumerate(lines)]
    clean = opened(write(tmp_path / "a.jsonl", listed)).fingerprint
    tabs = "id\ttext\r\n" + "".join(f"{fields['id']}\t{fields['text']}\r\n" for fields in listed)
    saved = dict.fromkeys(["a.jsonl.txt", "a.jsonlines", "a.jsonl.1", "a", "a.txt"], listed)
    for name, content in (saved | {"list.txt": json.dumps(listed, indent=1), "b.txt": tabs.encode("utf-16")}).items():
        assert opened(write(tmp_path / name, content)).fingerprint == clean, name
    for name in ("a.jsonl.txt", "b.txt"):
        assert opened(tmp_path / name, raw_text=True).parts("train")[0].kind == "text"
    for start in ('{"title": "A"}\nOnce', "text, and more\n", "HAMLET\tTo be\n", "[1] A note\n"):
        assert opened(write(tmp_path / "c.txt", start + prose(30))).parts("train")[0].kind == "text"


def test_a_damaged_list_gives_what_json_gives_or_a_clear_error(tmp_path, monkeypatch):
    rng, sound = random.Random(0), json.dumps([{"a": [1.5, True, None, "x\\\n"]}, {"b": {"c": -20}}] * 2, indent=1)
    for _ in range(300):
        monkeypatch.setattr(files, "CHUNK", rng.randint(4, 40))
        at = rng.randrange(1, len(sound))
        text = sound[:at] + rng.choice(["", *'[]{}",: 1']) + sound[at + rng.choice([0, 1, 9, 999]) :]
        try:
            expected = json.loads(text)
        except ValueError:
            expected = None
        try:
            assert values(write(tmp_path / "a.json", text)) == expected
        except BadRecord:
            assert expected is None or not all(isinstance(item, dict) for item in expected)
        except UserError as error:
            assert expected is None and "a.json, line" in str(error)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"\n', "line 3: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n"b"\n', "line 2: a record must be a JSON object"),
        ("a.jsonl", '{"text": 7}\n', "line 1: the field 'text' must be text, not 7"),
        ("a.jsonl", '{"text": "\\ud83d"}\n', "line 1: the field 'text' is not valid Unicode"),
        ("a.jsonl", '{"text": ' + "[" * 10**5, "line 1: .*nests too deeply"),
        ("a.json", "[" * 10**5, "line 1: .*nests too deeply"),
        ("a.json", '[{"text": "a"},\n{"text": null}]', r"line 2 \(record 2\): the field 'text' must be text, not null"),
        ("a.json", '[{"text": "a"},\n', "the list is cut short"),
        ("a.csv", "text,id\na,1\nb,2,3\n", "line 3: 3 values stand under a header of 2"),
        ("a.csv", 'text\na\n"b\nc\n', "line 3: not valid CSV"),
        ("a.tsv", 'text\tlabel\n"Go\t1\nstay\t2\nnow"\t3\n', "line 2: a quote opens a value .* up to line 4"),
        ("a.tsv", 'text\n"Go\nnow"\n', "line 2: a quote opens a value .* up to line 3"),
        ("a.csv", "text,text\na,b\n", "names a column twice"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99, mtime=0)[:-9], "Cannot read"),
        ("a.csv", b"text\nna\xc3\xafve caf\xe9\n", "byte 0xe9.*save it as UTF-8"),
        ("a.jsonl.xz", lzma.compress(b'{"text": "a"}\n' * 99)[:-30] + bytes(30), "Cannot read"),
        ("a.csv", "id,text\n1,a\n2\n", "line 3: there is no field 'text'"),
        ("a.rtf", r"{\rtf1 a}", "Save it as plain text"),
        ("a.parquet", "text", "Cannot read .* as Parquet"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_fault_is_named_by_file_and_line(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message) as raised:
        opened(write(tmp_path / f"train.{name}", content))
    assert name in str(raised.value)


def test_deep_nesting_is_read_and_the_last_of_a_repeated_key_counts(tmp_path):
    deep = '{"text": "a", "b": ' + "[" * 500 + "]" * 500 + ', "text": "%d"}\n'
    data = opened(write(tmp_path / "a.jsonl", "".join(deep % number for number in range(20))), tokenizer="char")
    assert sorted(int(record.fields["text"]) for name in data.splits for record in data.parts(name)[0].read()) == [
        *range(20)
    ]


def test_a_list_is_read_in_chunks_whatever_the_size_of_its_records(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CHUNK", 1000)
    listed = [{"text": "a" * size} for size in [99] * 2000 + [300_000, 5]]
    read = list(read_records(write(tmp_path / "a.json", json.dumps(listed, indent=1))))
    assert [record.fields for record in read] == listed
    assert all(record.where.endswith(f"line {3 * n + 2} (record {n + 1})") for n, record in enumerate(read))


def test_a_list_may_hold_what_python_writes_and_names_the_line_of_each_record(tmp_path):
    path = write(tmp_path / "a.json", '[\n {"a": NaN,\n "b": 1},\n\n {"a": 123456789012345678901234567890}\n]')
    first, second = read_records(path)
    assert math.isnan(first.fields["a"]) and second.fields["a"] == 123456789012345678901234567890
    assert (first.where, second.where) == (f"{path}, line 2 (record 1)", f"{path}, line 5 (record 2)")


@pytest.mark.parametrize("start", ['{"text": "', '[{"text": "', "text\n"])
def test_an_oversized_record_is_refused_before_its_end_is_read(tmp_path, monkeypatch, start):
    monkeypatch.setattr(files, "CHUNK", 64)
    for module in (files, readers, tables):
        monkeypatch.setattr(module, "MAX_RECORD", 1000)
    limit = csv.field_size_limit()
    path = write(tmp_path / ("a.csv" if start == "text\n" else "a.json"), start.encode() + b"a" * 20_000 + b"\xff")
    with pytest.raises(UserError, match="1,000 characters at most"):
        values(path)
    csv.field_size_limit(limit)


@pytest.mark.parametrize("row", ['"' + "a\n" * 600, '"a\n",' * 300], ids=["one value", "many"])
def test_the_limit_holds_for_a_row_of_many_lines(tmp_path, monkeypatch, row):
    for module in (files, readers, tables):
        monkeypatch.setattr(module, "MAX_RECORD", 1000)
    limit, sound = csv.field_size_limit(), "text\n" + ('"' + "a\n" * 400 + '"\n') * 3
    assert len(values(write(tmp_path / "a.csv", sound))) == 3
    with pytest.raises(UserError, match="line 1205: a record may have 1,000 characters at most"):
        values(write(tmp_path / "a.csv", sound + row))
    csv.field_size_limit(limit)


def test_a_huge_name_is_not_quoted_whole(tmp_path):
    with pytest.raises(UserError, match="line 1: there is no field 'text'") as raised:
        opened(write(tmp_path / "a.jsonl", [{"a" * 10**5: "b"}]))
    assert len(str(raised.value)) < 1000


def test_oversized_parquet_rows_are_refused(tmp_path, monkeypatch):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.table({"text": ["ab"] * 9 + ["c" * 2000]}), path := tmp_path / "a.parquet", 5)
    monkeypatch.setattr(records, "MAX_RECORD", 1000)
    with pytest.raises(UserError, match=r"row 10: the field 'text' may have 1,000 characters at most"):
        opened(path)
    monkeypatch.setattr(readers, "MAX_ROW", 300)
    with pytest.raises(UserError, match="the limit is 300"):
        next(read_records(path))


def test_an_endless_word_is_refused(tmp_path):
    with pytest.raises(UserError, match="a word of over 65,536 characters"):
        opened(write(tmp_path / "train.txt", "a" * 3 * files.CHUNK), "wt103")


def test_skipping_is_opt_in_counted_and_capped(tmp_path):
    lines = [json.dumps({"text": line}) for line in prose(30).splitlines()]
    clean = opened(write(tmp_path / "clean/train.jsonl", "\n".join(lines)).parent)
    lines[3:3] = ["oops", "{}"]
    for name in ("first", "copy"):
        path = write(tmp_path / name / "train.jsonl", "\n".join(lines))
        data = opened(path, skip_bad=2)
        assert counts(data)["bad records skipped"] == 2
        assert f"{path}, line 5: there is no field 'text'" in "\n".join(data.describe())
    with pytest.raises(UserError, match=r"line 5: .*data\.skip_bad \(1\)\. The first: .*line 4"):
        opened(path, skip_bad=1)
    with pytest.raises(UserError, match=r"line 4: not valid JSON.*--data\.skip_bad N"):
        opened(path)
    assert counts(data)["records read"] == counts(clean)["records read"] + 2
