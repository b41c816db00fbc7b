"""Draw the awkward suite of a ``--json`` file: ``python -m benchmarks.chart FILE CHART.svg``."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    rows = results["awkward"][::-1]
    series = {
        "layoutbridge": ("o", "#0b62a4", lambda row: row["ours"]),
        "best eager peer": ("s", "#e08a1e", lambda row: min(row["eager"].values())),
        "torch @": ("x", "#666666", lambda row: row["eager"]["torch @"]),
    }
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "layoutbridge"})
    figure, axes = plt.subplots(figsize=(8, 5.5), layout="constrained")
    for label, (marker, colour, time_of) in series.items():
        over = [time_of(row) / row["roofline"] for row in rows]
        axes.scatter(over, [row["name"] for row in rows], c=colour, marker=marker, label=label)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(alpha=0.25)
    axes.set(xlabel="time over the roofline (lower is better)", title=results["machine"])
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(arguments.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
