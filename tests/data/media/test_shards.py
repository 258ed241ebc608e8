import gzip
import json
import lzma
from collections import Counter

import pytest
import yaml

from lmc.errors import UserError
from tests.data.media.making import beep, chat, film, grey, opened, shades, shard, texts, train_batch, valid_batch


def webdataset(path, **options):
    return opened(path, dataset="webdataset", **options)


def energon(path, answer, *, exclude=(), counts=2, **dataset):
    """Two shards to train on and one to validate, each of two samples, as Megatron's converter writes them."""
    names = [f"part-{number:02}.tar" for number in range(3)]
    for number, name in enumerate(names):
        members = {}
        for key in (2 * number, 2 * number + 1):
            members |= {f"{key}.jpg": grey(10 + key), f"{key}.json": chat("Q", f"{answer}{key}")["conversations"]}
        shard(path / name, members)
    field_map = {"image": "jpg", "context": "json[0][value]", "answers": "json[1][value]"}
    files = {
        "dataset.yaml": {"sample_type": {"__class__": "VQASample"}, "field_map": field_map} | dataset,
        "split.yaml": {"split_parts": {"train": ["part-{00..01}.tar"], "val": names[2:]}, "exclude": list(exclude)},
        ".info.yaml": {"shard_counts": dict.fromkeys(names, counts)},
    }
    (path / ".nv-meta").mkdir()
    for name, content in files.items():
        (path / ".nv-meta" / name).write_text(yaml.safe_dump(content))
    return path


def answers(data, batch=None):
    return [text.rpartition("[")[2].removesuffix("$]") for text in texts(data, batch)]


def test_energon_metadata_gives_the_splits_the_fields_and_the_exclusions(tmp_path):
    before = sorted(energon(tmp_path, "a", exclude=["part-00.tar", "part-01.tar/2"]).rglob("*"))
    data = webdataset(tmp_path)
    assert texts(data)[0] == "System:\nAnswer the questions.\nUser:\n<image: 4 tokens>\nQ\nAssistant:\n[a4$]"
    assert [shades(valid_batch(data), row) for row in (0, 1)] == [[14], [15]]
    assert answers(data, train_batch(data)) == ["a3"] * 4
    assert sorted(tmp_path.rglob("*")) == before


def test_only_parts_and_fields_that_have_no_say_are_called_unused(tmp_path, command):
    def unused(folder):
        words = "--dataset=webdataset", f"--data-path={folder}", "--model.image.encoder.kind=siglip", "--json"
        report = json.loads(command("inspect", *words, f"--picture={tmp_path}/rows.png").out)
        return report["splits"][0]["unused_fields"]

    sample = {"png": grey(10), "json": chat("Q", "A") | {"source": "web"}, "npy": b"features"}
    for split in ("train", "val"):
        shard(tmp_path / "plain" / f"{split}-0.tar", {f"0.{part}": value for part, value in sample.items()})
    assert sorted(unused(tmp_path / "plain")) == ["npy", "source"]
    assert unused(energon(tmp_path / "mapped", "a")) == []


def test_samples_that_a_loader_would_make_are_not_guessed_at(tmp_path):
    energon(tmp_path, "a", sample_loader="sample_loader.py:sample_loader", field_map=None)
    with pytest.raises(UserError, match="sample_loader, which is code"):
        webdataset(tmp_path)
    assert answers(webdataset(tmp_path, skip_sample_loader=True))[:2] == ["a4", "a5"]
    assert webdataset(tmp_path, field_map=["caption=json[1][value]"]).splits == ("train", "valid")


def test_counts_are_checked_against_energons_json_too(tmp_path):
    (energon(tmp_path, "a") / ".nv-meta/.info.json").write_text('{"shard_counts": {"part-01.tar": 3}}')
    with pytest.raises(UserError, match=r"part-01\.tar has 2 samples, but .* says 3"):
        webdataset(tmp_path)


def test_a_blend_draws_by_weight_and_passes_on_its_subflavors(tmp_path):
    energon(tmp_path / "one", "a"), energon(tmp_path / "two", "b")
    train = [{"path": "one", "weight": 3}, {"path": "./two", "weight": 1, "subflavors": {"is_llava_training": True}}]
    splits = {"train": {"datasets": train}, "val": {"datasets": [{"path": "one"}, {"path": "two"}]}}
    (blend := tmp_path / "blend.yaml").write_text(yaml.safe_dump({"__class__": "Metadataset", "splits": splits}))
    data = webdataset(blend, batch_size=16)
    drawn = texts(data, train_batch(data))
    assert Counter((text[-4], "Q" in text) for text in drawn) == {("a", True): 12, ("b", False): 4}
    assert answers(data) == ["a4", "a5", "b4", "b5"] and shades(valid_batch(data), 3) == [15]


