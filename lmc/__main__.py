"""`python -m lmc`."""

from lmc.cli.main import run

run()
