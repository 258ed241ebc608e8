"""The launchers, run against stand-ins for gcloud, sbatch, srun and scontrol."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from lmc.cli import prepare, slurm
from lmc.cli.arguments import parse_run
from tests.bucket import Bucket
from tools import launch_slurm, launch_tpu

HOSTS_PAGE = Path(__file__).parents[2] / "docs/hosts.md"
POD = ["pod", "--zone=z", "--type=v5litepod-16", "--runtime=r", "--spot", "--setup=true", "--pause=0"]
TRAIN = ["--", "--run-dir", "gs://bucket/my run", "--n_layer", "2"]
LOCAL = ["--", "--run-dir", "my run", "--n_layer", "2"]

# The pod's state lives in a file. It has two hosts, and as in gcloud the first that fails gives the status.
GCLOUD = """
if [ $1 = storage ]; then cat checkpoints; exit; fi
echo "$4" >> calls
case $4 in
describe) cat state 2>/dev/null || { echo NOT_FOUND >&2; exit 1; } ;;
create) if rm refuse_create 2>/dev/null; then exit 1; fi; echo ACTIVE > state ;;
delete) rm state ;;
ssh)
    if [[ "${@: -1}" == *flock* ]] && rm refuse_ssh 2>/dev/null; then exit 1; fi
    HOST=0 bash -c "${@: -1}"; first=$?
    HOST=1 bash -c "${@: -1}"; second=$?
    exit $((first ? first : second)) ;;