def blended(folder, name="blend.yaml", **splits):
    (folder / name).write_text(yaml.safe_dump({"__class__": "MetadatasetV2", "splits": splits}))
    return folder / name


def keys(data, split):
    return [[record.where.rpartition(" ")[2] for record in part.read()] for part in data.parts(split)]


@pytest.mark.parametrize("held_out", ["val", "test"])
def test_a_blend_as_a_validation_set_gives_nothing_that_it_trains_on(tmp_path, held_out):
    energon(tmp_path / "a", "a"), energon(tmp_path / "b", "b")
    train = {"blend": [{"path": "a"}, {"path": "b"}]}
    blend = blended(tmp_path, train=train, **{held_out: {"path": "b", "split_part": "val"}})
    assert keys(webdataset(tmp_path / "a", valid=[f"blend={blend}"]), "valid/blend") == [["4", "5"]]


def test_subsets_cut_a_split_and_nest_with_the_innermost_first(tmp_path):
    energon(tmp_path / "a", "a")
    train, val = ({"path": "a", "split_part": "train", "subset": {"range": r}} for r in (["0%", "75%"], [3, "end"]))
    data = webdataset(blended(tmp_path, train=train, val=val))
    assert (keys(data, "train"), keys(data, "valid")) == ([["0", "1", "2"]], [["3"]])
    (tmp_path / "a/.nv-meta/.info.yaml").unlink()  # The samples are then counted.
    blended(tmp_path, "inner.yaml", train={"path": "a", "subset": {"range": [1, 4]}})
    outer = {"subset": {"range": ["50%", "100%"]}, "blend": [{"path": "inner.yaml"}]}
    assert keys(webdataset(blended(tmp_path, train=outer, val={"path": "a"})), "train") == [["2", "3"]]


def test_repetitions_weigh_each_sample_rather_than_each_data_set(tmp_path):
    energon(tmp_path / "a", "a"), energon(tmp_path / "b", "b", exclude=["part-00.tar"])
    train = {"blend_epochized": [{"path": "a", "repetitions": 1.5}, {"path": "b"}]}
    data = webdataset(blended(tmp_path, train=train, val={"path": "a"}), batch_size=16)
    assert Counter(answer[0] for answer in answers(data, train_batch(data))) == {"a": 12, "b": 4}


def test_an_entry_chooses_its_metadata_and_overrides_its_subflavors(tmp_path):
    meta = energon(tmp_path / "a", "a") / ".nv-meta"
    (meta / "own.json").write_text('{"split_parts": {"few": ["part-{00,02}.tar"]}, "exclude": ["part-00.tar/{0..1}"]}')
    fields = {"image": "jpg", "context": "json[1][value]", "answers": "json[0][value]"}
    (meta / "own.yaml").write_text(yaml.safe_dump({"field_map": fields, "subflavors": {"is_llava_training": True}}))
    val = {"path": "a", "split_part": "few", "split_config": "own.json", "dataset_config": "own.yaml"}
    val["subflavors"] = {"is_llava_training": False}
    data = webdataset(blended(tmp_path, train={"path": "a"}, val=val))
    assert [text.partition("tokens>")[2] for text in texts(data)] == [f"\na{n}\nAssistant:\n[Q$]" for n in (4, 5)]


def typed(*names):
    parts = [{"type": "image", "image": name} for name in names]
    return {"messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": "A"}]}


@pytest.mark.parametrize(
    ("parts", "record"),
    [
        (["after.png", "before.png"], chat("Q", "A", images=["before.png", "after.png"])),
        (["after.png", "before.png", "mask.png"], chat("Q", "A", image=["k.before.png", "after"])),
        (["after.png", "before.png"], typed("before.png", "after.png")),
        (["10.png", "2.png"], chat("Q", "A", images=["coco/x.png", "coco/y.png"])),
        (["b.png", "a.png"], chat("Q", "A", videos=[["a.png", "b.png"]])),
    ],
)
def test_media_come_in_the_order_that_the_record_gives(tmp_path, parts, record):
    for split in ("train", "val"):
        shard(
            tmp_path / f"{split}.tar", {f"k.{name}": grey(20 - n) for n, name in enumerate(parts)} | {"k.json": record}
        )
    batch = valid_batch(webdataset(tmp_path))
    assert [shades(batch, 0, kind) for kind in batch.media] == [[19, 20]]


def test_media_in_no_known_order_are_refused(tmp_path):
    members = {"k.a.png": grey(1), "k.b.png": grey(2), "k.json": chat("Q", "A", images=["y.png", "x.png"])}
    with pytest.raises(UserError, match="gives no order to its parts"):
        webdataset(shard(tmp_path / "a.tar", members))


