"""Draws the decode steps in the output of `shardwise bench --json`. Needs matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    flags = parser.parse_args()
    rows = json.loads(flags.results.read_text())
    models, engines = (list(dict.fromkeys(row[field] for row in rows)) for field in ("model", "engine"))

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(9, 3.6), layout="constrained")
    width = 0.8 / len(engines)
    for number, engine in enumerate(engines):
        own = [row for row in rows if row["engine"] == engine]
        places = [models.index(row["model"]) - 0.4 + (number + 0.5) * width for row in own]
        bars = axes.bar(places, [100 * row["read_share"] for row in own], width, label=engine)
        axes.bar_label(bars, [f"{row['step_ms']['median']:.2f}" for row in own], fontsize=8)
    axes.set_xticks(range(len(models)), models)
    axes.set(ylim=(0, 100), ylabel="Share of the read ceiling, %", title="A decode step; the labels are milliseconds")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", frameon=False)
    figure.savefig(flags.picture)


if __name__ == "__main__":
    main()
