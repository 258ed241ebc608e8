"""The launchers, run against stand-ins for gcloud, sbatch, srun and scontrol."""

import os
import subprocess

import pytest

from tools import launch_slurm, launch_tpu

POD = ["pod", "--zone=z", "--type=v5litepod-16", "--runtime=r", "--spot", "--setup=true", "--pause=0"]
TRAIN = ["--", "--run-dir", "gs://bucket/my run", "--n_layer", "2"]

# The pod's state lives in a file. Each `lmc train` takes the next line of `fates`: its status, and the state it leaves.
GCLOUD = """
echo "$4" >> calls
case $4 in
describe) cat state 2>/dev/null || { echo NOT_FOUND >&2; exit 1; } ;;
create) echo ACTIVE > state ;;
delete) rm state ;;
ssh) bash -c "${@: -1}" ;;
esac
"""
LMC = """
printf '%s\\n' "$@" > arguments
read -r status state < fates
tail -n +2 fates > rest && mv rest fates
echo $state > state
exit $status
"""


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
    ],
)
def test_a_pod_is_replaced_after_preemption_but_a_failed_run_is_not_retried(program, tmp_path, fates, status, calls):
    (tmp_path / "fates").write_text(fates + "\n")
    (tmp_path / "my.yaml").write_text("seed: 3 # it's $HOME\n")
    assert launch_tpu.main([*POD, *TRAIN, "my.yaml"]) == status
    assert [call for call in (tmp_path / "calls").read_text().split() if call != "describe"] == calls.split()
    assert (tmp_path / "arguments").read_text().splitlines() == ["train", *TRAIN[1:], "lmc-0.yaml", "--distributed"]
    assert (tmp_path / "lmc-0.yaml").read_text() == (tmp_path / "my.yaml").read_text()


def test_a_pod_that_was_already_there_is_left(program, tmp_path):
    (tmp_path / "state").write_text("ACTIVE\n")
    (tmp_path / "fates").write_text("0 ACTIVE\n")
    assert launch_tpu.main([*POD, *TRAIN]) == 0
    assert (tmp_path / "calls").read_text().split() == ["describe", "ssh", "ssh"]


@pytest.mark.parametrize(
    ("srun", "restarts", "requeued"),
    [
        ("exit 143", 0, True),
        ("exit 137", 4, True),
        ("exit 143", 5, False),
        ("kill -TERM $PPID; exit 143", 0, False),  # scancel, or a preemption, which Slurm requeues itself
        ("exit 0", 0, False),
        ("exit 1", 0, False),
        ("exit 2", 0, False),
    ],
)
def test_a_slurm_job_requeues_itself_only_when_cut_short(program, tmp_path, srun, restarts, requeued):
    program("srun", f"printf '%s\\n' \"$@\" > arguments; {srun}")
    program("scontrol", 'echo "$@" > requeued')
    assert launch_slurm.main(["--nodes=2", "--gpus-per-node=8", "--max-restarts=5", *TRAIN]) == 0
    job = subprocess.run(
        ["bash", "job.sh"], env=os.environ | {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(restarts)}
    )
    assert job.returncode == int(srun.split()[-1])
    assert (tmp_path / "arguments").read_text().splitlines()[-6:] == ["train", *TRAIN[1:], "--distributed"]
    assert [path.read_text() for path in tmp_path.glob("requeued")] == ["requeue 7\n"] * requeued


def test_dry_runs_print_and_start_nothing(program, tmp_path, capsys):
    assert launch_tpu.main([*POD, "--dry-run", *TRAIN]) == 0
    assert "queued-resources create pod --zone=z --node-id=pod" in capsys.readouterr().out
    assert launch_slurm.main(["--gpus-per-node=4", "--sbatch=--partition=big", "--dry-run", *TRAIN]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert {"#SBATCH --ntasks-per-node=4", "#SBATCH --requeue", "#SBATCH --partition=big"} <= set(lines)
    assert [path.name for path in tmp_path.iterdir()] == ["bin"]


@pytest.mark.parametrize(
    ("main", "argv", "message"),
    [
        (launch_tpu.main, [*POD, "--", "--run-dir=local"], "gs://"),
        (launch_tpu.main, [*POD, *TRAIN, "--fresh"], "every preemption"),
        (launch_slurm.main, [*TRAIN, "--fresh"], "every preemption"),
        (launch_slurm.main, ["--", "--n_layr=2"], "n_layer"),
    ],
)
def test_mistakes_are_caught_before_any_machine_is_asked_for(program, tmp_path, capsys, main, argv, message):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["bin"]
