"""A stream that is split among hosts."""

import json
import signal
from collections import Counter
from contextlib import closing

import pytest

from lmc.data.rows.lanes import joined_state
from lmc.data.sources import opening
from lmc.data.token_cache import SplitTokens
from lmc.weights.run_folder import RunFolder
from tests.data.samples import assert_same, chat, marked, opened, prose, steps, write
from tests.runs import STEP, TINY, metrics

OPTIONS = {"streaming": True, "stream_buffer": 10, "stream_lanes": 4, "batch_size": 8, "length": 48}
DOCUMENTS = [{"text": line} for line in prose(160).splitlines()]
CHATS = [chat(f"{number:03}", "A") for number in range(160)]


def shards(folder, records, count):
    for number in range(count):
        write(folder / f"train-{number:02}.jsonl", records[number::count])
    write(folder / "validation.jsonl", records[:2])
    return folder


@pytest.mark.parametrize("mixed", [False, True])
def test_lanes_give_the_same_rows_on_any_hosts_and_after_any_resume(tmp_path, mixed):
    items = [f"hf:{shards(tmp_path / 'set', DOCUMENTS, 2)}=2"] + [f"{write(tmp_path / 'a.txt', prose())}=1"] * mixed
    data, state = opened("", mixture=items, **OPTIONS), None
    whole = steps(data, 24)
    assert marked(data, whole) != marked(data, steps(opened("", mixture=items, **OPTIONS | {"stream_lanes": 2}), 24))
    for start, hosts in zip(range(0, 24, 6), [2, 8, 1, 4], strict=True):
        states = []
        for rows in (slice(8 * host // hosts, 8 * (host + 1) // hosts) for host in range(hosts)):
            with closing(data.train_batches(start, range(8)[rows], state)) as batches:
                some = [next(batches) for _ in range(6)]
                states.append(json.loads(json.dumps(batches.state())))
            assert_same(some, [[leaf[rows] for leaf in batch[:5]] for batch in whole[start : start + 6]])
        state = joined_state(states)
    assert sorted(state) == list("0123") and all((mark[0] if mixed else mark)["draw"] for mark in state.values())


@pytest.mark.parametrize(("below", "files"), [("", 1), ("", 2), ("", 3), ("", 8), ("data", 20)])
def test_the_lanes_together_train_each_record_once_a_pass(tmp_path, below, files):
    pytest.importorskip("datasets")
    shards(tmp_path / below, CHATS[: 160 - 160 % (4 * files)], files)
    data, count = opened(tmp_path, "hf", **OPTIONS), 160 - 160 % (4 * files)
    seen = Counter(marked(data, steps(data, count // 4)))
    assert len(seen) == count and set(seen.values()) == {2}


def test_in_a_mixture_every_batch_is_mixed_and_other_sources_keep_their_epochs(tmp_path):
    others = shards(tmp_path / "others", [chat(f"x{number}", "A") for number in range(40)], 1)
    items = [f"hf:{shards(tmp_path / 'set', CHATS, 1)}=1", f"chat:{others}=1"]
    data = opened("", mixture=items, **OPTIONS | {"stream_lanes": 8})
    batches = [[row for row in marked(data, [batch]) if "\nx" in row] for batch in steps(data, 10)]
    assert {len(rows) for rows in batches} == {4} and len({row for rows in batches for row in rows}) == 40


@pytest.mark.parametrize(("sizes", "opens"), [((40, 40, 40, 40), {1}), ((70, 10, 70, 10), {0, 1, 2, 3})])
def test_a_host_tokenises_only_its_lane_and_reads_only_its_files_if_they_are_even(tmp_path, monkeypatch, sizes, opens):
    for number, size in enumerate(sizes):
        write(tmp_path / f"train-{number}.jsonl", CHATS[sum(sizes[:number]) :][:size])
    write(tmp_path / "valid.jsonl", CHATS[:2])
    data, paths, places = opened(tmp_path, "hf", **OPTIONS), set(), set()
    read, build = opening.read_records, SplitTokens.build
    monkeypatch.setattr(opening, "read_records", lambda path, **more: paths.add(path.name) or read(path, **more))
    monkeypatch.setattr(SplitTokens, "build", lambda *all: places.update(r.where for r in all[1]) or build(*all))
    steps(data, 40, rows=[2, 3])
    assert paths == {f"train-{number}.jsonl" for number in opens} and len(places) == 40


@pytest.mark.slow
def test_two_hosts_split_a_stream_and_one_resumes_it(children, command, tmp_path):
    train = ["train", *TINY, f"--data-path={shards(tmp_path / 'set', DOCUMENTS, 2)}/*.jsonl", "--data.streaming"]
    train += ["--data.stream_buffer=10"]
    saved = f"--model-save-dir={tmp_path}/runs"
    outcomes = children.job(*train, saved, traps=(None, (STEP, 5, signal.SIGTERM)))
    assert [outcome.status for outcome in outcomes] == [143, 143], outcomes
    assert "Resuming from step 6" in command(*train, saved, "--mesh.data=1").err
    [run] = (tmp_path / "runs").iterdir()
    assert RunFolder(run).config().data.stream_lanes == 2
    assert command(*train, "--mesh.data=1", "--data.stream_lanes=2", f"--run-dir={tmp_path}/alone").status == 0
    assert metrics(run) == [pytest.approx(line, rel=1e-4) for line in metrics(tmp_path / "alone")]
    assert "must divide" in command(*train, saved, "--data.stream_lanes=3").err
