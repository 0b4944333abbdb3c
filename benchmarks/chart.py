"""Draws the README's charts."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

OURS, THEIRS = "#1f6fb2", "#a6adb4"
NANOSECONDS = {"ns": 1, "ms": 1e6}


def draw(
    path: Path, title: str, panels: Mapping[str, Mapping[str, float]], unit: str = "ns"
) -> None:
    """Each panel has nanoseconds by contender."""
    figure = Figure(figsize=(8, 2), layout="constrained")
    figure.suptitle(title, fontsize=11)
    all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (label, times) in zip(all_axes, panels.items(), strict=True):
        colours = [OURS if name == "Pinion" else THEIRS for name in times]
        lengths = [time / NANOSECONDS[unit] for time in times.values()]
        bars = axes.barh(list(times), lengths, color=colours)
        axes.bar_label(bars, fmt=f"%.1f {unit}", padding=4)
        axes.set_title(label, fontsize=10, loc="left")
        axes.set(xlim=(0, 1.25 * max(lengths)), xticks=[], frame_on=False)
        axes.tick_params(length=0)
        axes.invert_yaxis()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "pinion"}):
        figure.savefig(path, metadata={"Date": None})
