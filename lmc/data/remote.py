"""Listing and reading files at gs://, s3:// and hf:// addresses. A fault that may pass is retried."""

import io
import logging
import random
import re
import time
from collections.abc import Callable, Mapping
from typing import IO, Any, NamedTuple, TypeVar

from lmc.config.addresses import is_pattern, refuse_secrets
from lmc.errors import TransientError, UserError, import_extra

log = logging.getLogger(__name__)

T = TypeVar("T")
PATIENCE = 120.0  # seconds for which one request is tried again
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 15.0
FIRST_BLOCK, BLOCK = 2**18, 2**24  # bytes in one request of a file that is read in order
# Hashes of the contents come first, as they survive a copy.
VERSION_TAGS = ("ETag", "md5Hash", "crc32c", "generation", "blob_id", "xet_hash")


class Store(NamedTuple):
    library: str
    extra: str
    log_in: str


STORES = {
    "gs": Store("gcsfs", "gcs", "Log in with: gcloud auth application-default login"),
    "s3": Store("s3fs", "s3", "Set AWS_PROFILE or AWS_ACCESS_KEY_ID, or for a public bucket FSSPEC_S3_ANON=true"),
    "hf": Store("huggingface_hub", "hf", "Log in with: hf auth login"),
}


class NotFound(UserError):
    """The store answered, and has nothing at an address."""


class RemoteFile(NamedTuple):
    address: str
    size: int
    version: str  # changes whenever the contents do
    pinned: str | None = None  # an address at which the contents cannot change, as in a commit on the hub

    def __str__(self) -> str:
        return self.address

    @property
    def name(self) -> str:
        return self.address.rpartition("/")[2]

    def is_dir(self) -> bool:
        return False


def filesystem(address: str) -> Any:
    """The fsspec filesystem of an address, which takes its endpoint and credentials from the environment."""
    refuse_secrets(address)
    scheme = address.partition("://")[0]
    if scheme not in STORES:
        raise UserError(f"Cannot read {address}: an address starts with gs://, s3:// or hf://. Download it first")
    import_extra(STORES[scheme].library, STORES[scheme].extra)
    import fsspec  # slow to import, and local data does not need it

    # A remembered listing would hide a change. On the hub only commits are listed, and requests are rationed.
    return fsspec.filesystem(scheme, use_listings_cache=scheme == "hf")


def retried(address: str, request: Callable[[], T], verb: str = "read") -> T:
    """The result of a request that does no harm if repeated. A lasting outage is a `TransientError`."""
    deadline, pause = time.monotonic() + PATIENCE, FIRST_PAUSE
    while True:
        try:
            return request()
        except (UserError, TransientError, MemoryError):
            raise
        except Exception as error:  # Each store's library has its own types of error.
            cause = re.sub(r"\?\S+", "", str(error).strip().partition("\n")[0]) or type(error).__name__  # no signature
            _raise_if_lasting(error, address, f"Cannot {verb} {address}", cause)
        if time.monotonic() + pause > deadline:
            raise TransientError(f"Cannot {verb} {address}: {cause}. Run the command again once the store answers.")
        log.warning("Cannot %s %s (%s); trying again", verb, address, cause)
        time.sleep(pause * random.uniform(0.5, 1))  # so that hosts do not all come back at once
        pause = min(2 * pause, LONGEST_PAUSE)


def _raise_if_lasting(error: Exception, address: str, failure: str, cause: str) -> None:
    status = _http_status(error) or _http_status(error.__cause__)
    if status in (408, 429) or status >= 500:
        return
    if isinstance(error, FileNotFoundError) or status == 404:
        raise NotFound(f"{failure}: there is no such file or folder, or it is private") from None
    refused = isinstance(error, PermissionError) or status in (401, 403) or cause.startswith("Forbidden")
    if refused or "Credential" in type(error).__name__:
        raise UserError(f"{failure}: access is denied ({cause}). {STORES[address.partition(':')[0]].log_in}") from None
    misnamed = isinstance(error, ValueError | NotImplementedError) or "Validation" in type(error).__name__
    if misnamed or status == 400:
        raise UserError(f"{failure}: {cause}") from None


def _http_status(error: BaseException | None) -> int:
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore's
        return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
    status = getattr(response, "status_code", None) or getattr(error, "code", None)
    return status if isinstance(status, int) else 0


