"""NeMo's manifests and Lhotse's cuts, which name stretches of recordings."""

import numpy as np
import pytest

from lmc.data.media.audio import wav_bytes
from lmc.errors import UserError
from tests.data.media.making import folder, opened, texts, tone, valid_batch

LEFT, RIGHT = (np.concatenate([tone(0.05, hertz), tone(0.05, 2 * hertz)]) for hertz in (500, 3000))
STEREO = np.stack([LEFT, RIGHT], 1)


def heard(path, record, samples=STEREO):
    data = opened(folder(path, [record], a_wav=wav_bytes(samples, 16000)))
    return texts(data), valid_batch(data).media["audio"].slots[0].tolist()


def cut(source=None, recording=None, **fields):
    source = {"type": "file", "channels": [4, 5], "source": "a.wav"} | (source or {})
    said = [(0.02, 5, "two"), (0, 5, "one"), (0, 4, "other")]
    supervisions = [{"start": start, "duration": 0.02, "channel": own, "text": text} for start, own, text in said]
    usual = {"type": "MonoCut", "start": 0.05, "duration": 0.04, "channel": 5, "supervisions": supervisions}
    return usual | {"recording": {"sources": [source]} | (recording or {})} | fields


@pytest.mark.parametrize(
    ("record", "samples"),
    [
        ({"audio_filepath": "a.wav", "offset": 0.05, "duration": 0.04, "text": "one two"}, STEREO[800:1440]),
        ({"audio_filepath": "a.wav", "duration": "0.04", "text": "one two"}, STEREO[:640]),
        ({"audio": "a.wav", "offset": 0.05, "channel_selector": 0, "text": "one two"}, LEFT[800:]),
        ({"audio": "a.wav", "duration": 0.04, "text": "one two"}, STEREO),
        (cut(), RIGHT[800:1440]),
    ],
)
def test_a_segment_trains_as_a_file_of_its_own_would(tmp_path, record, samples):
    assert heard(tmp_path / "a", record) == heard(tmp_path / "b", {"audio": "a.wav", "text": "one two"}, samples)


def test_a_cut_may_have_several_channels_and_a_prompt(tmp_path):
    [text], _ = heard(tmp_path, cut(type="MultiCut", channel=[4, 5], custom={"context": "Who?"}))
    assert text.endswith("Who?\nAssistant:\n[one other two$]")


@pytest.mark.parametrize(
    ("record", "why"),
    [
        ({"audio_filepath": "a.wav", "offset": -1, "text": "a"}, "must be seconds"),
        ({"audio_filepath": "a.wav", "offset": 3, "text": "a"}, "a.wav: it ends before 3 s"),
        ({"audio_filepath": "a.wav", "channel_selector": 2, "text": "a"}, "no channel 2"),
        (cut(type="MixedCut"), "is a MixedCut"),
        (cut({"type": "command"}), "of the type 'command'"),
        (cut(recording={"transforms": [{"name": "Speed"}]}), "the transform Speed"),
        (cut(channel=[5, 6]), "no one source"),
        (cut(supervisions=[{"start": -1, "duration": 1.02, "channel": 5, "text": "a"}]), "reaches outside the cut"),
        (cut(supervisions=[]), "no supervision"),
        (cut(recording={"sources": 3}), "not laid out as a Lhotse cut"),
    ],
)
def test_what_cannot_be_heard_as_it_is_meant_is_refused(tmp_path, record, why):
    with pytest.raises(UserError, match=why):
        heard(tmp_path, record)
