"""Reports as text for a reader, and as rows for a spreadsheet."""

from collections.abc import Sequence
from typing import Any

from lmc.connectivity.barriers import PATHS, SERIES, Report
from lmc.text_tables import aligned

SEEN = "which the alignment may have seen"
ROUTING = ("own", "replayed", "agreement")
DONE = ("step", "split", "held_out", "tokens", "align", "parameterization")


def spread(report: Report, key: str, percent: bool = False) -> str:
    """A number as text, with its deviation if it is a mean."""
    if report[key] is None:
        return "-"
    numbers = [number for number in (report[key], report.get(f"{key}_std")) if number is not None]
    if percent:
        return " ± ".join(f"{100 * number:.1f}" for number in numbers) + "%"
    return " ± ".join(f"{number:.3f}" for number in numbers)


def scored_on(report: Report) -> str:
    return f"{report['tokens']:,} {report['split']} targets" + ("" if report["held_out"] else f", {SEEN}")


def method_name(report: Report) -> str:
    return f"{report['align']}, {report['parameterization']}"


def forms(report: Report) -> list[str]:
    """The parameterisations of its pairs' aligned paths, which also say what was folded."""
    return list(dict.fromkeys(pair["parameterization"] for pair in report["pairs"]))


def is_folded(report: Report) -> bool:
    return any("folded" in form for form in forms(report))


def as_text(reports: Sequence[Report]) -> str:
    """A table for each split. One combination has a row for each pair; several have a row each, of their means."""
    folded = any(map(is_folded, reports))
    paths = [path for path in PATHS if folded or path != "naive_folded"]
    header = [*(path.replace("_", ", ") for path in paths), "ratio", "accuracy: naive", "aligned"]
    header += ["midpoint", "routing replayed"] if reports[0]["routing"] else []

    def cells(line: Report) -> list[str]:
        shares = ("ratio", "naive_accuracy_barrier", "aligned_accuracy_barrier")
        row = [*(spread(line, f"{path}_barrier") for path in paths), *(spread(line, key, True) for key in shares)]
        return row + [f"{line['routing'][key]:.3f}" for key in ("own", "replayed") if line["routing"]]

    units = "Barriers in nats, and in points of next-token accuracy"
    first, count = reports[0], len(reports[0]["pairs"])
    if len(reports) == 1:
        rows = [[*cells(pair), f"{pair['a']}  {pair['b']}"] for pair in first["pairs"]]
        rows += [[*cells(first), "mean ± standard deviation"]] * (count > 1)
        title = f"{units}, on {scored_on(first)}.\nParameterisation of the aligned path: {'; '.join(forms(first))}."
        return f"{title}\n{aligned([[*header, 'models'], *rows])}"
    parts = [f"{units}." + f" Means ± standard deviations over {count} pairs." * (count > 1)]
    for title, own in grouped(reports).items():
        rows = [["step", "align", *header, "parameterisation"]]
        for report in own:
            step = "-" if report["step"] is None else str(report["step"])
            rows.append([step, report["align"], *cells(report), "; ".join(forms(report))])
        parts.append(f"On {title}:\n{aligned(rows)}")
    return "\n\n".join(parts)


def grouped(reports: Sequence[Report]) -> dict[str, list[Report]]:
    """By the data that was scored."""
    groups: dict[str, list[Report]] = {}
    for report in reports:
        groups.setdefault(scored_on(report), []).append(report)
    return groups


def barrier_row(report: Report) -> dict[str, Any]:
    """Its means over the pairs, and their deviations."""
    keys = [*(f"{name}_barrier" for name in SERIES), "ratio"]
    row = {key: report[key] for key in DONE} | {"pairs": len(report["pairs"])}
    row |= {name: report[name] for key in keys for name in (key, f"{key}_std")}
    return row | {f"routing_{key}": report["routing"] and report["routing"][key] for key in ROUTING}


def curve_rows(report: Report) -> list[dict[str, Any]]:
    """A row for each pair at each point of its paths."""
    rows = []
    for pair in report["pairs"]:
        for point, t in enumerate(report["t"]):
            row = {key: report[key] for key in DONE} | {"a": pair["a"], "b": pair["b"], "t": t}
            row |= {f"{path}_loss": pair[f"{path}_curve"][point] for path in PATHS}
            rows.append(row | {f"{path}_accuracy": pair[f"{path}_accuracy_curve"][point] for path in PATHS})
    return rows
