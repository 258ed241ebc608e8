"""metrics.jsonl: one line for each step that has something to report."""

import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from etils import epath

from lmc.errors import TransientError
from lmc.escapes import as_json
from lmc.training.step_lines import read_lines
from lmc.weights.run_folder import RunFolder
from lmc.weights.storage import is_remote, write_file, writing

log = logging.getLogger(__name__)

UPLOAD_SECONDS = 60  # a bucket's objects cannot grow, so the whole file goes up each time, in the background


class MetricsFile:
    """Starts from the lines of `earlier` up to step `start`, since the later ones are about to be made again.

    Flush before saving a checkpoint: then every step appears once, wherever the process is killed.
    """

    def __init__(self, folder: RunFolder, start: int, earlier: epath.Path, forked: bool = False) -> None:
        self._folder = folder
        with writing(folder.metrics):
            lines = [line for line in read_lines(earlier) if line["step"] <= start]
            if forked:  # the final scores are those of the parent's best checkpoint
                lines = [{k: v for k, v in line.items() if not k.startswith(("best_", "test_"))} for line in lines]
            self._encoded = [_encode(line) for line in lines]
            write_file(folder.metrics, b"".join(self._encoded))
        self._last = lines[-1] if lines else {}
        self._uploader = ThreadPoolExecutor(1, "metrics")
        self._upload: Future[None] | None = None
        self._uploaded_at = time.monotonic()
        self._behind = False  # whether there is more here than in the bucket or on its way there

    def add(self, step: int, values: dict[str, Any]) -> None:
        """Add a line, or add to the last one if it has this step."""
        amends = step == self._last.get("step")
        if amends:
            self._encoded.pop()
        else:
            self._last = {"step": step}
        self._last |= values
        self._encoded.append(_encode(self._last))
        if is_remote(self._folder.path):
            self._behind = True
            self._upload_if_due()
        elif amends:
            self._replace(self._encoded)
        else:
            with writing(self._folder.metrics):
                self._folder.check_owner()
                with open(self._folder.metrics, "ab") as file:
                    file.write(self._encoded[-1])

    def flush(self) -> None:
        """Return once every line is stored."""
        self._await_upload()
        if self._behind:
            self._behind = False
            self._replace(self._encoded)

    def _upload_if_due(self) -> None:
        busy = self._upload is not None and not self._upload.done()
        if not busy and time.monotonic() - self._uploaded_at > UPLOAD_SECONDS:
            self._await_upload()
            self._behind, self._uploaded_at = False, time.monotonic()
            self._upload = self._uploader.submit(self._replace, list(self._encoded))

    def _await_upload(self) -> None:
        upload, self._upload = self._upload, None
        try:
            if upload:
                upload.result()
        except TransientError as error:  # no checkpoint depends on it yet
            log.warning("The metrics will be uploaded again later. %s", str(error).partition(". ")[0])
            self._behind = True

    def _replace(self, lines: list[bytes]) -> None:
        with writing(self._folder.metrics):
            self._folder.check_owner()
            write_file(self._folder.metrics, b"".join(lines))


def _encode(line: dict[str, Any]) -> bytes:
    return f"{as_json(line)}\n".encode()
