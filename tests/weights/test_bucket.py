"""Run folders at gs:// paths, through the real client libraries and a stand-in store."""

import importlib.util
import json
import shutil
import signal

import pytest

from lmc.errors import RunError, UserError
from lmc.weights import run_folder
from lmc.weights.opening import open_model
from lmc.weights.run_folder import RunFolder
from tests.bucket import Bucket
from tests.runs import STEP, TINY, contents, metrics


@pytest.fixture
def bucket():
    if not importlib.util.find_spec("gcsfs"):
        pytest.skip("needs gcsfs")
    with Bucket() as server:
        yield server
        server.shutdown()


@pytest.mark.slow
def test_two_hosts_save_to_a_bucket_and_one_resumes_from_it(bucket, children, tiny_text, tiny_run, tmp_path):
    def alone(*words):
        outcome = children.start(*words, environment=bucket.environment).wait()
        assert outcome.status == 0, outcome.err
        return outcome

    def folders(prefix):
        return sorted({name.removeprefix(prefix).split("/")[0] for name in bucket.objects if name.startswith(prefix)})

    train = ["train", *TINY, f"--data-path={tiny_text}", "--run-dir=gs://bucket/runs/a"]
    traps = None, (STEP, 5, signal.SIGTERM)
    leader, other = children.job(*train, "--mesh.fsdp=2", traps=traps, environment=bucket.environment)
    assert (leader.status, other.status) == (143, 143), leader.err + other.err
    assert folders("runs/a/checkpoints/") == ["4", "6"]

    assert "Resuming from step 6" in alone("train", "gs://bucket/runs/a", "--mesh.fsdp=1").err
    assert folders("runs/a/checkpoints/") == ["12"] and "curves.png" in folders("runs/a/")
    (tmp_path / "metrics.jsonl").write_bytes(bucket.objects["runs/a/metrics.jsonl"])
    assert metrics(tmp_path) == [pytest.approx(line, rel=1e-4) for line in metrics(tiny_run)]

    alone(*train, "--fresh", "--max_step=2")
    assert folders("runs/a/checkpoints/") == ["2"]
    old = json.loads(alone("eval", "gs://bucket/runs/a.old@best", "--json").out)
    assert (old["step"], old["loss"]) == (12, metrics(tmp_path)[-1]["eval_loss"])


def test_where_nothing_can_be_locked_the_newer_run_takes_over_and_the_older_stops(tiny_run, tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "is_remote", lambda path: True)
    source = open_model(str(tiny_run))
    with RunFolder(tmp_path) as first, RunFolder(tmp_path) as second, RunFolder(tmp_path) as late:
        first.begin(source.config, source.tokenizer)
        first.check_owner()
        second.begin(source.config, source.tokenizer)
        with pytest.raises(RunError, match="taken over"):
            first.check_owner()
        (tmp_path / "checkpoints/1").mkdir(parents=True)  # saved after `late` chose where to resume
        with pytest.raises(UserError, match="Another run is writing"):
            late.begin(source.config, source.tokenizer)
        second.check_owner()


@pytest.mark.slow
@pytest.mark.parametrize("exported", [False, pytest.param(True, marks=pytest.mark.full)])
def test_an_adapter_in_a_bucket_keeps_its_base(bucket, children, command, tiny_text, tiny_run, tmp_path, exported):
    base = tmp_path / "base"
    command("export", tiny_run, base) if exported else shutil.copytree(tiny_run, base)
    train = ["train", *TINY, f"--data-path={tiny_text}", f"--init-from={base}", "--adapter=lora"]
    train.append("--model-save-dir=gs://bucket/runs")
    assert children.start(*train, trap=(STEP, 5, signal.SIGTERM), environment=bucket.environment).wait().status == 143
    shutil.rmtree(base)
    status, _, err = children.start(*train, environment=bucket.environment).wait()
    assert status == 0 and "Resuming from step 5" in err, err


@pytest.mark.slow
def test_runs_in_a_bucket_are_listed(bucket, children, tiny_run):
    for name, content in contents(tiny_run).items():
        relative = name.relative_to(tiny_run)
        bucket.objects[f"runs/a/{relative}"] = content
        bucket.objects[f"runs/more/b/{relative}"] = content.replace(b"  steps: 12\n", b"  steps: 20\n")
    bucket.generations.update(dict.fromkeys(bucket.objects, 1))
    outcome = children.start("runs", "gs://bucket/runs", "--json", environment=bucket.environment).wait()
    found = {run["path"]: run["status"] for run in json.loads(outcome.out)}
    assert found == {"gs://bucket/runs/a": "finished", "gs://bucket/runs/more/b": "unfinished"}, outcome.err
