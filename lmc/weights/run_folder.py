"""A run's folder: what it holds, and who may write to it."""

import fcntl
import logging
import os
import time
import uuid
from contextlib import suppress
from typing import IO, Self

from etils import epath
from pydantic import TypeAdapter, ValidationError

from lmc.config import Config
from lmc.config.files import dump_config, parse_saved_config
from lmc.data.tokenizers import Tokenizer
from lmc.errors import RunError, UserError
from lmc.model.parameters import Params
from lmc.parallel import hosts
from lmc.weights.checkpoints import write_params
from lmc.weights.inherited import Inherited
from lmc.weights.run_status import FAILURE, LOCK, note_failure, saved_steps
from lmc.weights.source import Files, Source
from lmc.weights.storage import exists, free_name, is_remote, link_or_copy, locate, reading, write_file, writing

log = logging.getLogger(__name__)

# All that a run writes. The folder may also hold the user's own files, which are never touched.
CONTENTS = (
    "checkpoints",
    "tokenizer",
    "kept-base",
    "kept-reference",
    "kept-teacher",
    "inherited.json",
    "parent.yaml",
    "history.jsonl",
    "starts.jsonl",
    "metrics.jsonl",
    "curves.png",
    "kernels.json",
    "tensorboard",
    "profile",
    "wandb_id",
    "answers",
)
SHARING_SECONDS = 90  # NFS may remember for a minute that a file was missing


