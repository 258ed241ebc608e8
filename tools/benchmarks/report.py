"""Timings as rows of figures, and rows as a Markdown table."""

from collections.abc import Sequence
from statistics import median
from typing import Any

from benchmarks.turns import Timing

Row = dict[str, Any]
SPREAD = "{0[0]:.2f} ({0[1]:.2f}-{0[2]:.2f})"
COLUMNS = {
    "side": ("Side", "{}"),
    "tokens_per_second": ("Tokens/s", "{:,.0f}"),
    "ratio": ("lmc / side (range)", SPREAD),
    "peak_share": ("Share of peak", "{:.0%}"),
    "first_step_seconds": ("First step, s", "{:.1f}"),
    "wall_seconds": ("Seconds (range)", SPREAD),
    "cpu_seconds": ("CPU seconds", "{:.1f}"),
    "peak_gigabytes": ("Peak memory, GB", "{:.2f}"),
    "device_gigabytes": ("Peak device memory, GB", "{:.2f}"),
    "time_share": ("lmc's time / side's (range)", SPREAD),
}


def spread(values: Sequence[float]) -> tuple[float, float, float]:
    """The median, the least and the greatest."""
    return median(values), min(values), max(values)


def compare(timings: Sequence[Timing], peak_flops: float) -> list[Row]:
    """A row for each side. A ratio is the first side's speed over this one's, taken round by round."""
    ours, rows = timings[0], []
    on_device = any("device_bytes" in timing.facts for timing in timings)
    for timing in timings:
        rate, facts = median(timing.rates), ours.facts | timing.facts
        ratios = [a / b for a, b in zip(ours.rates, timing.rates, strict=True)]
        rows.append(
            {
                "side": timing.side.name,
                "tokens_per_second": rate,
                "ratio": None if timing is ours else spread(ratios),
                "peak_share": rate * facts["flops_per_token"] / peak_flops if facts.get("flops_per_token") else None,
                "first_step_seconds": facts["first_step_seconds"],
                "peak_gigabytes": facts["peak_bytes"] / 1e9,
            }
        )
        if on_device:
            device_bytes = timing.facts.get("device_bytes")
            rows[-1]["device_gigabytes"] = device_bytes and device_bytes / 1e9
    return rows


def table(rows: Sequence[Row]) -> str:
    names = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    titles, forms = zip(
        *(COLUMNS.get(name, (name.replace("_", " ").capitalize(), "{:.4g}")) for name in names), strict=True
    )
    cells = [
        ["" if row[name] is None else form.format(row[name]) for name, form in zip(names, forms, strict=True)]
        for row in rows
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in (titles, ["---"] * len(names), *cells))
