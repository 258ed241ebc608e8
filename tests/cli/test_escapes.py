"""No name, in a message or a result, can steer the terminal."""

import shutil
import subprocess
import sys

import pytest

from lmc.cli.main import COMMANDS
from tests.runs import TINY

RED, SPELT = "\x1b[31m\x9b\r", r"\x1b[31m\x9b\r"


@pytest.mark.parametrize("name", COMMANDS)
def test_an_error_spells_escapes_out(command, name):
    status, out, err = command(name, f"--plugin={RED}")
    assert status == 2 and SPELT in err and "\x1b" not in out + err


@pytest.mark.slow
def test_logs_and_results_spell_them_out(command, tiny_run, tiny_text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run, text = shutil.copytree(tiny_run, RED), shutil.copy(tiny_text, f"{RED}.txt")
    for words in (
        ["train", run, f"--data-path={text}"],
        ["inspect", *TINY, f"--data-path={text}"],
        ["eval", run, "--mesh.data=1"],
        ["export", run, f"{RED}out"],
        ["plot", run, f"--out={RED}.png"],
        ["connect", run, run, "--points=3", f"--out={RED}curves"],
        ["merge", run, run, "--align=none", f"--out={RED}merged"],
    ):
        status, out, err = command(*words)
        assert status == 0 and SPELT in out + err and not set(out + err) & set("\x1b\x9b\r"), (words, err)


FROM_LIBRARIES = f"""
import logging, warnings
from lmc.cli import main
def command(argv):
    logging.getLogger("library").warning("%s", {RED!r})
    warnings.warn({RED!r})
    raise KeyError from ValueError({RED!r})
main.main = command
main.run()
"""
IN_A_PROGRAM = f"""
import logging, lmc
for _ in ("with no handler", "with the program's own"):
    logging.getLogger("lmc.data").warning("%s", {RED!r})
    logging.basicConfig()
lmc.load_config({RED!r})
"""


@pytest.mark.parametrize("program", [FROM_LIBRARIES, IN_A_PROGRAM], ids=["command", "program"])
def test_so_do_libraries_tracebacks_and_the_api(program):
    err = subprocess.run([sys.executable, "-c", program], capture_output=True).stderr.decode()
    assert err.count(SPELT) == 3 and "\x1b" not in err, err
