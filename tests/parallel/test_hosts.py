"""Jobs of two real processes on loopback."""

import json
import signal
import socket
from unittest.mock import Mock, call

import jax
import pytest
import tensorstore
from jax.errors import JaxRuntimeError

from lmc.cli import job, signals
from lmc.config import HostsConfig
from lmc.errors import RunError, TransientError, UserError
from lmc.parallel import hosts
from lmc.training import check
from lmc.weights import run_folder
from tests.runs import EVAL_BATCH, STEP, TINY, checkpoints, metrics, write_text


@pytest.fixture
def train(tiny_text, tmp_path):
    return ["train", *TINY, f"--data-path={tiny_text}", f"--run-dir={tmp_path}/run"]


def statuses(outcomes):
    return [outcome.status for outcome in outcomes]


def assert_same_run(folder, reference):
    assert metrics(folder) == [pytest.approx(line, rel=1e-4) for line in metrics(reference)]


@pytest.mark.slow
def test_sigterm_to_either_host_saves_all_and_the_run_resumes_on_other_hosts(
    children, train, train_tiny, tiny_run, tmp_path
):
    folder, flags = tmp_path / "run", ["--mesh.fsdp=2", "--data.eval_batch_size=2"]
    leader, other = children.job(*train, *flags, traps=(None, (EVAL_BATCH, 1, signal.SIGTERM)))
    assert statuses([leader, other]) == [143, 143], leader.err + other.err
    assert checkpoints(folder) == ["4"] and "eval_loss" not in metrics(folder)[-1]
    assert "in 2 processes" in leader.err and "step 2/12" in leader.err and "step " not in other.err
    for host in (0, 1):  # each wrote its own half of the weights and moments
        # The files also hold old index nodes, in a number that depends on timing, so only the chunks are measured.
        place = f"file://{folder}/checkpoints/4/arrays/ocdbt.process_{host}/"
        store = tensorstore.KvStore.open({"driver": "ocdbt", "base": place}).result()
        chunks = [key for key in store.list().result() if key[-1:].isdigit()]
        assert 0.3 < sum(len(store[key]) for key in chunks) / (5824 * 4 * 3) < 0.9

    leader, other = children.job(*train, *flags, traps=((STEP, 2, signal.SIGTERM), None))
    assert statuses([leader, other]) == [143, 143], leader.err + other.err
    assert checkpoints(folder) == ["4", "7"]
    assert train_tiny(folder).status == 0
    assert_same_run(folder, tiny_run)


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "devices"), [(1, 1), pytest.param(0, 2, marks=pytest.mark.full)])
def test_when_a_host_is_killed_the_other_ends_and_the_job_can_start_again(
    children, train, tiny_run, tmp_path, victim, devices
):
    traps = [(STEP, 10, signal.SIGKILL) if host == victim else None for host in (0, 1)]
    outcomes = children.job(*train, traps=traps, devices=devices)
    assert outcomes[victim].status == -signal.SIGKILL
    assert outcomes[1 - victim].status in (75, -signal.SIGABRT)  # by lmc, or by JAX's own watch

    leader, other = children.job(*train, devices=devices)
    assert statuses([leader, other]) == [0, 0], leader.err + other.err
    assert "Resuming from step" in leader.err and "Finished at step 12" in leader.out and not other.out
    assert_same_run(tmp_path / "run", tiny_run)


@pytest.mark.slow
def test_hosts_that_were_given_different_runs_all_refuse(children, train, tmp_path):
    other_text = write_text(tmp_path / "other.txt", seed=1)
    for outcome in children.job(*train, extra=([], ["--seed=1", f"--data-path={other_text}"])):
        assert outcome.status == 2 and "differ in seed, the content of data.path" in outcome.err
    for outcome in children.job(*train, extra=([], ["--data-path=missing.txt"])):
        assert outcome.status == 2 and "missing.txt" in outcome.err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("records", [1, pytest.param(11, marks=pytest.mark.full)])
def test_two_hosts_score_what_one_does_even_with_fewer_rows_than_hosts(children, command, tiny_run, tmp_path, records):
    lines = [json.dumps({"text": "the cat sat on a mat"[: 3 + number]}) for number in range(records)]
    (tmp_path / "new.jsonl").write_text("\n".join(lines))
    words = ["eval", tiny_run, f"--data-path={tmp_path}/new.jsonl", "--json", "--data.eval_batch_size=2"]
    alone = json.loads(command(*words, "--mesh.data=1").out)
    leader, other = children.job(*words)
    assert statuses([leader, other]) == [0, 0], leader.err + other.err
    both = json.loads(leader.out)
    assert (both["tokens"], both["loss"]) == (alone["tokens"], pytest.approx(alone["loss"], rel=1e-5)) and not other.out


def check_small_models():
    check.ON_CPU = check.Size(1, 2, 12, 16, 1, 50)


@pytest.mark.slow
def test_two_hosts_check_their_kernels_together_and_one_reports(children):
    leader, other = children.job("check", "--json", traps=[check_small_models] * 2)
    assert statuses([leader, other]) == [0, 0] and not other.out, leader.err + other.err
    report = json.loads(leader.out)
    assert [row["mesh"] for row in report["workloads"]] == ["data 2", "expert 2"]
    assert "exchange" in {row["op"] for row in report["kernels"]} and not report["skipped"]


