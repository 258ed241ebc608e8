"""Run `lmc train` on every host of a TPU pod, and get a new pod and go on whenever it is preempted.

python tools/launch_tpu.py POD --zone Z --type v5litepod-64 --runtime v2-alpha-tpuv5-lite --spot \\
    --setup "pip install uv && python3 -m uv tool install --python 3.12 'lmc[tpu,gcs] @ git+URL'" \\
    -- RECIPE --run-dir gs://BUCKET/RUN

Keep it running, say under tmux. A pod that it created is deleted when the run ends; one that it found is left.
"""

import argparse
import re
import shlex
import shutil
import subprocess
import sys
import time
from base64 import b64encode
from pathlib import Path
from typing import Literal

from launching import check_devices, checkpoint_pattern, parse_launch

from lmc.config import Config
from lmc.errors import RunError, UserError

GONE = ("SUSPENDED", "FAILED")  # states of a queued resource from which it does not return
# A type's number counts cores or chips. This many of them make one of JAX's devices.
PER_DEVICE = {"v2": 1, "v3": 1, "v4": 2, "v5p": 2, "v5litepod": 1, "v6e": 1, "tpu7x": 1}
# Without these, ssh can wait for hours on a host that has vanished.
SSH_FLAGS = ["--ssh-flag=-oServerAliveInterval=30", "--ssh-flag=-oConnectTimeout=30"]
RUN_FAILED = 70  # a host's way to report lmc's status 1, which gcloud also uses for its own troubles
MOUNT_POINT = "/mnt/data"
MOUNT = (
    f"mountpoint -q {MOUNT_POINT} || {{ sudo mkdir -p {MOUNT_POINT} && "
    f"sudo mount -o ro,noload /dev/disk/by-id/google-persistent-disk-1 {MOUNT_POINT}; }}"
)


def commands(config: Config, args: argparse.Namespace) -> dict[str, list[str]]:
    """The gcloud commands, by name."""
    project = [f"--project={args.project}"] if args.project else []
    place = [args.pod, f"--zone={args.zone}", *project]
    queue = ["compute", "tpus", "queued-resources"]
    ssh = ["gcloud", "compute", "tpus", "tpu-vm", "ssh", *place, "--worker=all", *SSH_FLAGS, "--command"]

    create = ["gcloud", *["alpha"] * args.autocheckpoint, *queue, "create", *place, f"--node-id={args.pod}"]
    create += [f"--accelerator-type={args.type}", f"--runtime-version={args.runtime}"]
    create += ["--spot"] * args.spot + ["--autocheckpoint-enabled"] * args.autocheckpoint
    setup = args.setup
    if args.data_disk:
        create.append(f"--data-disk=source={args.data_disk},mode=read-only")
        setup = f"{MOUNT} || exit; {setup}"
    folder, pattern = checkpoint_pattern(config)
    return {
        "state": ["gcloud", *queue, "describe", *place, "--format=value(state.state)"],
        "create": create,
        "setup": [*ssh, setup],
        "train": [*ssh, training_command(args)],
        "checkpoints": ["gcloud", "storage", "ls", f"{folder.rstrip('/')}/{pattern}", *project],
        "delete": ["gcloud", *queue, "delete", *place, "--force", "--quiet"],
    }


def training_command(args: argparse.Namespace) -> str:
    """What each host runs. It brings copies of local YAML files along."""
    copies = {name: f"lmc-{number}.yaml" for number, name in enumerate(args.files)}
    steps = [f"echo {b64encode(Path(name).read_bytes()).decode()} | base64 -d > {to}" for name, to in copies.items()]
    # After a dropped connection the last attempt may still hold the chips, so wait for it.
    words = ["flock", "lmc.lock", "lmc", "train", *(copies.get(word, word) for word in args.train)]
    steps.append(f'PATH="$HOME/.local/bin:$PATH" {shlex.join(words)}')
    return " && ".join(steps) + f"; exit $(($? == {RunError.status} ? {RUN_FAILED} : $?))"


