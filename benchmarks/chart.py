"""The chart in the README: single ops on the left, whole programs on the right."""

from pathlib import Path

import matplotlib as mpl
from harness import Result
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from workloads import RECURRENT

_COLOURS = {"complex64": "#2166ac", "swapped": "#92c5de", "ported": "#2166ac"}
_LEGENDS = {"swapped": "only polar swapped", "ported": "ported"}
_MARKS = dict.fromkeys(RECURRENT, "†")


def _ratios(results: list[Result], label: str) -> dict[str, float]:
    suffix = f", {label}"
    return {r.name.removesuffix(suffix): r.speedup for r in results if r.name.endswith(suffix)}


def _panel(axes: Axes, results: list[Result], labels: list[str], ticks: list[float]) -> None:
    """Bars start at 1, on a logarithmic scale, so that a loss points left."""
    last = _ratios(results, labels[-1])
    names = sorted((name for name in last if "mean" not in name), key=last.__getitem__)
    height = 0.8 / len(labels)
    for k, label in enumerate(labels):
        ratios = [_ratios(results, label)[name] for name in names]
        rows = [row + 0.4 - (k + 0.5) * height for row in range(len(names))]
        lengths = [ratio - 1 for ratio in ratios]
        axes.barh(rows, lengths, height, 1, color=_COLOURS[label], label=_LEGENDS.get(label))
        for row, ratio in zip(rows, ratios, strict=True):
            digits = 0 if ratio >= 10 else 1 if ratio >= 2 else 2
            axes.text(max(ratio, 1), row, f" {ratio:.{digits}f}x", va="center", size=8)
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(names)), [name + _MARKS.get(name, "") for name in names])
    axes.margins(x=0.12, y=0.01)
    axes.set_xlim(left=0.8)
    axes.axvline(1, color="0.3", linewidth=0.8)
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)


def draw(ops: list[Result], programs: list[Result], caption: str, path: Path) -> None:
    figure = Figure(figsize=(10, 6), layout="constrained")
    left, right = figure.subplots(1, 2)
    _panel(left, ops, ["complex64"], [1, 3, 10, 30, 100])
    left.set_title(
        "One op on a million complex64 elements\nagainst torch, NumPy or JAX, the fastest"
    )
    _panel(right, programs, ["swapped", "ported"], [1, 2, 4, 8])
    right.set_title("A whole training step\nagainst plain torch")
    right.legend(loc=(0.55, 0.15), frameon=False)
    figure.supxlabel(f"Speed-up. {caption}. † Ported to a fused layer.", size=9)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "torch_polar"}):
        figure.savefig(path, metadata={"Date": None})