def fixed_part(pattern: str) -> str:
    """The folder in which a pattern's first wildcard stands."""
    return re.split(r"[*?[]", pattern)[0].rpartition("/")[0]


def list_files(address: str) -> list[RemoteFile]:
    """A file itself, the files below a folder or those that a pattern matches, in name order. Never empty."""
    from fsspec.utils import glob_translate

    store, pattern = filesystem(address), is_pattern(address)
    root = fixed_part(address) if pattern else address.rstrip("/")
    if "://" not in root:
        raise UserError(f"{address} must name a bucket or repository before any wildcard")
    rest = address[len(root) + 1 :]

    def listing() -> list[RemoteFile]:
        pinned = _at_commit(store, root)
        own = store.info(pinned or root)
        # fsspec's own `glob` and `walk` pass over a folder that they fail to list.
        if own["type"] == "file":
            found = [own]
        elif pattern and not re.search(r"/|\*\*", rest):
            found = store.ls(pinned or root, detail=True)
        else:
            found = store.find(pinned or root, detail=True).values()
        files = [facts for facts in found if facts["type"] == "file" and not facts["name"].endswith("/")]
        ends = [facts["name"].removeprefix(own["name"].rstrip("/")) for facts in files]
        pairs = zip(ends, files, strict=True)
        return [RemoteFile(root + end, facts["size"], _version(facts), pinned and pinned + end) for end, facts in pairs]

    files = sorted(retried(address, listing))
    if pattern:
        matches = re.compile(glob_translate(rest)).match
        files = [file for file in files if matches(file.address[len(root) + 1 :])]
    if not files:
        raise NotFound(f"No file matches {address}" if pattern else f"The folder {address} has no files")
    return files


def _at_commit(store: Any, address: str) -> str | None:
    """An address in a repository on the hub, with the commit in place of any branch."""
    if not address.startswith("hf://") or address.startswith("hf://buckets/"):
        return None
    place, hub = store.resolve_path(address), import_extra("huggingface_hub", "hf")
    commit = hub.HfApi(store.endpoint).repo_info(place.repo_id, repo_type=place.repo_type, revision=place.revision).sha
    kind = "" if place.repo_type == "model" else f"{place.repo_type}s/"
    return f"hf://{kind}{place.repo_id}@{commit}/{place.path_in_repo}".rstrip("/")


def _version(facts: Mapping[str, Any]) -> str:
    return next((str(facts[tag]).strip('"') for tag in VERSION_TAGS if facts.get(tag)), "")


def read_range(file: RemoteFile, start: int, stop: int) -> bytes:
    """`contents[start:stop]` of the file as it was when listed. Threads may call this at once."""
    store, stop = filesystem(file.address), min(stop, file.size)

    def check_unchanged() -> None:
        store.invalidate_cache(file.address)
        facts = store.info(file.address)
        if (facts["size"], _version(facts)) != (file.size, file.version):
            raise UserError(f"{file.address} changed while it was being read. Run the command again when it is final")

    def request() -> bytes:
        if file.pinned:
            with store.open(file.pinned, cache_type="none") as opened:  # Its `cat_file` would read ahead.
                opened.seek(start)
                data: bytes = opened.read(stop - start)
        else:
            try:
                data = store.cat_file(file.address, start=start, end=stop)
            finally:  # A file that has shrunk fails to give the range.
                check_unchanged()
        if len(data) != stop - start:
            raise ConnectionError(f"{len(data):,} of {stop - start:,} bytes came")
        return data

    return retried(file.address, request) if start < stop else b""


class _Blocks(io.RawIOBase):
    """Requests grow while reading goes on in order, so a look at a file's start or index fetches little."""

    def __init__(self, file: RemoteFile) -> None:
        self.file, self.position, self.start, self.block = file, 0, 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.file.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        end = self.start + len(self.block)
        if not self.start <= self.position < end:
            ahead = min(4 * len(self.block), BLOCK) if self.position == end else 0
            self.block = read_range(self.file, self.position, self.position + max(len(buffer), ahead, FIRST_BLOCK))
            self.start = self.position
        piece = memoryview(self.block)[self.position - self.start :][: len(buffer)]
        buffer[: len(piece)] = piece
        self.position += len(piece)
        return len(piece)


def open_file(file: RemoteFile) -> IO[bytes]:
    """A file to read and seek in, which holds one block at a time."""
    return io.BufferedReader(_Blocks(file))
