"""The corpus tool, against a server on loopback."""

import io
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from lmc.data.sources.corpora import LM1B
from tests.data.samples import opened, prose, stream_of, write
from tools import prepare_data

SPLITS = {split: prose(9, seed).encode() for seed, split in enumerate(["train", "valid", "test"])}
MEMBERS = {
    "wt103": {f"wikitext-103/wiki.{split}.tokens": text for split, text in SPLITS.items()},
    "wt2": {f"wikitext-2/wiki.{split}.tokens": text for split, text in SPLITS.items()},
    "ptb": {f"./simple-examples/data/ptb.{split}.txt": text for split, text in SPLITS.items()}
    | {"./simple-examples/data/ptb.char.train.txt": b"a b c"},
    "enwik8": {"enwik8": prose().encode()},
    "text8": {"text8": b" one two three" * 20},
    "lm1b": {
        f"{LM1B}/training-monolingual.tokenized.shuffled/news.en-00001-of-00100": SPLITS["train"],
        f"{LM1B}/training-monolingual.tokenized.shuffled/news.en-00002-of-00100": SPLITS["test"],
        f"{LM1B}/heldout-monolingual.tokenized.shuffled/news.en.heldout-00000-of-00050": SPLITS["valid"],
    },
}
VOCABULARY = b"<S> 1\n<UNK> 1\nthe 1\ncat 1\n"


def archive(name, members):
    content = io.BytesIO()
    if name in ("ptb", "lm1b"):
        with tarfile.open(fileobj=content, mode="w:gz") as tar:
            for member, data in members.items():
                info = tarfile.TarInfo(member)
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))
    else:
        with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as zipped:
            for member, data in members.items():
                zipped.writestr(member, data)
    return content.getvalue()


@pytest.fixture
def fetch(monkeypatch):
    """Runs the tool on a server that gives `content`, and claims that it has `extra` more bytes."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    served = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            content, extra = served[self.path]
            self.send_response(404 if content is None else 200)
            self.send_header("Content-Length", len(content or b"") + extra)
            self.end_headers()
            self.wfile.write(content or b"")

        def log_message(self, *arguments):
            pass

    def run(name, folder, content, extra=0):
        served.update({"/archive": (content, extra), "/words": (VOCABULARY, 0)})
        address = f"http://127.0.0.1:{server.server_port}"
        return prepare_data.main([name, str(folder), f"--source={address}/archive", f"--vocabulary={address}/words"])

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield run
        server.shutdown()


@pytest.mark.parametrize("name", MEMBERS)
def test_a_prepared_corpus_reads_like_the_unpacked_download(tmp_path, fetch, name):
    assert fetch(name, tmp_path / "prepared", archive(name, MEMBERS[name])) == 0
    listing = {"train.txt"} if name != "lm1b" else {LM1B, "1b_word_vocab.txt"}
    assert {path.name for path in (tmp_path / "prepared").iterdir()} == listing | {"valid.txt", "test.txt"}
    for member, content in (MEMBERS[name] | {"1b_word_vocab.txt": VOCABULARY}).items():
        write(tmp_path / "unpacked" / member, content)
    prepared, unpacked = opened(tmp_path / "prepared", name), opened(tmp_path / "unpacked", name)
    assert prepared.fingerprint == unpacked.fingerprint
    assert all(stream_of(prepared, split) == stream_of(unpacked, split) for split in SPLITS)


@pytest.mark.parametrize(
    ("content", "extra", "message"),
    [
        (None, 0, "404"),
        (archive("ptb", MEMBERS["ptb"]), 5, "ended 5 bytes early"),
        (archive("ptb", MEMBERS["ptb"])[:300], 0, "damaged"),
        (b"<html>Moved</html>", 0, "no archive"),
        (archive("ptb", {"ptb.train.txt": b"a"}), 0, "has no ptb.test.txt"),
    ],
    ids=["missing", "interrupted", "cut", "page", "other"],
)
def test_a_failure_is_explained_and_leaves_nothing(tmp_path, fetch, capsys, content, extra, message):
    assert fetch("ptb", tmp_path, content, extra) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten_or_written_outside_the_folder(tmp_path):
    members = {f"../../ptb.{split}.txt": text for split, text in SPLITS.items()}
    source, folder = write(tmp_path / "ptb.tgz", archive("ptb", members)), tmp_path / "a" / "b"
    assert prepare_data.main(["ptb", str(folder), f"--source={source}"]) == 0
    assert {path.parent for path in tmp_path.rglob("*.txt")} == {folder}
    write(folder / "valid.txt", "mine")
    assert prepare_data.main(["ptb", str(folder), f"--source={source}"]) == 2
    assert (folder / "valid.txt").read_text() == "mine"
