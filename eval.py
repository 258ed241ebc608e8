"""The same as `lmc eval`."""

from lmc.cli.main import run

if __name__ == "__main__":
    run("eval")
