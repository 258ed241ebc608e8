import pytest

import lmc
from tests.data.samples import write
from tools import mup_transfer


@pytest.mark.full
def test_each_rate_of_the_sweep_gives_the_loss_of_a_run_at_that_rate(tmp_path, monkeypatch):
    """The tool reaches into the trainer to compile its step only once."""
    monkeypatch.setattr(mup_transfer, "RATES", [0.001, 0.02])
    text = write(tmp_path / "text.txt", "the cat sat on a mat. " * 200)
    _, loss = mup_transfer.sweep(text, steps=3, width=32, base_width=16)

    model = {"model.width": 32, "model.heads": 2, "model.ffn_width": 64, "optim.mup_base_width": 16}
    run = {"data.path": text, "optim.steps": 3, "optim.learning_rate": 0.02, "run.dir": tmp_path / "run"}
    assert loss == pytest.approx(lmc.train(lmc.load_config(mup_transfer.SHARED, model, run)).best_loss, rel=1e-4)
