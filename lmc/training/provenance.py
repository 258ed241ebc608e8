"""starts.jsonl: the code, packages, devices and command of each time that a run was started or resumed.

It holds nothing from the environment, and no address of a package or a git remote.
"""

import platform
import re
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from etils import epath

from lmc.training.step_lines import read_lines, write_lines

FILE = "starts.jsonl"
CHECKOUT = Path(__file__).parents[2]
# In an address, what stands before the host and after the path; and a hub token anywhere.
SECRETS = re.compile(r"(?<=://)[^/\s]*(?=@)|(?<=://)[^/\s@]*:\S*(?=@)|(?<=\?)[\w-]+=\S*|\bhf_[A-Za-z0-9]{30,}")


def record_start(folder: epath.Path, step: int, words: Sequence[str] | None, devices: Sequence[Any]) -> None:
    """`words` is the command line. A Python program has none, since its arguments are not lmc's to keep."""
    line = {
        "step": step,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": words and [SECRETS.sub("***", word) for word in words],
        "version": lmc_version(),
        **_git_state(),
        "python": platform.python_version(),
        "device": devices[0].device_kind,
        "devices": len(devices),
        "processes": len({device.process_index for device in devices}),
        "packages": _packages(),
    }
    write_lines(folder / FILE, [*read_starts(folder), line])


def lmc_version() -> str | None:
    with suppress(metadata.PackageNotFoundError):  # a checkout runs without being installed
        return metadata.version("lmc")
    return None


def read_starts(folder: epath.Path) -> list[dict[str, Any]]:
    return read_lines(folder / FILE)


def _git_state() -> dict[str, Any]:
    """Git would also answer for an installed lmc that merely lies inside some other project's checkout."""

    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(CHECKOUT), *words]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()

    if (CHECKOUT / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            return {"commit": git("rev-parse", "HEAD"), "dirty": bool(git("status", "--porcelain", "--", "lmc"))}
    return {"commit": None, "dirty": None}


def _packages() -> dict[str, str]:
    """From the names of their folders, which spares every start the parsing of all their metadata."""
    folders = [folder for place in reversed(sys.path) for folder in Path(place).glob("*-*.dist-info")]
    found = {folder.stem.partition("-")[0].lower(): folder.stem.partition("-")[2] for folder in folders}
    return dict(sorted(found.items()))
