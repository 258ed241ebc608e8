import logging

from lmc.cli.progress import Display
from lmc.training.trackers import Progress
from tests.support import tiny_config


def test_a_log_hears_of_a_step_once_even_when_it_has_been_quiet(monkeypatch):
    lines = []
    monkeypatch.setattr(
        logging.getLogger("lmc.cli.progress"), "info", lambda text, *values: lines.append(text % values)
    )
    display = Display()
    display.start(tiny_config({"optim.steps": 9}), None, 0)
    for step in (1, 2, 3):
        display.advance(Progress(**dict.fromkeys(Progress._fields) | {"step": step, "loss": 1.0}))
        if step != 2:
            display.log(step, {"loss": 1.0})
    assert lines == ["step 1/9  loss 1.0000", "step 3/9  loss 1.0000"]