class RunFolder:
    """To write, all hosts enter it as a context and call `begin`. Reading needs neither.

    On a disk the writer holds a lock, which dies with its process. Without locks, as in a bucket, a live run looks
    like a preempted one. So the newer run takes the folder over, and the older one stops at its next write.
    """

    def __init__(self, name: epath.PathLike) -> None:
        self.path = locate(name)
        self.config_file = self.path / "config.yaml"
        self.tokenizer = self.path / "tokenizer"
        self.kept_base = self.path / "kept-base"
        self.kept_reference = self.path / "kept-reference"
        self.kept_teacher = self.path / "kept-teacher"
        self.inherited_file = self.path / "inherited.json"
        self.history = self.path / "history.jsonl"
        self.wandb_id = self.path / "wandb_id"
        self.metrics = self.path / "metrics.jsonl"
        self.curves = self.path / "curves.png"
        self.kernels = self.path / "kernels.json"
        self.checkpoints = self.path / "checkpoints"
        self._lock_file = self.path / LOCK
        self._lock: IO[bytes] | None = None
        self._token: str | None = None
        self._created: list[epath.Path] = []
        self._begun = False  # true on the leader alone
        self._seen: list[int] = []  # the saved steps when the folder was claimed

    def config(self) -> Config:
        with reading(self.config_file):
            if not exists(self.config_file):
                raise UserError(f"{self.path} is not a run folder: it has no config.yaml.")
            return parse_saved_config(self.config_file.read_bytes(), str(self.config_file))

    def inherited(self) -> Inherited:
        with reading(self.inherited_file):
            content = self.inherited_file.read_bytes() if exists(self.inherited_file) else b"{}"
        try:
            return TypeAdapter(Inherited).validate_json(content)
        except ValidationError as error:
            raise UserError(f"{self.inherited_file} is damaged ({error.errors()[0]['msg']}). Repair it.") from None

    def has_begun(self) -> bool:
        with reading(self.config_file):
            return exists(self.config_file)

    def steps(self) -> list[int]:
        return saved_steps(self.checkpoints)

    def __enter__(self) -> Self:
        try:
            hosts.on_leader(self._claim)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, kind: object = None, error: BaseException | None = None, stack: object = None) -> None:
        if self._begun and isinstance(error, Exception):
            with suppress(RunError), writing(self.path):  # the storage may be what failed
                self.check_owner()
                note_failure(self.path, error)
        with suppress(OSError):
            if self._created and not exists(self.config_file):  # a run that never began leaves nothing
                self._lock_file.unlink(missing_ok=True)
                for folder in self._created:
                    os.rmdir(folder)
        if self._lock:
            self._lock.close()

    def begin(
        self, config: Config, tokenizer: Tokenizer, base_files: Files | None = None, inherited: Inherited | None = None
    ) -> None:
        """Write the run's description and keep its base, first moving the old run aside if `run.fresh` says so."""

        def write() -> None:
            with writing(self.path, UserError):
                if not self._lock:
                    self._take_over()
                if config.run.fresh and exists(self.config_file):
                    self._move_aside()
                if self._is_copy():  # or the copy and the original would log to one W&B run
                    self.wandb_id.unlink()
                # Saved so that `lmc train FOLDER/config.yaml` continues the run, on any hosts.
                write_file(self.config_file, dump_config(config.model_copy(update={"hosts": Config().hosts})))
                (self.path / FAILURE).unlink(missing_ok=True)
                self._begun = True
                if not self.steps():
                    for folder in (self.tokenizer, self.kept_base, self.kept_reference, self.kept_teacher):
                        folder.rmtree(missing_ok=True)
                    self.inherited_file.unlink(missing_ok=True)
                if inherited and inherited != Inherited():
                    write_file(self.inherited_file, TypeAdapter(Inherited).dump_json(inherited, indent=2))
                for name, content in tokenizer.files().items():
                    write_file(self.tokenizer / name, content)
                if base_files and not self.keeps_base():
                    log.info("Keeping the base in %s.", self.kept_base)
                    self.kept_base.rmtree(missing_ok=True)
                    for name, file in base_files().items():
                        link_or_copy(file, self.kept_base / name)

        hosts.on_leader(write)
        hosts.together(self._check_shared)

    def keeps_base(self) -> bool:
        """Whether the copy of an adapter's base is whole. Its config is written last."""
        with reading(self.kept_base):
            return exists(self.kept_base / "config.yaml") or exists(self.kept_base / "config.json")

    def _is_copy(self) -> bool:
        """Whether this folder is a copy of the one in which the run last trained, which still has the same W&B id."""
        former = self.config().run.dir if exists(self.wandb_id) else None
        if not former or former == str(self.path):
            return False
        try:
            theirs = RunFolder(former).wandb_id
            linked = not (is_remote(former) or is_remote(self.path)) and os.path.samefile(former, self.path)
            return not linked and theirs.read_bytes() == self.wandb_id.read_bytes()
        except Exception as error:  # a bucket may be out of reach, or its library absent
            return not isinstance(error, FileNotFoundError)

    def _check_shared(self) -> None:
        """Each host writes its own shards, which would be lost on a disk that only it can see."""
        deadline = time.monotonic() + SHARING_SECONDS
        while not self.config_file.exists():
            if time.monotonic() > deadline:
                raise UserError(
                    f"This host cannot see {self.config_file}. Give run.dir a shared folder or a gs:// path."
                )
            time.sleep(1)

    def check_owner(self) -> None:
        """Raise unless the folder is still this run's."""
        try:
            owner = self._lock_file.read_text() if self._token else None
            if not exists(self._lock_file):
                raise FileNotFoundError
        except FileNotFoundError:
            raise RunError(f"{self.path} was moved or deleted while the run was writing to it.") from None
        if owner != self._token:
            raise RunError(f"Another run has taken over {self.path}, so this one has stopped writing to it.")

    def _claim(self) -> None:
        with writing(self.path, UserError):
            if os.path.isfile(self.path):
                raise UserError(f"{self.path} is a file. Give run.dir a folder.")
            if exists(self.config_file):
                self.config()  # refuses a config.yaml that no run wrote
            elif taken := [name for name in CONTENTS if exists(self.path / name)]:
                raise UserError(f"{self.path} holds {taken[0]} but no run's config.yaml. Give run.dir another folder.")
            self._seen = self.steps()
            if not is_remote(self.path):
                self._take_lock()

    def _take_lock(self) -> None:
        created = [folder for folder in (self.path, *self.path.parents) if not exists(folder)]
        self.path.mkdir(parents=True, exist_ok=True)
        lock = open(self._lock_file, "ab")  # noqa: SIM115
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._lock = lock
        except BlockingIOError:
            lock.close()
            raise UserError(f"Another run is writing to {self.path}. Stop it, or give run.dir a new folder.") from None
        except OSError:  # some network file systems have no locks
            lock.close()
        self._created = created

    def _take_over(self) -> None:
        if self.steps() != self._seen:
            raise UserError(f"Another run is writing to {self.path}. Stop it, or give run.dir a new folder.")
        self._token = uuid.uuid4().hex
        write_file(self._lock_file, self._token)

    def _move_aside(self) -> None:
        aside = free_name(self.path, "old")
        write_file(aside / "config.yaml", self.config_file.read_bytes())
        for name in (*CONTENTS, FAILURE):
            if exists(self.path / name):
                (self.path / name).rename(aside / name)
        log.info("Moved the old run to %s.", aside)


def write_run(
    folder: epath.PathLike, config: Config, tokenizer: Tokenizer, params: Params, like: Source | None = None
) -> None:
    """Make a run folder from bare weights, as step 0. It serves as a MODEL, but there is nothing to resume.

    It inherits the settings of `like`. If that is an adapter, the run is one too and keeps the same base, and `params`
    are the adapter's alone.
    """
    base, base_files = (like.base, like.files) if like and like.base else (None, None)
    config = config.replace({"init.fork": None} | ({"init.base": base.name} if base else {}))
    with RunFolder(folder) as run:
        if hosts.on_leader(run.steps):
            raise UserError(f"{run.path} already holds a run. Choose another folder.")
        run.begin(config.replace({"run.dir": str(run.path)}), tokenizer, base_files, like.inherited if like else None)
        write_params(run.checkpoints, params, {"base": base and base._asdict()}, run.check_owner)
