"""The same as `lmc train`."""

from lmc.cli.main import run

if __name__ == "__main__":
    run("train")
