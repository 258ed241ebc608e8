"""lmc prepare: its shards train as their source does, whoever wrote them and however often it was stopped."""

import gzip
import json
import os
import signal
import subprocess
import sys
import time

import pytest

from lmc.config.data import DataConfig
from lmc.config.model import ModelConfig
from lmc.data import remote
from lmc.data.cache import DiskCache
from lmc.data.loader import open_data
from lmc.data.preparing import plan
from lmc.data.preparing.worker import Worker
from lmc.data.tally import IN_WINDOWS
from lmc.data.tokenizers import BYTES
from lmc.data.tokens import stored_rows
from lmc.errors import UserError
from tests.data.samples import assert_same, chat, everything, opened, prose, steps, subword_tokenizer, write
from tests.runs import STEP, TINY, checksums, metrics

LINES = prose(240).splitlines()
DOCUMENTS = [{"text": f"{number} {line}"} for number, line in enumerate(LINES)]
CHATS = [chat(f"Q{number}", line, "And?", "No.") for number, line in enumerate(LINES[:90])]


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    monkeypatch.setattr(plan, "SMALLEST", 2500)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # as a worker leaves it


@pytest.fixture
def prepare(command, tmp_path):
    def run(path, *flags, out=None, status=0):
        out = out or tmp_path / "out"
        outcome = command("prepare", "--dataset=text", f"--data-path={path}", f"--out={out}", "--workers=1", *flags)
        assert outcome.status == status, outcome.err
        return outcome

    return run


@pytest.fixture
def documents(tmp_path):
    return write(tmp_path / "a.jsonl", DOCUMENTS)


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_trains_alike(shards, source, dataset="text", made_with=(), **options):
    ours, theirs = opened(shards, "tokens", **options), opened(source, dataset, **options | dict(made_with))
    assert (ours.tokenizer.fingerprint, ours.splits) == (theirs.tokenizer.fingerprint, theirs.splits)
    assert ours.prompt_format == theirs.prompt_format and ours.config.length == theirs.config.length
    for own, other in zip(ours.reports(), theirs.reports(), strict=True):
        assert own[2:6] == other[2:6] or (own.trained == other.trained and IN_WINDOWS in other.counts)
    assert_same(steps(ours, 20), steps(theirs, 20))
    assert_same(everything(ours, size=16), everything(theirs, size=16))
    return ours