@pytest.mark.slow
def test_packed_documents_neither_leak_nor_change_weight_across_hosts(
    children, command, train, train_tiny, tiny_run, tmp_path
):
    def documents(name, sizes):
        text = write_text(tmp_path / "words.txt").read_text()
        (tmp_path / name).write_text("\n".join(json.dumps({"text": text[n:][:size]}) for n, size in enumerate(sizes)))
        return f"--data-path={tmp_path / name}"

    words = ["eval", tiny_run, documents("equal.jsonl", [8] * 7), "--json"]
    separate = json.loads(command(*words, "--eval_tgt_len=8", "--mesh.data=1").out)
    paired = json.loads(children.job(*words, "--mesh.context=2")[0].out)  # two to a row, and each host has some of both
    assert (paired["tokens"], paired["loss"]) == (49, pytest.approx(separate["loss"], rel=1e-5))

    flags = [documents("unequal.jsonl", [2, 3, 14, 5, 9] * 8), "--packing-buffer-size=2", "--max_step=4"]
    assert statuses(children.job(*train, *flags, "--optim.accumulate=2")) == [0, 0]
    assert train_tiny(tmp_path / "alone", *flags).status == 0
    assert_same_run(tmp_path / "run", tmp_path / "alone")


def test_a_host_that_cannot_see_the_folder_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "SHARING_SECONDS", -1)
    with pytest.raises(UserError, match="shared folder or a gs:// path"):
        run_folder.RunFolder(tmp_path)._check_shared()


def test_distributed_leaves_the_finding_of_peers_to_jax(monkeypatch):
    def initialize(*where, cluster_detection_method, **options):
        assert where == (None, None, None) and cluster_detection_method is None
        raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    with pytest.raises(UserError, match="found no TPU pod, Slurm job or Open MPI job"):
        hosts.join(HostsConfig(distributed=True))


def test_jax_is_told_the_heartbeat_and_a_job_that_cannot_connect_may_be_started_again(monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", initialize := Mock(side_effect=JaxRuntimeError("UNAVAILABLE")))
    with pytest.raises(TransientError, match="could not connect: UNAVAILABLE"):
        hosts.join(HostsConfig(distributed=True, heartbeat_seconds=7))
    assert initialize.call_args.kwargs["heartbeat_timeout_seconds"] == 7


@pytest.mark.parametrize("kind", [UserError, RunError, TransientError])
def test_one_host_s_error_gives_the_others_the_same_status(monkeypatch, kind):
    monkeypatch.setattr(hosts, "gather", gather := Mock())
    with pytest.raises(kind):
        hosts.together(Mock(side_effect=kind("cause")))
    gather.return_value = [None, json.loads(json.dumps(*gather.call_args.args))]
    with pytest.raises(kind, match="Process 0: cause") as passed_on:
        hosts.together(lambda: None)
    assert passed_on.type is kind


@pytest.mark.parametrize(
    ("error", "left"),
    [
        (JaxRuntimeError("INTERNAL: NCCL operation failed\nLast NCCL warning: no such interface"), True),
        (JaxRuntimeError("UNAVAILABLE: a chip of the slice has halted"), True),
        (JaxRuntimeError("RESOURCE_EXHAUSTED: NCCL buffer"), False),
        (UserError("NCCL.txt is missing"), False),
    ],
)
def test_a_failure_of_the_devices_or_the_network_ends_with_75_and_its_whole_cause(monkeypatch, capsys, error, left):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(job, "_leave", leave := Mock())
    monkeypatch.setattr(signals.threading, "Timer", Mock())
    with pytest.raises(type(error)), job.joined_job(HostsConfig()):
        raise error
    assert leave.call_args_list == [call(75)] * left and (str(error) in capsys.readouterr().err) == left


@pytest.mark.parametrize(("distributed", "raised"), [(True, TransientError), (False, JaxRuntimeError)])
def test_a_device_s_failure_may_pass_in_a_launched_job_of_one_host_too(monkeypatch, distributed, raised):
    monkeypatch.setattr(hosts, "join", Mock())
    monkeypatch.setattr(job, "_reserve_standard_output", Mock())
    with pytest.raises(raised, match="has halted"), job.joined_job(HostsConfig(distributed=distributed)):
        raise JaxRuntimeError("UNAVAILABLE: a chip of the slice has halted")


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="already in use"):
        hosts.join(HostsConfig(coordinator=f"127.0.0.1:{taken.getsockname()[1]}", num_processes=2, process_id=0))


def test_a_pod_that_was_not_joined_says_how_to_join_it(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    with pytest.raises(UserError, match=r"one of 4 hosts.*--distributed"):
        hosts.gather(None)


@pytest.mark.full
def test_damage_that_one_host_alone_meets_makes_all_fall_back(children, train, tmp_path):
    flags = ["--mesh.fsdp=2", "--n_inner=128", "--max_step=8", "--keep-every=4"]  # Orbax inlines smaller slices
    assert statuses(children.job(*train, *flags)) == [0, 0]
    for file in (tmp_path / "run").glob("checkpoints/8/arrays/ocdbt.process_1/d/*"):
        file.write_bytes(b"")
    leader, other = children.job(*train, *flags)
    assert statuses([leader, other]) == [0, 0], leader.err + other.err
    assert "Resuming from step 4" in leader.err and "8.damaged" in checkpoints(tmp_path / "run")