def test_bare_shards_are_read_by_the_endings_of_their_parts(tmp_path):
    clips = chat("<audio>x<audio><image>", "C", audios=["d/s.2.flac", "d/s.1.flac"], images=["i.jpg"])
    members = {
        "./a.PNG": grey(9),
        "./._a.PNG": b"Finder's",
        "./a.txt": b"\xef\xbb\xbfA\r\n",
        "d.1/b.mp4": film([0]),
        "d.1/b.json": chat("<video>", "B")["conversations"],
        "d.1/b.src.txt": b"source",
        "c.1.flac": beep(0.01),
        "c.2.flac": beep(0.05),
        "c.img": grey(9),
        "c.json": clips,
        "c.pkl": b"never loaded",
    }
    for split in ("train", "val"):
        shard(tmp_path / f"{split}-000.tar", members)
    assert [text[6:].replace("\nAssistant:\n", "") for text in texts(webdataset(tmp_path))] == [
        "<image: 4 tokens>\nDescribe the image.\n[A$]",
        "<video: 8 tokens>[B$]",
        "<audio: 3 tokens>x<audio: 1 tokens><image: 4 tokens>[C$]",
    ]


def test_compressed_shards_give_the_same_rows(tmp_path):
    members = {f"{n}.{part}": value for n in range(2) for part, value in (("png", grey(n + 5)), ("txt", b"t%d" % n))}
    content = shard(tmp_path / "plain.tar", members).read_bytes()
    (tmp_path / "set").mkdir()
    (tmp_path / "set/train-0.tgz").write_bytes(gzip.compress(content))
    (tmp_path / "set/val-0.tar.xz").write_bytes(lzma.compress(content))
    data = webdataset(tmp_path / "set")
    assert answers(data) == ["t0", "t1"] and shades(valid_batch(data), 1) == [6]
    assert sorted(answers(data, train_batch(data))) == ["t0", "t0", "t1", "t1"]
    (tmp_path / "set/train-0.tgz").write_bytes(gzip.compress(content)[:-4])
    with pytest.raises(UserError, match=r"Cannot read .*train-0\.tgz"):
        webdataset(tmp_path / "set")


def test_one_shard_validates_on_a_tenth_and_takes_a_field_map(tmp_path):
    members = {
        f"{n}.{part}": value for n in range(10) for part, value in (("png", grey(n)), ("json", {"alt": f"t{n}"}))
    }
    data = webdataset(shard(tmp_path / "all.tar", members), field_map=["caption=json[alt]"])
    assert answers(data) == ["t4", "t8"] and shades(valid_batch(data), 1) == [8]


@pytest.mark.parametrize(
    ("damage", "why"),
    [
        (lambda content: content[:530], "Cannot read the shard .*part-00.tar"),
        (lambda content: content[:2048] + b"x" * 512 + content[2560:], "damaged after 2 files"),
        (lambda content: content[:2048], "after 2 files, or cut short"),
        (lambda content: content[:2048] + bytes(1024), "has 1 samples, but the metadata in .nv-meta says 2"),
        (gzip.compress, "a compressed one named so"),
        (lambda content: content.replace(b"PNG", b"???"), r"part-00.tar, sample 0: the image 0.jpg in .*damaged"),
        (lambda content: content.replace(b'"from"', b"'from'"), "sample 0: 0.json: not valid JSON"),
    ],
)
def test_a_damaged_shard_is_named(tmp_path, damage, why):
    path = energon(tmp_path, "a") / "part-00.tar"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=why):
        webdataset(tmp_path)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("splits: [1]", "is not an Energon blend"),
        ("splits: {train: {datasets: [{path: ., weight: -1}]}}", "must be positive"),
        ("splits: {train: {path: a, subset: {range: [80%, 20%]}}}", "a subset like"),
        ("splits: {train: {path: a, subset: {range: [1, 9]}}}", "samples 1 to 9 of .* which has 4"),
        ("splits: {val: {subset: {range: [0, 1]}, blend: [{path: a}]}}", "must be in per cent"),
        ("splits: {train: {path: a, split_config: other.yaml}}", "split_config .*other.yaml does not exist"),
        ("splits: {train: {join: [{path: a}], joiner: {}}}", "does not follow Energon's join"),
        ("splits: {train: {path: a, aux: {media: a}}}", "does not follow Energon's aux"),
        ("splits: {train: {blend: [{path: a, wieght: 2}]}}", "wieght is not read .* Did you mean weight"),
        ("splits: {train: {blend: [{path: a, repetitions: 2}]}}", "repetitions is not read"),
        ("splits: {train: {datasets: [{path: gone}]}}", "gone, which does not exist"),
        ("splits: {train: {datasets: [{path: a, split_part: test}]}}", "has no test shards"),
        ("splits: {train: {datasets: [{path: blend.yaml}]}}", "name itself"),
    ],
)
def test_a_faulty_blend_is_refused(tmp_path, text, why):
    energon(tmp_path / "a", "a")
    (tmp_path / "blend.yaml").write_text(text)
    with pytest.raises(UserError, match=why):
        webdataset(tmp_path / "blend.yaml")