@pytest.mark.parametrize("kind", ["lines", "packed", "table", "parquet", "folder", "tail", "few"])
def test_documents_in_any_file_are_divided_and_train_as_their_source_does(prepare, tmp_path, documents, kind):
    path, options = documents, {"holdout": "tail"} if kind == "tail" else {}
    if kind == "lines":
        write(path, b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n").strip())
    elif kind == "packed":
        path = write(tmp_path / "a.jsonl.gz", gzip.compress(path.read_bytes()))
        plan.SMALLEST = 500
    elif kind == "table":
        path = write(tmp_path / "a.csv", "text\n" + "".join(f"{record['text']}\n" for record in DOCUMENTS))
    elif kind == "parquet":
        arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        parquet.write_table(arrow.Table.from_pylist(DOCUMENTS), path := tmp_path / "a.parquet", row_group_size=100)
    elif kind == "folder":
        path = tmp_path / "folder"
        for first in range(0, 240, 20):
            write(
                path / f"{'train' if first > 20 else 'valid' if first else 'test'}-{first}.jsonl",
                DOCUMENTS[first:][:20],
            )
    elif kind == "few":
        write(path, DOCUMENTS[:4])
    table = prepare(path, *(f"--data.{name}={value}" for name, value in options.items())).out
    assert len(list(tmp_path.glob("out/train/*.ds"))) >= (1 if kind == "few" else 2)
    data = assert_trains_alike(tmp_path / "out", path, made_with=options)
    assert_trains_alike(tmp_path / "out", path, made_with=options, packing_buffer=10)
    assert f"{next(data.reports()).tokens:,}" in table.splitlines()[1]


@pytest.mark.parametrize("kind", ["char", "bpe", "sentencepiece", "words"])
def test_one_long_text_is_divided_without_changing_a_token(prepare, tmp_path, kind):
    path, options = write(tmp_path / "a.txt", prose(400)), {"tokenizer": kind}
    if kind in ("bpe", "sentencepiece"):
        subword_tokenizer(tmp_path / kind, kind)
        options = {"tokenizer": str(tmp_path / kind)}
    prepare(path, "--dataset=wt2" if kind == "words" else f"--tokenizer={options['tokenizer']}")
    assert len(list(tmp_path.glob("out/train/*.ds"))) > 2
    assert_trains_alike(tmp_path / "out", path, *(["wt2"] if kind == "words" else ["text", options]), shuffle=True)


def test_a_tokenizer_is_trained_on_what_trains(prepare, tmp_path, documents):
    prepare(documents, "--tokenizer=bpe:300")
    assert_trains_alike(tmp_path / "out", documents, made_with={"tokenizer": "bpe:300"})
    assert opened(tmp_path / "out", "tokens", tokenizer="bpe:300").tokenizer.vocab_size == 300


def test_chats_keep_their_masks_counts_and_layout(prepare, tmp_path):
    tools = {"tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}]}
    path = write(tmp_path / "a.jsonl", [*CHATS, chat("Q", "A") | tools, chat("Q", "bad") | {"label": False}, {"x": 1}])
    flags, made_with = ["--dataset=chat", "--data.skip_bad=1"], {"skip_bad": 1}
    prepare(path, *flags)
    for options in ({}, {"packing_buffer": 10, "eval_length": 24}):
        data = assert_trains_alike(tmp_path / "out", path, "chat", made_with, fit_length=True, **options)
    assert data.layout == opened(path, "chat", length=512, skip_bad=1).layout | {"data.prompt_format": "plain"}
    with pytest.raises(UserError, match=r"has records of up to \d+ tokens, and a row has 40"):
        opened(tmp_path / "out", "tokens", length=40)
    with pytest.raises(UserError, match=r"prepared with data\.prompt_format plain, but the run also has chatml"):
        opened(tmp_path / "out", "tokens", fit_length=True, prompt_format="chatml")
    prepare(path, *flags, "--tgt_len=40", out=tmp_path / "cut")
    assert_trains_alike(tmp_path / "cut", path, "chat", made_with, length=40)


def test_a_smaller_share_can_validate(prepare, tmp_path, documents):
    prepare(documents, "--valid-share=0.03")
    train, valid = (report.counts["records read"] for report in opened(tmp_path / "out", "tokens").reports())
    assert train + valid == 240 and 2 <= valid <= 14


def test_a_stopped_job_does_only_what_is_missing(prepare, tmp_path, documents, monkeypatch):
    prepare(documents, out=tmp_path / "whole")
    ran, run = [], Worker.run

    def stopping(worker, number):
        ran.append(number)
        if ran == [0, 1, 2]:
            raise KeyboardInterrupt
        run(worker, number)

    monkeypatch.setattr(Worker, "run", stopping)
    prepare(documents, status=130)
    with pytest.raises(UserError, match="lmc prepare has not finished"):
        opened(tmp_path / "out", "tokens")
    assert "differs in data.tokenizer" in prepare(documents, "--tokenizer=char", status=2).err
    write(tmp_path / "out/train/000000.ds", b"cut")
    prepare(documents)
    assert ran[3:6] == [0, 2, 3] and files(tmp_path / "out") == files(tmp_path / "whole")
    (tmp_path / "out/valid/000001.ds.index").unlink()
    ran.clear()
    prepare(documents)
    assert ran == [1] and files(tmp_path / "out") == files(tmp_path / "whole")
    write(tmp_path / "out/config.yaml", "seed: 1")  # Beside tokenizer/, it makes the folder look like a run's.
    prepare(documents)
    assert ran == [1]


def test_what_cannot_be_prepared_is_refused_by_name(prepare, tmp_path, documents):
    bad = write(tmp_path / "bad.jsonl", [*DOCUMENTS[:100], {"body": "x"}, *DOCUMENTS[100:], {"body": "y"}])
    assert "bad.jsonl, line 101: there is no field 'text'" in prepare(bad, status=2).err
    assert "has 2 bad records, which is more than" in prepare(bad, "--data.skip_bad=1", status=2).err
    assert "2 bad records skipped" in prepare(bad, "--data.skip_bad=2").out
    assert "differs in the source's contents" in prepare(documents, status=2).err
    assert "is not empty" in prepare(documents, out=tmp_path, status=2).err
    assert "in the data's own folder" in prepare(tmp_path, status=2).err
    assert "pattern would match" in prepare(f"{tmp_path}/**", status=2).err
    assert "token_dtype does not apply" in prepare(documents, "--data.token_dtype=uint32", status=2).err
    assert "does not apply" in prepare(documents, "--data.prompt_format=chatml", out=tmp_path / "unused", status=2).err
    assert not (tmp_path / "unused").exists()
    assert "data.mixture" in prepare("", f"--data.mixture={documents}=1", status=2).err
    assert "needs --executor slurm" in prepare(documents, "--sbatch=--time=5", status=2).err
    media = write(tmp_path / "media.jsonl", [record | {"image": "a.png"} for record in CHATS])
    assert "line 1 has media" in prepare(media, "--dataset=chat", out=tmp_path / "other", status=2).err


def test_nothing_of_the_users_is_replaced_or_deleted(prepare, tmp_path, documents):
    write(tmp_path / "run/config.yaml", "seed: 1")
    write(tmp_path / "run/tokenizer/tokenizer.json", "mine")
    assert "is not empty" in prepare(documents, out=tmp_path / "run", status=2).err
    assert files(tmp_path / "run") == {"config.yaml": b"seed: 1", "tokenizer/tokenizer.json": b"mine"}
    prepare(write(tmp_path / "bad.jsonl", [{"body": "x"}, *DOCUMENTS]), "--tokenizer=char", status=2)
    for name in ("train/a.jsonl", "tokenizer/notes.txt"):
        own = write(tmp_path / "out" / name, DOCUMENTS)
        assert f"did not make {name}" in prepare(documents, status=2).err
        own.unlink()
    write(tmp_path / "out/valid/000099.ds", b"of the attempt that failed")
    prepare(documents)
    prepare(documents, out=tmp_path / "new")
    assert files(tmp_path / "out") == files(tmp_path / "new")


def test_a_task_that_outlives_its_job_writes_nothing(prepare, tmp_path, monkeypatch):
    path, late = write(tmp_path / "a.jsonl", [record | {"title": "t"} for record in DOCUMENTS]), []
    with monkeypatch.context() as patch:
        patch.setattr(Worker, "run", lambda worker, number: late.append(worker))
        prepare(path, "--data.text_field=title", status=75)
    prepare(path)
    before = files(tmp_path / "out")
    with pytest.raises(UserError, match="Another lmc prepare has taken"):
        late[0].run(0)
    assert files(tmp_path / "out") == before


def test_the_manifest_is_the_same_wherever_the_source_lies(prepare, tmp_path):
    for place in ("here", "there"):
        path = write(tmp_path / place / "a.jsonl", [{"body": "x"}, *DOCUMENTS[:50]])
        assert "a.jsonl, line 1" in prepare(path, "--data.skip_bad=1", out=tmp_path / f"from-{place}").out
    assert files(tmp_path / "from-here") == files(tmp_path / "from-there")


def test_the_cache_is_kept_within_its_limit(prepare, tmp_path, documents):
    DiskCache(str(tmp_path / "cache")).value("old", lambda: 1)
    [entry] = tmp_path.glob("cache/*/index")
    prepare(documents, f"--data.cache_dir={tmp_path}/cache", "--data.cache_gb=1e-9")
    assert not entry.exists()


def test_workers_default_to_those_of_the_data(command, tmp_path, documents, monkeypatch):
    asked = []
    monkeypatch.setattr("lmc.data.preparing.executors.run_locally", lambda *_, workers: asked.append(workers))
    command("prepare", "--dataset=text", f"--data-path={documents}", f"--out={tmp_path}/out", "--data.workers=3")
    assert asked == [3]


def test_a_model_that_reads_images_trains_on_chats_in_blocks(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(stored_rows, "SMALL", 0)
    prepare(write(tmp_path / "a.jsonl", CHATS), "--dataset=chat")
    config = DataConfig(dataset="tokens", path=str(tmp_path / "out"), batch_size=2)
    seeing = open_data(config, 0, model=ModelConfig().replace({"image.encoder.kind": "siglip"}))
    assert_same(steps(seeing, 3), steps(open_data(config, 0), 3))


def test_shards_that_are_damaged_or_of_another_tokenizer_are_refused(prepare, tmp_path, documents):
    prepare(documents, "--tokenizer=char")
    out, shard = tmp_path / "out", tmp_path / "out/train/000001.ds"
    with pytest.raises(UserError, match="prepared with another tokenizer"):
        open_data(DataConfig(dataset="tokens", path=str(out)), 0, BYTES)
    assert opened(out, "text", tokenizer="char", special_tokens=["<x>"]).tokenizer.specials["<x>"]
    for content, message in ((shard.read_bytes()[::-1], "is damaged"), (b"ab", "is cut short")):
        write(shard, content)
        with pytest.raises(UserError, match=rf"000001\.ds {message}"):
            opened(out, "tokens")
    write(out / "manifest.json", b"")
    with pytest.raises(UserError, match=r"manifest\.json is missing or damaged"):
        opened(out, "tokens", tokenizer="byte")


def test_a_bucket_holds_the_same_shards_as_a_disk(prepare, gs, tmp_path, documents):
    prepare(documents)
    prepare(documents, out="gs://bucket/out")
    assert {name.removeprefix("out/"): data for name, data in gs.objects.items()} == files(tmp_path / "out")
    assert_trains_alike("gs://bucket/out", documents)
    assert opened("gs://bucket/out/train/*.ds", "tokens", tokenizer=str(tmp_path / "out/tokenizer")).steps_per_epoch


def test_shards_are_read_from_the_hub(prepare, hub, tmp_path, documents):
    plan.SMALLEST = 10**6
    prepare(documents)
    hub.push("datasets/me/shards", files(tmp_path / "out"))
    assert_trains_alike("hf://datasets/me/shards", documents)


@pytest.mark.slow
def test_a_run_on_shards_is_the_run_on_their_source(prepare, train_tiny, tiny_run, tiny_text, tmp_path, command):
    prepare(tiny_text)
    assert train_tiny(tmp_path / "run", "--dataset=tokens", f"--data-path={tmp_path}/out").status == 0
    assert metrics(tmp_path / "run") == metrics(tiny_run)
    assert json.loads(command("eval", tmp_path / "run", "--mesh.data=1", "--json").out)["held_out"]


@pytest.mark.slow
def test_any_number_of_workers_writes_the_same_bytes(prepare, tmp_path, documents):
    prepare(documents)
    prepare(documents, "--workers=2", "--executor=local", out=tmp_path / "two")
    assert files(tmp_path / "two") == files(tmp_path / "out")


@pytest.mark.slow
def test_a_killed_worker_ends_the_command_which_then_goes_on(prepare, tmp_path, documents):
    """Every process loads the plug-in, and a worker that does so while the file `armed` exists is killed."""
    armed = write(tmp_path / "armed", "")
    code = f"import os\nif os.getpid() != {os.getpid()} and os.path.exists({str(armed)!r}): os.kill(os.getpid(), 9)"
    flags = ["--workers=2", f"--plugin={write(tmp_path / 'killer.py', code)}"]
    assert "A worker was killed" in prepare(documents, *flags, status=75).err
    armed.unlink()
    prepare(documents, *flags)
    assert_trains_alike(tmp_path / "out", documents)


@pytest.mark.slow
def test_slurm_gets_an_array_that_does_the_job(prepare, tmp_path, documents, monkeypatch):
    """The stand-in for sbatch keeps the script, and runs it for each index."""
    script = 'cp "${@: -1}" script; for i in 0 1; do SLURM_ARRAY_TASK_ID=$i SLURM_NODELIST=a bash script || exit; done'
    write(tmp_path / "bin/sbatch", f"#!/bin/bash\n{script}; echo Submitted batch job 7").chmod(0o755)
    write(tmp_path / "bin/scontrol", "#!/bin/bash\necho a").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setattr("lmc.data.preparing.clusters.ARRAY", 2)
    monkeypatch.chdir(tmp_path)
    prepare(documents)
    prepare(documents, "--executor=slurm", "--sbatch=--partition=cpu", out=tmp_path / "slurm")
    assert files(tmp_path / "slurm") == files(tmp_path / "out")
    lines = (tmp_path / "script").read_text().splitlines()
    assert {"#SBATCH --partition=cpu", "#SBATCH --array=0-1%1", "#SBATCH --wait"} <= set(lines)


@pytest.mark.full
@pytest.mark.skipif(not os.environ.get("LMC_TEST_SLURM"), reason="LMC_TEST_SLURM does not allow jobs on a real Slurm")
def test_a_real_slurm_writes_the_same_bytes(prepare, tmp_path, documents, monkeypatch):
    monkeypatch.chdir(tmp_path)
    prepare(documents)
    prepare(documents, "--executor=slurm", "--workers=2", out=tmp_path / "slurm")
    assert files(tmp_path / "slurm") == files(tmp_path / "out")


@pytest.mark.full
def test_a_real_ray_writes_the_same_bytes(prepare, tmp_path, documents, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # which keeps it on loopback
    ray = pytest.importorskip("ray")
    # Even with no dashboard and no statistics, that server would ask the clouds' metadata services where it runs.
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *arguments, **options: None)
    prepare(documents)
    ray.init("local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=10**8)
    try:
        prepare(documents, "--executor=ray", "--workers=2", out=tmp_path / "ray")
    finally:
        ray.shutdown()
    assert files(tmp_path / "ray") == files(tmp_path / "out")


@pytest.mark.slow
def test_faults_of_a_real_store_change_no_shard_and_no_row(prepare, s3, tmp_path, documents, monkeypatch):
    monkeypatch.setattr(remote, "FIRST_PAUSE", 0.01)
    for name, value in {"SMALL": 0, "BLOCK": 256, "GROUP": 8}.items():
        monkeypatch.setattr(stored_rows, name, value)
    prepare(documents)
    s3.fault_every = 17
    prepare(documents, out="s3://bucket/out")
    for options in ({}, {"packing_buffer": 10}):
        there, here = (opened(path, "tokens", length=16, **options) for path in ("s3://bucket/out", tmp_path / "out"))
        assert there.fingerprint == here.fingerprint
        assert_same(steps(there, 150), steps(here, 150))
    assert s3.faults > 20
    s3.fault_every = 0
    remote.filesystem("s3://bucket").pipe_file("s3://bucket/out/train/000001.ds", b"cut")
    with pytest.raises(UserError, match=r"s3://bucket/out/train/000001\.ds is cut short"):
        opened("s3://bucket/out", "tokens")


@pytest.mark.full
def test_prepare_into_a_bucket_train_on_two_hosts_kill_and_resume(s3, children, tmp_path):
    """With the product's own sizes: over 4 million tokens train, so they are read in blocks."""
    write(tmp_path / "a.jsonl", [{"text": f"{n} {' '.join(LINES[n % 200 :][:30])}"} for n in range(6000)])
    remote.filesystem("s3://bucket").put_file(str(tmp_path / "a.jsonl"), "s3://bucket/corpus/a.jsonl")
    s3.fault_every, folder = 41, "s3://bucket/shards"
    flags = ["prepare", "--dataset=text", "--data-path=s3://bucket/corpus/*.jsonl", f"--out={folder}", "--workers=2"]
    flags.append("--valid-share=0.001")
    with subprocess.Popen([sys.executable, "-m", "lmc", *flags], stderr=subprocess.PIPE) as killed:
        while killed.poll() is None and not remote.filesystem(folder).exists(f"{folder}/.unfinished/done/0"):
            time.sleep(0.05)
        killed.kill()
        killed.communicate(timeout=60)  # Its workers hold the pipe until they end too.
    assert killed.returncode == -signal.SIGKILL
    assert subprocess.run([sys.executable, "-m", "lmc", *flags]).returncode == 0
    assert opened(folder, "tokens")._rows["train"][0].in_blocks

    train = ["train", *TINY, "--dataset=tokens", f"--data-path={folder}", "--packing-buffer-size=50"]
    train.append("--run.eval_batches=2")
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert [host.status for host in children.job(*train, f"--run-dir={whole}")] == [0, 0]
    stopped = children.job(*train, f"--run-dir={broken}", traps=(None, (STEP, 11, signal.SIGKILL)))
    assert stopped[1].status == -signal.SIGKILL and stopped[0].status
    leader, other = children.job(*train, f"--run-dir={broken}")
    assert (leader.status, other.status) == (0, 0) and "esum" in leader.err, leader.err
    assert metrics(broken) == metrics(whole) and checksums(broken) == checksums(whole)
