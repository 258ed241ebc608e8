"""A study's reports as one table and one figure. Each has its `study` and `title`, and that of forks a `fork_step`."""

import json
from collections.abc import Sequence

from etils import epath

from lmc.connectivity import figure
from lmc.connectivity.barriers import Report
from lmc.connectivity.tables import barrier_row, curve_rows, forms, is_folded, method_name, scored_on, spread
from lmc.spreadsheet import as_csv
from lmc.weights.storage import locate, write_file, writing


def as_markdown(reports: Sequence[Report]) -> str:
    """A row for each study or step of forking, and a column for each method in each parameterisation."""
    lines: dict[tuple[str, int | None], list[Report]] = {}
    for report in reports:
        lines.setdefault((report["study"], report.get("fork_step")), []).append(report)
    rows = [_cells(own) for own in lines.values()]
    routed = [_routing_cells(own) for own in lines.values() if own[0]["routing"]]
    count = len(reports[0]["pairs"])
    pairs = f"Means ± standard deviations over {count} pairs" if count > 1 else "Each row is one pair"
    data = " or ".join(dict.fromkeys(map(scored_on, reports)))
    caption = f"Barriers in nats, on {len(reports[0]['t'])} points and {data}. {pairs}.\n"
    caption += "Brackets give the share of the naive barrier.\n"
    if routed:
        caption += f"\n{_table(routed)}\nThe midpoint's loss above the chord, with its own routing / with its ends'.\n"
    return f"{_table(rows)}\n{caption}"


def _table(rows: Sequence[dict[str, str]]) -> str:
    table = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "".join(f"| {' | '.join(row)} |\n" for row in table)


def _name(report: Report) -> dict[str, str]:
    return {"Study": report["title"]} | ({"Forked at": f"{report['fork_step']:,}"} if "fork_step" in report else {})


def _routing_cells(reports: Sequence[Report]) -> dict[str, str]:
    cells = {method_name(one).capitalize(): "{own:.3f} / {replayed:.3f}".format(**one["routing"]) for one in reports}
    return _name(reports[0]) | cells


def _cells(reports: Sequence[Report]) -> dict[str, str]:
    first = reports[0]
    cells = _name(first)
    cells["Loss"] = f"{(first['naive_curve'][0] + first['naive_curve'][-1]) / 2:.2f}"
    cells["Form"] = "; ".join(form.removesuffix(", products") for form in forms(first))
    cells["Naive"] = spread(first, "naive_barrier")
    cells["Naive, folded"] = spread(first, "naive_folded_barrier") if is_folded(first) else ""
    for report in reports:
        share = "" if report["ratio"] is None else f" ({spread(report, 'ratio', percent=True)})"
        cells[method_name(report).capitalize()] = spread(report, "aligned_barrier") + share
    return cells


def write(reports: Sequence[Report], out: str) -> list[epath.Path]:
    """Forks have files of their own, so that one folder can hold both kinds of experiment."""
    panels: dict[str, list[Report]] = {}
    for report in reports:
        panels.setdefault(report["title"], []).append(report)
    if not reports[0]["held_out"]:
        panels = {f"{title},\non {scored_on(own[0])}": own for title, own in panels.items()}
    files: dict[str, str | bytes] = {}
    if "fork_step" in reports[0]:
        table, picture = "forks", "forks"
        pictures = figure.draw_barriers(panels, "fork_step", "step of forking", accuracy=True)
    else:
        table, picture = "table", "figure"
        pictures = figure.draw_paths(panels)
        files["figure.csv"] = as_csv([_place(report) | row for report in reports for row in curve_rows(report)])
    files[f"{table}.md"] = as_markdown(reports)
    files[f"{table}.csv"] = as_csv([_place(report) | barrier_row(report) for report in reports])
    files[f"{table}.json"] = json.dumps(reports, indent=1)
    files |= {f"{picture}.{kind}": content for kind, content in pictures.items()}
    with writing(locate(out)):
        for name, content in files.items():
            write_file(locate(out) / name, content)
    return [locate(out) / name for name in sorted(files)]


def _place(report: Report) -> Report:
    return {key: report[key] for key in ("study", "fork_step") if key in report}
