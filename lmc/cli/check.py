"""lmc check: whether the kernels are right on the devices here, and how fast they and two small models run."""

import argparse
import json
from typing import Any

from lmc.cli.arguments import parse_with_options
from lmc.cli.job import joined_job
from lmc.config import Config
from lmc.text_tables import cell


def run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "lmc check",
        description="Check and time every kernel on the devices here, and train a dense and an MoE model briefly. "
        "It needs no data or network. The status is 1 if a kernel gives wrong numbers or a model fails to train.",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    args, options = parse_with_options(parser, argv, ("hosts",))
    with joined_job(Config().replace(options).hosts) as leader:
        from lmc.training.check import check_devices

        report = check_devices()
        if leader:
            print(json.dumps(report) if args.json else _as_text(report))
    return int(any(row["problem"] for row in (*report["kernels"], *report["workloads"])))


def _as_text(report: dict[str, Any]) -> str:
    """Markdown, which reads well in a terminal and in a bug report."""
    kernels = [
        [row["op"], row["name"], cell(row["error"], ".1e"), f"{1000 * row['seconds']:.3g}", _verdict(row)]
        for row in report["kernels"]
    ]
    kernels += [[row["op"], row["name"], "", "", f"not run: {row['problem']}"] for row in report["skipped"]]
    workloads = [
        [
            row["name"],
            row["mesh"],
            cell(row["tokens_per_second"], ",.0f"),
            cell(row["mfu"], ".1%"),
            cell(row["peak_bytes"] and row["peak_bytes"] / 2**20, ",.0f"),
            f"FAILED: {row['problem']}" if row["problem"] else "trains",
        ]
        for row in report["workloads"]
    ]
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    parts = [
        f"Device: {report['devices']} x {report['device']}\nVersions: {versions}",
        _markdown(["Op", "Kernel", "Error", "ms", "Result"], sorted(kernels, key=lambda row: row[0])),
        _markdown(["Workload", "Mesh", "Tokens/s", "MFU", "Peak MiB", "Result"], workloads),
        "\n".join(f"- {row['name']}: {row['model']}" for row in report["workloads"]),
    ]
    return "\n\n".join(parts)


def _verdict(row: dict[str, Any]) -> str:
    return f"WRONG: {row['problem']}" if row["problem"] else "chosen" if row["chosen"] else "right"


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    """The last column may hold a long message, and so is not padded."""
    widths = [max(3, *(len(row[column]) for row in (header, *rows))) for column in range(len(header) - 1)] + [6]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
