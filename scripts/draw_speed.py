"""Draws the README's chart, docs/speed.png, from docs/speed.json, which `pycudaops bench --json` prints.

Each bar is a geometric mean over the rows in NCHW, or over all rows of a layer that has no layouts.
"""

import json
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib.figure import Figure

from pycudaops.testing.timing import chart

DOCS = Path(__file__).parents[1] / "docs"
OURS, EAGER, COMPILED = "pycudaops", "PyTorch, in its faster layout", "torch.compile"
COLOURS = {OURS: "tab:blue", EAGER: "tab:orange", COMPILED: "tab:red"}
# The first one's rows take about as long as a launch. The others are not bound by memory, so their times are given.
LEFT_OUT = "MergeMatches", "Correlation", "Splat"

Bars = dict[str, dict[str, list[float]]]
"""For each label and each of the three, the shares of its rows."""


def bars_of(report: dict[str, Any]) -> Bars:
    bars: Bars = defaultdict(lambda: defaultdict(list))
    for layer in sorted(report["layers"], key=lambda layer: not any(row["pytorch_ms"] for row in layer["rows"])):
        rows = {row["row"]: row for row in layer["rows"] if layer["layer"] not in LEFT_OUT}
        has_peer = any(row["pytorch_ms"] for row in rows.values())
        for label, row in rows.items():
            # Beside PyTorch, only rows that both have run are compared.
            if "HWC" in label or "CHWN" in label or (has_peer and not row["pytorch_ms"]):
                continue
            times = {OURS: row["ms"]}
            if has_peer:
                layouts = row, rows.get(label.replace("NCHW", "NHWC"), row)
                times[EAGER] = min(each["pytorch_ms"]["eager"] for each in layouts)
            if "compiled" in row["pytorch_ms"]:
                times[COMPILED] = row["pytorch_ms"]["compiled"]
            name = f"{layer['layer']}.{label.split()[-1]}" if has_peer else layer["layer"]
            for who, ms in times.items():
                bars[name][who].append(100 * row["floor_ms"] / ms)
    return bars


def main() -> None:
    report = json.loads((DOCS / "speed.json").read_text())
    figure, ticks, top = Figure(figsize=(8.5, 6.4), layout="constrained"), {}, 0.0
    panel = figure.subplots()
    for label, shares in bars_of(report).items():
        ticks[top + (len(shares) - 1) / 2] = label
        for who, values in shares.items():
            bar = panel.barh(top, geometric_mean(values), 0.9, color=COLOURS[who], label=who)
            panel.bar_label(bar, fmt="%.0f", label_type="center", color="white", fontsize=8)
            top += 1
        top += 0.7
    panel.axvline(100, color="black", linestyle=":", label="the floor")
    panel.set(xlabel=f"share of the floor's speed on an {report['card']} (%)", ylim=(top - 0.7, -1))
    panel.set_yticks(list(ticks), list(ticks.values()))
    keys = {name: key for key, name in zip(*panel.get_legend_handles_labels(), strict=True)}
    figure.legend(keys.values(), keys, loc="outside upper center", ncols=4, frameon=False)
    chart.save(figure, DOCS / "speed.png")


if __name__ == "__main__":
    main()
