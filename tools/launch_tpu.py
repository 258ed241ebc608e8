"""Run `lmc train` on every host of a TPU pod, and get a new pod and go on whenever it is preempted.

python tools/launch_tpu.py POD --zone Z --type v5litepod-64 --runtime v2-alpha-tpuv5-lite --spot \\
    --setup "pip install 'lmc[tpu,gcs] @ git+URL'" -- RECIPE --run-dir gs://BUCKET/RUN

Keep it running, say under tmux. A pod that it created is deleted when the run ends; one that it found is left.
"""

import argparse
import shlex
import shutil
import subprocess
import sys
import time
from base64 import b64encode
from pathlib import Path

from lmc.cli.arguments import parse_launch

GONE = ("SUSPENDED", "FAILED")  # states of a queued resource from which it does not return


def commands(args: argparse.Namespace) -> dict[str, list[str]]:
    """The gcloud commands, by name. Local YAML files are copied to the hosts."""
    place = [args.pod, f"--zone={args.zone}", *([f"--project={args.project}"] if args.project else [])]
    queue = ["gcloud", "compute", "tpus", "queued-resources"]
    ssh = ["gcloud", "compute", "tpus", "tpu-vm", "ssh", *place, "--worker=all", "--command"]
    kind = [f"--node-id={args.pod}", f"--accelerator-type={args.type}", f"--runtime-version={args.runtime}"]
    copies = {name: f"lmc-{number}.yaml" for number, name in enumerate(args.files)}
    train = [f"echo {b64encode(Path(name).read_bytes()).decode()} | base64 -d > {to}" for name, to in copies.items()]
    # After a dropped connection the last attempt may still hold the chips, so wait for it.
    words = ["flock", "lmc.lock", "lmc", "train", *(copies.get(word, word) for word in args.train), "--distributed"]
    train.append(f'PATH="$HOME/.local/bin:$PATH" {shlex.join(words)}')
    return {
        "state": [*queue, "describe", *place, "--format=value(state.state)"],
        "create": [*queue, "create", *place, *kind, *["--spot"] * args.spot],
        "setup": [*ssh, args.setup],
        "train": [*ssh, " && ".join(train)],
        "delete": [*queue, "delete", *place, "--force", "--quiet"],
    }


def supervise(gcloud: dict[str, list[str]], max_restarts: int, pause: float) -> int:
    """Train until the run finishes, or fails for a reason that another attempt would not remove."""
    created = False

    def state() -> str:
        answer = subprocess.run(gcloud["state"], capture_output=True, text=True)
        if answer.returncode and "NOT_FOUND" not in answer.stderr:
            print(answer.stderr, file=sys.stderr)
            return "UNKNOWN"
        return answer.stdout.strip() or "MISSING"

    try:
        for attempt in range(max_restarts + 1):
            while (now := state()) != "ACTIVE":
                print(f"The pod is {now}.", file=sys.stderr)
                if now in GONE:
                    subprocess.run(gcloud["delete"])
                elif now == "MISSING":
                    if status := subprocess.run(gcloud["create"]).returncode:
                        return status
                    created = True
                time.sleep(pause)
            status = subprocess.run(gcloud["setup"]).returncode or subprocess.run(gcloud["train"]).returncode
            if status in (0, 2):
                break
            time.sleep(pause)  # a preemption takes a moment to show in the state
            if status <= 130 and state() == "ACTIVE":
                break
            print(f"Attempt {attempt + 1} was cut short, with status {status}.", file=sys.stderr)
        return status
    finally:
        if created:
            subprocess.run(gcloud["delete"])


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pod", help="name of the queued resource and of its node")
    parser.add_argument("--zone", required=True)
    parser.add_argument("--project")
    parser.add_argument("--type", required=True, help="accelerator type, such as v5litepod-64")
    parser.add_argument("--runtime", required=True, help="runtime version, such as v2-alpha-tpuv5-lite")
    parser.add_argument("--spot", action="store_true", help="ask for preemptible capacity")
    parser.add_argument("--setup", required=True, help="shell command that puts lmc and the data on a host")
    parser.add_argument("--pause", type=float, default=30, help="seconds between looks at the pod's state")
    config, args = parse_launch(parser, argv)
    if not (config.run.dir or config.run.save_dir).startswith("gs://"):
        parser.error("a pod's disks vanish with it, and its hosts do not share them. Give --run-dir a gs:// path.")
    gcloud = commands(args)
    if args.dry_run:
        for name, command in gcloud.items():
            print(f"# {name}\n{shlex.join(command)}")
        return 0
    if not shutil.which("gcloud"):
        parser.error("gcloud was not found. Install the Google Cloud CLI, or use --dry-run.")
    return supervise(gcloud, args.max_restarts, args.pause)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
