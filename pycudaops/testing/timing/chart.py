"""Draws a benchmark report, and saves figures whole or not at all. This needs matplotlib."""

from pathlib import Path

from matplotlib.figure import Figure

from pycudaops.core.drafts import draft_of
from pycudaops.testing.timing.benchmark import Report

_PEER_STYLES = {"eager": ("x", "tab:orange"), "compiled": ("d", "tab:red")}


def save(figure: Figure, path: Path) -> None:
    with draft_of(path) as draft:
        figure.savefig(draft, format=path.suffix[1:].lower(), dpi=110)


def draw(report: Report) -> Figure:
    """Return a bar for each row's share of the floor, with PyTorch's shares marked on it."""
    layers = [layer for layer in report.layers if layer.rows]
    heights = [len(layer.rows) + 3 for layer in layers]
    figure = Figure(figsize=(9, 0.8 + 0.19 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for panel, layer in zip(panels, layers, strict=True):
        panel.barh([row.row for row in layer.rows], [100 * row.share for row in layer.rows], label="pycudaops")
        for name, (marker, colour) in _PEER_STYLES.items():
            if timed := [row for row in layer.rows if name in row.pytorch_ms]:
                shares, labels = (
                    [100 * row.floor_ms / row.pytorch_ms[name] for row in timed],
                    [row.row for row in timed],
                )
                panel.scatter(shares, labels, marker=marker, color=colour, label=f"PyTorch, {name}", zorder=3)
        panel.axvline(100, color="black", linestyle=":", label="the floor")
        panel.set(title=f"{layer.layer} on {report.card}", xlim=(0, 110), ylim=(len(layer.rows) - 0.4, -0.6))
        panel.tick_params(labelsize=7)
    panels[-1].set_xlabel("share of the floor (%)")
    keys = {name: key for panel in panels for key, name in zip(*panel.get_legend_handles_labels(), strict=True)}
    figure.legend(keys.values(), keys, loc="outside upper center", ncols=4)
    return figure