esac
"""
# Each `lmc train` takes the next line of `fates`: its status on each host, the state it leaves, and then a command.
LMC = """
printf '%s\\n' "$@" > arguments
read -r statuses state then < fates
if [ $HOST = 0 ]; then exit ${statuses%,*}; fi
tail -n +2 fates > rest && mv rest fates
echo $state > state
eval "$then"
exit ${statuses#*,}
"""
SAVES = "echo $RANDOM$RANDOM >> checkpoints"


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    (tmp_path / "bin").mkdir()

    def add(name, body):
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    for name, body in {"gcloud": GCLOUD, "lmc": LMC, "flock": 'shift; "$@"', "sbatch": "cat > job.sh"}.items():
        add(name, body)
    return add


@pytest.mark.parametrize(
    ("fates", "status", "calls"),
    [
        ("143 SUSPENDED\n137 ACTIVE\n0 ACTIVE", 0, "create ssh ssh delete create ssh ssh ssh ssh delete"),
        ("1 SUSPENDED\n2 ACTIVE", 2, "create ssh ssh delete create ssh ssh delete"),
        ("1 ACTIVE", 1, "create ssh ssh delete"),
        ("75,134 ACTIVE\n0 ACTIVE", 0, "create ssh ssh ssh ssh delete"),
        ("75 ACTIVE touch refuse_ssh\n0 ACTIVE", 0, "create ssh ssh ssh ssh ssh ssh delete"),
        ("143 SUSPENDED touch refuse_create\n0 ACTIVE", 0, "create ssh ssh delete create create ssh ssh delete"),
    ],
)
def test_a_pod_is_replaced_after_preemption_but_a_failed_run_is_not_retried(program, tmp_path, fates, status, calls):
    (tmp_path / "fates").write_text(fates + "\n")
    (tmp_path / "my.yaml").write_text("seed: 3 # it's $HOME\n")
    assert launch_tpu.main([*POD, *TRAIN, "my.yaml"]) == status
    assert [call for call in (tmp_path / "calls").read_text().split() if call != "describe"] == calls.split()
    assert (tmp_path / "arguments").read_text().splitlines() == ["train", *TRAIN[1:], "lmc-0.yaml", "--distributed"]
    assert (tmp_path / "lmc-0.yaml").read_text() == (tmp_path / "my.yaml").read_text()


@pytest.mark.parametrize(
    ("fate", "status", "attempts"),
    [("75,1 ACTIVE", 75, 3), ("134 ACTIVE", 134, 3), (f"75 ACTIVE {SAVES}", 0, 6), ("143 SUSPENDED", 0, 6)],
)
def test_a_pod_is_given_up_only_when_its_own_faults_let_no_checkpoint_through(
    program, tmp_path, fate, status, attempts
):
    (tmp_path / "checkpoints").write_text("from an earlier job\n")
    (tmp_path / "fates").write_text(f"{fate}\n" * 5 + "0 ACTIVE\n")
    assert launch_tpu.main([*POD, "--max-restarts=2", *TRAIN]) == status
    assert len((tmp_path / "fates").read_text().splitlines()) == 6 - attempts


def test_a_setup_that_fails_is_tried_again_once_the_disk_is_mounted(program, tmp_path):
    program("mountpoint", "test -e mounted")
    program("sudo", 'if [ $1 = mount ]; then echo "$@" >> mounted; fi')
    (tmp_path / "fates").write_text("0 ACTIVE\n")
    setup = "--setup=test -e mounted && test -e tried || { touch tried; exit 2; }"
    assert launch_tpu.main([*POD, setup, "--data-disk=projects/p/zones/z/disks/d", *TRAIN]) == 0
    assert (tmp_path / "calls").read_text().split().count("ssh") == 3
    [mount] = (tmp_path / "mounted").read_text().splitlines()
    assert "-o ro," in mount and mount.endswith("/mnt/data")


def test_a_first_request_that_is_refused_ends_the_launcher(program, tmp_path):
    (tmp_path / "refuse_create").touch()
    assert launch_tpu.main([*POD, *TRAIN]) == 1
    assert (tmp_path / "calls").read_text().split() == ["describe", "create"]


def test_a_pod_that_was_already_there_is_left(program, tmp_path):
    (tmp_path / "state").write_text("ACTIVE\n")
    (tmp_path / "fates").write_text("0 ACTIVE\n")
    assert launch_tpu.main([*POD, *TRAIN]) == 0
    assert (tmp_path / "calls").read_text().split() == ["describe", "ssh", "ssh"]


@pytest.fixture
def attempt(program, tmp_path):
    """Runs the submitted script once, around this `srun`. Returns its status, and whether it requeued itself."""

    def run(srun, **variables):
        program("srun", f"printf '%s\\n' \"$@\" > arguments; {srun}")
        program("scontrol", 'echo "$@" > requeued')
        (tmp_path / "requeued").write_text("")
        job = subprocess.run(["bash", "job.sh"], env=os.environ | {"SLURM_JOB_ID": "7"} | variables)
        return job.returncode, (tmp_path / "requeued").read_text() == "requeue 7\n"

    return run


@pytest.mark.parametrize(
    ("srun", "requeued"),
    [
        ("exit 143", True),
        ("exit 137", True),
        ("exit 75", True),
        ("kill -TERM $PPID; exit 143", False),  # scancel, or a preemption, which Slurm requeues itself
        ("exit 0", False),
        ("exit 1", False),
        ("exit 2", False),
    ],
)
def test_a_slurm_job_requeues_itself_only_when_cut_short(attempt, tmp_path, srun, requeued):
    assert launch_slurm.main(["--nodes=2", "--gpus-per-node=8", *LOCAL]) == 0
    outcome = attempt(f"echo $SRUN_CPUS_PER_TASK > cpus; {srun}", SLURM_CPUS_PER_TASK="8")
    assert outcome == (int(srun.split()[-1]), requeued) and (tmp_path / "cpus").read_text() == "8\n"
    assert (tmp_path / "arguments").read_text().splitlines()[-6:] == ["train", *LOCAL[1:], "--distributed"]


@pytest.mark.parametrize(("flag", "folder"), [("--run-dir=my run", "my run"), ("--model-save-dir=runs", "runs/named")])
def test_a_slurm_job_gives_up_when_its_restarts_reach_no_new_checkpoint(attempt, tmp_path, flag, folder):
    assert launch_slurm.main(["--max-restarts=1", "--", flag]) == 0
    saves = "mkdir -p '{0}' && touch '{0}/checkpoint.json'; exit 134".format
    sruns = ["exit 134", saves(f"{folder}/checkpoints/5"), saves(f"{folder}/checkpoints/50"), "exit 134"]
    assert [attempt(srun)[1] for srun in sruns] == [True, True, True, False]
    assert not list(tmp_path.glob(".lmc*"))


def test_a_slurm_job_sees_the_checkpoints_in_a_bucket():
    pytest.importorskip("gcsfs")
    with Bucket() as bucket:
        for name in ("5/checkpoint.json", "5/arrays/a", "6/arrays/a"):
            bucket.store(f"run/checkpoints/{name}", b"{}")
        pattern = "gs://bucket/run", "checkpoints/*/checkpoint.json"
        words = [sys.executable, "-c", slurm.LIST_CHECKPOINTS, *pattern]
        listed = subprocess.run(words, env=os.environ | bucket.environment, capture_output=True, text=True)
        bucket.shutdown()
    assert listed.stdout == "gs://bucket/run/checkpoints/5/checkpoint.json\n", listed.stderr


def test_dry_runs_print_and_start_nothing(program, tmp_path, capsys):
    assert launch_tpu.main([*POD, "--dry-run", *TRAIN]) == 0
    out = capsys.readouterr().out
    assert "gcloud compute tpus queued-resources create pod --zone=z --node-id=pod" in out and "ServerAlive" in out
    assert "gcloud storage ls 'gs://bucket/my run/checkpoints/*/checkpoint.json'" in out
    assert (
        launch_tpu.main([*POD, "--dry-run", "--autocheckpoint", "--data-disk=projects/p/zones/z/disks/d", *TRAIN]) == 0
    )
    create = r"gcloud alpha .* create .* --autocheckpoint-enabled --data-disk=source=projects/\S+/d,mode=read-only"
    assert re.search(create, capsys.readouterr().out)
    assert launch_slurm.main(["--gpus-per-node=4", "--sbatch=--partition=big", "--dry-run", *TRAIN]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert {"#SBATCH --ntasks-per-node=4", "#SBATCH --requeue", "#SBATCH --partition=big"} <= set(lines)
    assert [path.name for path in tmp_path.iterdir()] == ["bin"]


@pytest.mark.parametrize(
    ("given", "asked"),
    [
        ([], ["--cpus-per-task=8", "--mem=192G"]),
        (["--mem-per-gpu=100G"], ["--cpus-per-task=8", "--mem-per-gpu=100G"]),
        (["--cpus-per-gpu 4", "--mem-bind=local"], ["--mem=192G", "--cpus-per-gpu 4", "--mem-bind=local"]),
    ],
)
def test_slurm_is_asked_for_cpus_and_memory_in_one_way_only(capsys, given, asked):
    assert launch_slurm.main(["--gpus-per-node=4", *(f"--sbatch={each}" for each in given), "--dry-run", *LOCAL]) == 0
    assert re.findall(r"#SBATCH (--(?:cpus|mem).*)", capsys.readouterr().out) == asked


@pytest.mark.parametrize(
    ("kind", "message"),
    [("v5p-128", "Devices: data 64"), ("v5litepod-128", "Devices: data 128"), ("v9-128", "mesh is not checked")],
)
def test_a_pod_s_type_gives_its_devices(capsys, kind, message):
    assert launch_tpu.main([*POD, f"--type={kind}", "--dry-run", *TRAIN, "--batch-size=128"]) == 0
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("main", "argv"), [(launch_slurm.main, LOCAL), (launch_tpu.main, [*POD, *TRAIN])])
def test_a_job_is_checked_as_one_of_several_hosts(capsys, main, argv):
    assert main(["--dry-run", *argv, "--hosts.heartbeat_seconds=15"]) == 0
    assert "--hosts.heartbeat_seconds=15 --distributed" in capsys.readouterr().out


def test_a_base_is_not_opened_and_so_only_the_batch_is_checked():
    flags = ["--gpus-per-node=8", "--dry-run", *LOCAL, "--init-from=/only/on/the/nodes", "--mesh.expert=4"]
    assert launch_slurm.main(flags) == 0
    with pytest.raises(SystemExit, match="2"):
        launch_slurm.main([*flags, "--batch-size=4"])


def documented(start):
    """The words of each command in the page's examples that starts like this."""
    blocks = "".join(re.findall(r"```sh\n(.*?)```", HOSTS_PAGE.read_text(encoding="utf-8"), re.DOTALL))
    commands = [shlex.split(line) for line in blocks.replace("\\\n", " ").splitlines()]
    assert {words[0] for words in commands} == {"python", "lmc", "for", "done;"}, "test the new kind of command"
    found = [words for words in commands if words[0] == start]
    assert found
    return found


def test_every_documented_launch_passes_its_dry_run(program, tmp_path, capsys):
    launchers = {"tools/launch_slurm.py": launch_slurm, "tools/launch_tpu.py": launch_tpu}
    for _, script, *arguments in documented("python"):
        assert "--dry-run" in arguments and launchers[script].main(arguments) == 0
        assert capsys.readouterr().err.startswith("Devices: ")


def test_every_documented_run_suits_its_processes(command):
    for _, name, *arguments in documented("lmc"):
        if "--num-processes" not in arguments:  # Its data is out of reach, so only its options can be checked.
            parse_run(arguments, name, prepare._flags if name == "prepare" else None)
            continue
        arguments = [word.replace("$id", "1") for word in arguments if word != "&"]
        processes = arguments[arguments.index("--num-processes") + 1]
        assert command("plan", *arguments, f"--devices={processes}").status == 0


@pytest.mark.parametrize(
    ("main", "argv", "message"),
    [
        (launch_tpu.main, [*POD, "--", "--run-dir=local"], "gs://"),
        (launch_tpu.main, [*POD, *TRAIN, "--fresh"], "every preemption"),
        (launch_slurm.main, [*TRAIN, "--fresh"], "every preemption"),
        (launch_tpu.main, [*POD, *TRAIN, "--mesh.fsdp=32"], "would have 16 devices. mesh.fsdp 32 needs 32"),
        (launch_tpu.main, [*POD, "--data-disk=projects/p/zones/other/disks/d", *TRAIN], "in the pod's zone"),
        (launch_slurm.main, ["--nodes=5", *TRAIN], "batch_size is 96, which does not divide by 5"),
        (launch_slurm.main, ["--nodes=4", *TRAIN, "--mesh.tensor=4"], "model.heads is 10"),
        (launch_slurm.main, ["--nodes=4", *TRAIN, "--mesh.data=2"], "only 2 of them"),
        (launch_slurm.main, ["--nodes=0", *TRAIN], "1 or more"),
        (launch_slurm.main, ["--", "--n_layr=2"], "n_layer"),
    ],
)
def test_mistakes_are_caught_before_any_machine_is_asked_for(program, tmp_path, capsys, main, argv, message):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["bin"]
