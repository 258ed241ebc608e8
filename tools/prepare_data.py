"""Download a corpus of Transformer-XL, and lay it out as `lmc train --dataset NAME --data-path FOLDER` reads it.

python tools/prepare_data.py wt103 data/wikitext-103
"""

import argparse
import http.client
import shlex
import shutil
import sys
import tarfile
import tempfile
import urllib.request
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import IO

from lmc.data.sources.corpora import LM1B, LM1B_HELD_OUT, LM1B_TRAIN, LM1B_VOCABULARY, ORIGINALS, raw_split
from lmc.data.sources.splits import SPLIT_NAMES
from lmc.errors import UserError

ADDRESSES = {
    "wt103": "https://wikitext.smerity.com/wikitext-103-v1.zip",
    "wt2": "https://wikitext.smerity.com/wikitext-2-v1.zip",
    "ptb": "https://www.fit.vutbr.cz/~imikolov/rnnlm/simple-examples.tgz",
    "enwik8": "https://mattmahoney.net/dc/enwik8.zip",
    "text8": "https://mattmahoney.net/dc/text8.zip",
    "lm1b": f"https://www.statmt.org/lm-benchmark/{LM1B}.tar.gz",
}
VOCABULARY_ADDRESS = f"https://github.com/rafaljozefowicz/lm/raw/master/{LM1B_VOCABULARY}"
NUMBERS = ["\n" if byte == 10 else f"{byte} " for byte in range(256)]


def fetch(source: str, target: Path, flag: str) -> Path:
    """A local file as it is, or else the download of an address."""
    if not source.startswith(("http://", "https://")):
        if not Path(source).is_file():
            raise UserError(f"{flag}: {source} is neither a file nor an http(s) address")
        return Path(source)
    print(f"Downloading {source}", file=sys.stderr)
    request = urllib.request.Request(source, headers={"User-Agent": "lmc"})
    try:
        with urllib.request.urlopen(request, timeout=60) as reply, target.open("wb") as file:
            shutil.copyfileobj(reply, file)
            if reply.length:
                raise OSError(f"it ended {reply.length:,} bytes early")
    except (OSError, http.client.HTTPException) as error:
        raise UserError(f"Cannot download {source}: {error}. Try again, or give {flag} a mirror or a file") from None
    return target


def members(archive: Path) -> Iterator[tuple[str, IO[bytes]]]:
    """The regular files of a zip or tar archive."""
    if zipfile.is_zipfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            yield from ((item.filename, zipped.open(item)) for item in zipped.infolist() if not item.is_dir())
        return
    with tarfile.open(archive) as tar:
        yield from ((item.name, file) for item in tar if item.isfile() and (file := tar.extractfile(item)))


def wanted(name: str) -> dict[str, str]:
    """Where the members that match each pattern go. A place that ends in / keeps the member's own base name."""
    if name == "lm1b":
        return {f"*{LM1B_TRAIN}": f"{LM1B}/{PurePosixPath(LM1B_TRAIN).parent}/", f"*{LM1B_HELD_OUT}": "valid.txt"}
    if name in ORIGINALS:
        return {"*" + ORIGINALS[name][0].format(split): f"{split}.txt" for split in SPLIT_NAMES}
    return {name: name}


def unpack(name: str, archive: Path, folder: Path) -> None:
    """Copy the corpus's members out. No folder name comes from the archive, so nothing lands outside `folder`."""
    places, missing = wanted(name), set(wanted(name))
    try:
        for member, file in members(archive):
            base = PurePosixPath(member).name
            if not base.startswith(".") and (pattern := next((p for p in places if fnmatch(member, p)), None)):
                target = folder / places[pattern] / (base if places[pattern].endswith("/") else "")
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("wb") as out:
                    shutil.copyfileobj(file, out)
                missing.discard(pattern)
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error) as error:
        raise UserError(f"The {name} archive is damaged, or no archive: {str(error).splitlines()[0]}") from None
    if missing:
        raise UserError(f"This is not the {name} archive: it has no {min(missing).lstrip('*')}")


def spell_out(name: str, folder: Path) -> None:
    """Replace the raw enwik8 or text8 by its three splits, with a space after each symbol."""
    for split in SPLIT_NAMES:
        with (folder / f"{split}.txt").open("w", encoding="utf-8", errors="surrogateescape", newline="") as out:
            for text in raw_split(name, folder / name, split):
                if name == "enwik8":
                    out.write("".join(map(NUMBERS.__getitem__, text.encode(errors="surrogateescape"))))
                else:
                    out.write(" ".join(text.replace(" ", "_")) + " ")
    (folder / name).unlink()


def prepare(name: str, folder: Path, source: str, vocabulary: str) -> None:
    """Everything is made in a scratch folder and then moved, so that a failure leaves no half corpus behind."""
    made = [f"{split}.txt" for split in SPLIT_NAMES] + [LM1B, LM1B_VOCABULARY] * (name == "lm1b")
    if present := [item for item in made if (folder / item).exists()]:
        raise UserError(f"{folder} already has {', '.join(present)}. Use them, remove them, or choose another folder")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".download-") as temporary:
        scratch = Path(temporary)
        if name == "lm1b":
            shutil.copyfile(fetch(vocabulary, scratch / "words", "--vocabulary"), scratch / LM1B_VOCABULARY)
        unpack(name, fetch(source, scratch / "archive", "--source"), scratch)
        if name == "lm1b":
            shutil.copyfile(scratch / "valid.txt", scratch / "test.txt")
        elif name not in ORIGINALS:
            spell_out(name, scratch)
        for item in made:
            if (scratch / item).exists():
                (scratch / item).rename(folder / item)


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=ADDRESSES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--source", help="the archive's address or a local copy; default its publisher's address")
    parser.add_argument("--vocabulary", default=VOCABULARY_ADDRESS, help=f"the same for lm1b's {LM1B_VOCABULARY}")
    args = parser.parse_args(argv)
    try:
        prepare(args.name, args.folder, args.source or ADDRESSES[args.name], args.vocabulary)
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    print(f"Ready: lmc train --dataset {args.name} --data-path {shlex.quote(str(args.folder))}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
