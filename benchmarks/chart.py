"""Draws the output of `shardwise bench --json` beside that of `throughput.py --json`. Needs matplotlib."""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

_PUBLISHED = "TensorRT-LLM, fp8, published and not run"  # docs/performance.md has the source.
_PUBLISHED_RATES = {"128 in, 128 out": 28_312, "1,000 in, 1,000 out": 15_220, "2,048 in, 128 out": 3_450}


class Bar(NamedTuple):
    engine: str
    case: str
    height: float
    label: str


def draw(axes: Axes, bars: list[Bar], title: str, unit: str) -> None:
    engines, cases = list(dict.fromkeys(bar.engine for bar in bars)), list(dict.fromkeys(bar.case for bar in bars))
    width = 0.85 / len(engines)
    for number, engine in enumerate(engines):
        own = [bar for bar in bars if bar.engine == engine]
        places = [cases.index(bar.case) + (number - (len(engines) - 1) / 2) * width for bar in own]
        color = "silver" if engine == _PUBLISHED else None
        drawn = axes.bar(places, [bar.height for bar in own], width, label=engine, color=color)
        axes.bar_label(drawn, [bar.label for bar in own], fontsize=8)
    axes.set_xticks(range(len(cases)), cases, fontsize=9)
    axes.set(ylim=(0, 1.25 * max(bar.height for bar in bars)), ylabel=unit, title=title)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", type=Path)
    parser.add_argument("load", type=Path)
    parser.add_argument("picture", type=Path)
    flags = parser.parse_args()
    steps = [
        Bar(row["engine"], row["model"], 100 * row["read_share"], f"{row['step_ms']['median']:.2f}")
        for row in json.loads(flags.steps.read_text())
    ]
    rows = map(json.loads, flags.load.read_text().splitlines())
    rates = [(row["engine"], row["case"], row["tokens_per_second"]) for row in rows]
    rates += [(_PUBLISHED, case, rate) for case, rate in _PUBLISHED_RATES.items()]
    load = [Bar(engine, case, rate, f"{rate:,.0f}") for engine, case, rate in rates]

    plt.rcParams["svg.fonttype"] = "none"
    figure, (left, right) = plt.subplots(1, 2, figsize=(12, 4), layout="constrained")
    draw(left, steps, "One request; the labels are milliseconds a step", "Share of the read ceiling, %")
    draw(right, load, "Llama-3 8B under full load", "Output tokens a second")
    figure.savefig(flags.picture, facecolor="white")


if __name__ == "__main__":
    main()
