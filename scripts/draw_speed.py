"""Draws the README's chart, docs/speed.png, from the tables of docs/speed.md. Each bar is a geometric mean."""

import re
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

from pycudaops.testing import chart

DOCS = Path(__file__).parents[1] / "docs"
OURS, EAGER, COMPILED = "pycudaops", "PyTorch, in its faster layout", "torch.compile"
COLOURS = {OURS: "tab:blue", EAGER: "tab:orange", COMPILED: "tab:red"}

Bars = dict[str, dict[str, list[float]]]
"""For each label and each of the three, the shares of its rows."""


def table(heading: str) -> list[dict[str, str]]:
    """Return the first table under a heading."""
    text = (DOCS / "speed.md").read_text().split(f"### {heading}\n")[1]
    names, _, *rows = (
        line.strip("| ").split(" | ") for line in re.findall(r"(?:^\|.*\n)+", text, re.M)[0].splitlines()
    )
    return [dict(zip(names, row, strict=True)) for row in rows]


def read_bars() -> Bars:
    bars: Bars = {}

    def add(label: str, who: str, row: dict[str, str], *columns: str) -> None:
        fastest = min(float(row[column].split()[0]) for column in columns)
        bars.setdefault(label, {}).setdefault(who, []).append(100 * float(row["floor"]) / fastest)

    for layer in ("GaussianPool", "NearestUpsample"):
        for row in table(layer):
            label = f"{layer}.{row['pass']}"
            add(label, OURS, row, "NCHW")
            add(label, EAGER, row, "PyTorch NCHW", "PyTorch NHWC")
            add(label, COMPILED, row, "compiled")
    for row in table("Argsort"):
        for method, peer in (("fprop", "`torch.sort` or `topk`"), ("bprop", "`scatter_`")):
            add(f"Argsort.{method}", OURS, row, f"`{method}`")
            add(f"Argsort.{method}", EAGER, row, peer)
    for row in table("The pyramid"):
        layer, shares = re.findall(r"\w+", row["call"])[0], re.findall(r"(\d+)%", " ".join(row.values()))
        bars.setdefault(layer, {}).setdefault(OURS, []).extend(map(float, shares))
    return bars


def main() -> None:
    figure, ticks, top = Figure(figsize=(8.5, 5.2), layout="constrained"), {}, 0.0
    panel = figure.subplots()
    for label, shares in read_bars().items():
        ticks[top + (len(shares) - 1) / 2] = label
        for who, values in shares.items():
            bar = panel.barh(
                top, geometric_mean(values), 0.9, color=COLOURS[who], label=who if len(ticks) == 1 else None
            )
            panel.bar_label(bar, fmt="%.0f", label_type="center", color="white", fontsize=8)
            top += 1
        top += 0.7
    panel.axvline(100, color="black", linestyle=":", label="the floor")
    panel.set(xlabel="share of the floor's speed on an H100 (%)", yticks=list(ticks), yticklabels=list(ticks.values()))
    panel.set_ylim(top - 0.7, -1)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    chart.save(figure, DOCS / "speed.png")


if __name__ == "__main__":
    main()
