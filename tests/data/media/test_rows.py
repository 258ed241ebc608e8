import logging
import os
import shutil

import numpy as np
import pytest

from lmc.config import DataConfig
from lmc.data.loader import open_data
from lmc.data.rows.packing import pack
from lmc.errors import RunError, UserError
from tests.data.media.making import beep, chat, film, folder, grey, opened, shades, texts, train_batch, valid_batch

TILE = "<image: 4 tokens>"
TILED = {"model.image.tiling": "aspect", "model.image.max_tiles": 6, "model.image.thumbnail": True}


def turn(question, answer="A"):
    return f"User:\n{question}\nAssistant:\n[{answer}$]"


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Records of every mix. Each answer gives the shades of its own pictures and frames."""
    rng, records = np.random.default_rng(0), []
    for _ in range(60):
        levels = (10 * rng.integers(1, 9, rng.integers(0, 3))).tolist()
        media = {"image": [f"{level}.png" for level in levels], "audio": ["a.wav", "b.wav"][: rng.integers(0, 3)]}
        video = rng.random() < 0.3
        records.append(chat("Q" * rng.integers(1, 9), str(levels + [200] * video), **media, video=["v.mp4"] * video))
    files = {f"{level}_png": grey(level) for level in range(10, 90, 10)}
    files |= {"a_wav": beep(0.05), "b_wav": beep(0.1), "v_mp4": film([200] * 3)}
    return folder(tmp_path_factory.mktemp("mixed"), records, **files)


def test_placeholders_expand_to_features_and_only_answers_train(tmp_path):
    records = [chat("a<image>b<audio>c<video>", "A", image="a.png", audio="a.wav", video="v.mp4"), chat("Q", "<image>")]
    data = opened(folder(tmp_path, records, a_png=grey(50), a_wav=beep(0.11), v_mp4=film([40, 90, 140])))
    batch = valid_batch(data)
    assert texts(data) == [turn(f"a{TILE}b<audio: 6 tokens>c<video: 8 tokens>"), turn("Q", "<image>")]
    assert batch.media["audio"].index[0][batch.media["audio"].index[0] >= 0].tolist() == [0, 1, 2, 3, 4, 5]
    assert shades(batch, 0) == [50] and shades(batch, 0, "video") == pytest.approx([40, 140], abs=2)
    assert data.tokenizer.vocab_size == 257
    for media in batch.media.values():
        assert (media.index[1:] == -1).all() and not media.slots[1:].any() and not batch.tokens[media.index >= 0].any()


@pytest.mark.parametrize("slots", [{}, {"image_slots": 2, "audio_slots": 3, "video_slots": 2}])
def test_packed_records_keep_their_own_media_in_fixed_shapes(mixed, slots):
    data = opened(mixed, packing_buffer=25, length=200, **slots)
    batches, seen = list(data.eval_batches("valid", 4, range(4))), 0
    assert len({str([leaf.shape for media in batch.media.values() for leaf in media]) for batch in batches}) == 1
    assert all(data.slots("valid")[name.removesuffix("_slots")] == count for name, count in slots.items())
    assert max(batch.segments.max() for batch in batches) >= 3
    for batch in batches:
        for row, segments in enumerate(batch.segments):
            for segment in range(1, segments.max() + 1):
                answer = data.tokenizer.decode(batch.targets[row][(segments == segment) & (batch.weights[row] > 0)])
                frames = [round(shade, -1) for shade in shades(batch, row, "video", segment)[:1]]
                assert answer == f"{shades(batch, row, 'image', segment) + frames}<|endoftext|>"
                seen += 1
    assert seen == 60


def test_packs_respect_every_capacity_and_hold_each_item_once():
    rng = np.random.default_rng(1)
    sizes, needs = rng.integers(1, 11, 200), rng.integers(0, 3, (200, 2))
    packs = pack(sizes.tolist(), 20, needs.tolist(), [4, 2])
    assert sorted(index for chosen in packs for index in chosen) == list(range(200))
    for number, chosen in enumerate(packs):
        room = np.array([20 - sizes[chosen].sum(), *([4, 2] - needs[chosen].sum(0))])
        assert room.min() >= 0
        assert not any((room >= [sizes[i], *needs[i]]).all() for later in packs[number + 1 :] for i in later)


def test_rows_depend_only_on_the_data_the_seed_and_the_step(mixed, tmp_path):
    first = opened(mixed, packing_buffer=25, workers=1)
    moved = opened(shutil.copytree(mixed, tmp_path / "moved"), packing_buffer=25, workers=3, cache_dir=str(tmp_path))
    whole, part = train_batch(first, 7), train_batch(moved, 7, [1, 3])
    assert first.fingerprint == moved.fingerprint
    np.testing.assert_array_equal(whole.tokens[1::2], part.tokens)
    for kind, media in whole.media.items():
        np.testing.assert_array_equal(media.slots[1::2], part.media[kind].slots)
        np.testing.assert_array_equal(media.index[1::2], part.media[kind].index)
    assert (train_batch(opened(mixed, packing_buffer=25, seed=1), 7).tokens != whole.tokens).any()


def test_plain_text_mixes_with_media_in_the_same_shapes(mixed, tmp_path):
    (tmp_path / "book.txt").write_text("word " * 400)
    data = opened("", mixture=[f"chat:{mixed}=1", f"text:{tmp_path / 'book.txt'}=1"])
    both, only_text = train_batch(data), train_batch(data, rows=[1])
    assert (both.weights[1::2] == 1).all() and (both.weights[::2] == 0).any()
    for kind, media in only_text.media.items():
        assert media.slots.shape[1:] == both.media[kind].slots.shape[1:] and (media.index == -1).all()


def test_truncation_never_cuts_a_medium(tmp_path):
    records = [chat("Q", "A", "<image><image>", "B", images=["a.png"] * 2), chat("<image>", "C", image="b.png")]
    path = folder(tmp_path, records, a_png=grey(10), b_png=grey(99))
    for length in range(23, 50, 3):
        data = opened(path, length=length, splits=["valid"])
        batch = valid_batch(data)
        assert shades(batch, 0) == [10, 10] * (length >= 48) and shades(batch, 1) == [99]
        assert ((batch.media["image"].index >= 0).sum(1) % 4 == 0).all()


def test_a_record_whose_media_crowd_out_its_answer_is_dropped_by_number(tmp_path):
    records = [chat("0123456789", "A", images=["a.png"] * 2), chat("<image>", "C", image="b.png")]
    data = opened(folder(tmp_path, records, a_png=grey(10), b_png=grey(99)), length=32)
    assert next(data.reports()).places["records left with nothing to train on"] == [f"{tmp_path}/train.jsonl, line 1"]
    assert texts(data) == [turn(TILE, "C")] and shades(valid_batch(data), 0) == [99]


@pytest.mark.parametrize(
    ("options", "laid_out"),
    [
        ({"wrapper": "nvlm"}, "<Image><image: 12 tokens></Image>"),
        ({"wrapper": "internvl", "thumbnail": False}, "<img><image: 8 tokens></img>"),
        ({"tile_tags": True}, f"<tile_1>{TILE}<tile_2>{TILE}<tile_global_thumbnail>{TILE}"),
        ({"tile_tags": True, "max_tiles": 1}, f"<tile_global_thumbnail>{TILE}"),
        (
            {"wrapper": "smolvlm", "tiling": "smolvlm", "max_tiles": 4},
            f"~<row_1_col_1>{TILE}~<row_1_col_2>{TILE}\n\n~<global-img>{TILE}~",
        ),
    ],
)
def test_tags_and_wrappers_surround_the_tiles(tmp_path, options, laid_out):
    path = folder(tmp_path, [chat("<image>", "A", image="a.png")], a_png=grey(1, (16, 8)))
    data = opened(path, TILED | {f"model.image.{name}": value for name, value in options.items()}, length=200)
    assert texts(data) == [turn(laid_out.replace("~", "<fake_token_around_image>"))]


@pytest.mark.parametrize(("options", "tiles"), [({}, 7), ({"length": 40}, 5), ({"image_slots": 3}, 3)])
def test_a_picture_gets_fewer_tiles_until_its_record_fits(tmp_path, options, tiles):
    data = opened(folder(tmp_path, [chat("<image>", "A", image="a.png")], a_png=grey(1, (48, 8))), TILED, **options)
    assert texts(data) == [turn(f"<image: {4 * tiles} tokens>")]
    counted = {"records with fewer tiles": 1} if options else {}
    assert data.left_out("train") == data.left_out("valid") == counted
    assert ("1 record with fewer tiles" in data.describe()[1]) == bool(options)


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"image": "gone.png"}, r"the image .*gone.png does not exist"),
        ({"image": "bad.bin"}, r"the image .*bad.bin: it is damaged"),
        ({"audio": "bad.bin"}, r"the audio .*bad.bin: it is damaged"),
        ({"video": "bad.bin"}, r"the video .*bad.bin: it is damaged"),
        ({"image": "pipe"}, "it is not a file"),
        ({"images": ["a.png"] * 3}, r"needs 3 image slots, but a row has 2 \(data.image_slots\)"),
    ],
)
def test_a_bad_file_is_named_with_its_record_and_can_be_skipped(tmp_path, fields, why):
    path = folder(
        tmp_path, [chat("Q", "A", image="a.png"), chat("Q", "B", **fields)], a_png=grey(1), bad_bin=b"no" * 99
    )
    os.mkfifo(path / "pipe")
    with pytest.raises(UserError, match=rf"train.jsonl, line 2: .*{why}.*--data.skip_bad"):
        opened(path, image_slots=2)
    assert texts(opened(path, image_slots=2, skip_bad=1)) == [turn(f"{TILE}\nQ")]


def test_damage_past_the_header_stops_the_run_or_loses_only_its_own_weight(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lmc"), "propagate", True)
    records = [chat("Q", "A", image="a.png"), chat("Q", "B", image="cut.png")]
    path = folder(tmp_path, records, a_png=grey(70), cut_png=grey(1, (300, 300))[:80])
    with pytest.raises(UserError, match=rf"{path}/train.jsonl, line 2: the image {path}/cut.png cannot be read"):
        train_batch(opened(path))
    data = opened(path, skip_bad=1, packing_buffer=9)
    batch = valid_batch(data)
    assert data.tokenizer.decode(batch.targets[batch.weights > 0]) == "A<|endoftext|>" and shades(batch, 0) == [70]
    assert "valid.jsonl, line 2" in caplog.text


def test_the_cache_follows_changes_in_the_media(tmp_path):
    path = folder(
        tmp_path, [chat("<audio>", "A", audio="a.wav"), chat("<audio>", "B", audio="b.wav")], a_wav=beep(0.03)
    )
    assert texts(opened(path, skip_bad=1)) == [turn("<audio: 2 tokens>")]
    (path / "a.wav").write_bytes(beep(0.05))
    (path / "b.wav").write_bytes(beep(0.01))
    assert texts(opened(path, skip_bad=1)) == [turn("<audio: 3 tokens>"), turn("<audio: 1 tokens>", "B")]


def test_media_may_lie_in_another_folder(tmp_path):
    elsewhere = folder(tmp_path / "pictures", [], a_png=grey(33))
    data = opened(folder(tmp_path / "data", [chat("Q", "A", image="a.png")]), media_root=str(elsewhere))
    assert shades(valid_batch(data), 0) == [33]


def test_mock_answers_follow_from_the_media():
    data = opened("image,video,audio", dataset="mock", splits=["valid"])
    batch = valid_batch(data, 6)
    answers = [text.rpartition("[")[2] for text in texts(data, batch)]
    assert answers == [f"{answer}$]" for answer in ("red", "brighter", "low", "green", "darker", "middle")]
    assert batch.media["image"].slots[[0, 3], 0].mean((1, 2)).argmax(-1).tolist() == [0, 1]
    assert np.sign([np.diff(shades(batch, row, "video"))[0] for row in (1, 4)]).tolist() == [1, -1]
    assert np.diff(batch.media["audio"].slots[[2, 5], 0].mean(1).argmax(-1)) > 0


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"dataset": "mock", "path": ""}, "holds media"),
        ({"dataset": "text", "max_pixels": 2}, "data.max_pixels does not apply"),
    ],
)
def test_media_options_need_a_model_that_reads_media(options, why):
    with pytest.raises(UserError, match=why):
        open_data(DataConfig(**{"path": "builtin:pydoc"} | options), 0)


def test_a_table_whose_first_row_has_no_picture_is_not_taken_for_plain_text(tmp_path):
    records = [{"text": "none", "image": None}, {"text": "grey", "image": "a.png"}]
    data = opened(folder(tmp_path, records, a_png=grey(70)), dataset="hf", skip_bad=1)
    assert shades(valid_batch(data), 0) == [70]


def test_a_decoder_that_runs_out_of_memory_stops_the_loader_and_skips_nothing(monkeypatch):
    def dies(*_):
        raise MemoryError

    data = opened("image", dataset="mock", skip_bad=99)
    monkeypatch.setattr("lmc.data.rows.collate.decode_image", dies)
    with pytest.raises(RunError, match="Memory ran out while the image held in the record"):
        train_batch(data)