class Supervisor:
    """Trains until the run finishes, fails for a reason that lasts, or stops reaching new checkpoints."""

    def __init__(self, gcloud: dict[str, list[str]], pause: float) -> None:
        self._gcloud, self._pause = gcloud, pause
        self._created = self._had_pod = False

    def run(self, max_restarts: int) -> int:
        try:
            return self._attempts(max_restarts)
        finally:
            if self._created:
                self._call("delete")

    def _attempts(self, max_restarts: int) -> int:
        seen, restarts = self._checkpoints(), 0
        while True:
            status, outcome = self._attempt()
            if outcome == "ended":
                return status
            if new := self._checkpoints() - seen:
                seen, restarts = seen | new, 0
            if outcome == "failed":
                if restarts == max_restarts:
                    print(f"Giving up: {restarts} restarts in a row reached no new checkpoint.", file=sys.stderr)
                    return status
                restarts += 1
            print(f"The attempt was cut short, with status {status}. Starting again.", file=sys.stderr)
            if outcome == "failed":  # maintenance or an outage must not use up the restarts in its first minutes
                time.sleep(self._pause * min(4 ** (restarts - 1), 32))

    def _attempt(self) -> tuple[int, Literal["ended", "preempted", "failed"]]:
        """gcloud's status is that of the first host that failed, which may be an echo of another's fault."""
        if status := self._get_pod():
            return status, "failed" if self._had_pod else "ended"  # a first request fails for a mistake
        self._had_pod = True
        status = self._call("setup")
        if not status:
            status = self._call("train")
            if status in (0, UserError.status, 130):
                return status, "ended"
        time.sleep(self._pause)  # a preemption takes a moment to show in the state
        if self._state() not in ("ACTIVE", "UNKNOWN"):
            return status, "preempted"
        return (RunError.status, "ended") if status == RUN_FAILED else (status, "failed")

    def _get_pod(self) -> int:
        """Wait until the pod is active, asking for a new one if need be. Returns the status of a refused request."""
        status = 0
        while not status and (state := self._state()) != "ACTIVE":
            print(f"The pod is {state}.", file=sys.stderr)
            if state in GONE:
                self._call("delete")
            elif state == "MISSING":
                status = self._call("create")
                self._created |= not status
            time.sleep(self._pause)
        return status

    def _state(self) -> str:
        answer = subprocess.run(self._gcloud["state"], capture_output=True, text=True)
        if answer.returncode and "NOT_FOUND" not in answer.stderr:
            print(answer.stderr, file=sys.stderr)
            return "UNKNOWN"
        return answer.stdout.strip() or "MISSING"

    def _checkpoints(self) -> set[str]:
        return set(subprocess.run(self._gcloud["checkpoints"], capture_output=True, text=True).stdout.splitlines())

    def _call(self, name: str) -> int:
        return subprocess.run(self._gcloud[name]).returncode


def device_count(accelerator_type: str) -> int | None:
    family, _, number = accelerator_type.rpartition("-")
    return int(number) // PER_DEVICE[family] if family in PER_DEVICE and number.isdecimal() else None


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pod", help="name of the queued resource and of its node")
    parser.add_argument("--zone", required=True)
    parser.add_argument("--project")
    parser.add_argument("--type", required=True, help="accelerator type, such as v5litepod-64")
    parser.add_argument("--runtime", required=True, help="runtime version, such as v2-alpha-tpuv5-lite")
    parser.add_argument("--spot", action="store_true", help="ask for preemptible capacity")
    parser.add_argument(
        "--autocheckpoint", action="store_true", help="get a SIGTERM before maintenance; needs gcloud's alpha component"
    )
    parser.add_argument(
        "--data-disk", metavar="projects/P/zones/Z/disks/D", help=f"an ext4 disk to mount read-only at {MOUNT_POINT}"
    )
    parser.add_argument("--setup", required=True, help="shell command that puts lmc and the data on a host")
    parser.add_argument("--pause", type=float, default=30, help="seconds between looks at the pod's state")
    config, args = parse_launch(parser, argv)
    if not (config.run.dir or config.run.save_dir).startswith("gs://"):
        parser.error("a pod's disks vanish with it, and its hosts do not share them. Give --run-dir a gs:// path.")
    disk_name = rf"projects/[^/,]+/zones/{re.escape(args.zone)}/disks/[^/,]+"
    if args.data_disk and not re.fullmatch(disk_name, args.data_disk):
        parser.error(f"--data-disk takes a disk in the pod's zone, as projects/PROJECT/zones/{args.zone}/disks/NAME.")
    if count := device_count(args.type):
        check_devices(parser, config, count)
    else:
        print(f"The size of {args.type} is not known, so the mesh is not checked.", file=sys.stderr)
    gcloud = commands(config, args)
    if args.dry_run:
        for name, command in gcloud.items():
            print(f"# {name}\n{shlex.join(command)}")
        return 0
    if not shutil.which("gcloud"):
        parser.error("gcloud was not found. Install the Google Cloud CLI, or use --dry-run.")
    return Supervisor(gcloud, args.pause).run(args.max_restarts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
