"""Draws docs/speed.svg from the table in docs/benchmarks.md."""

import re

import matplotlib
from matplotlib.figure import Figure

JOB, PEER, RATIO = 0, 5, 8  # the table's columns


def draw(rows, path):
    cells = [[cell.strip() for cell in row.strip("|").split("|")] for row in rows]
    cells = [own for own in cells if own[RATIO] and own[PEER] != "cholmod"]
    names = [f"{own[JOB]}, {own[PEER]}" for own in cells]
    ratios = [float(re.sub("[^0-9.]", "", own[RATIO])) for own in cells]
    labels = [own[RATIO].replace("over", ">") for own in cells]
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        ax = Figure(figsize=(7, 0.28 * len(names) + 0.8), layout="constrained").subplots()
        colours = ["#1f5f8b" if ratio >= 1 else "#b5543c" for ratio in ratios]
        bars = ax.barh(names, [ratio - 1 for ratio in ratios], left=1, color=colours)
        ax.bar_label(bars, labels, padding=3)
        ax.set(xscale="log", xlim=(0.12, 1000), xlabel="times as fast as the peer (log scale)")
        ax.xaxis.set_major_formatter("{x:g}")
        ax.invert_yaxis()
        ax.spines[["top", "right"]].set_visible(False)
        ax.figure.savefig(path, metadata={"Date": None, "Creator": None})
