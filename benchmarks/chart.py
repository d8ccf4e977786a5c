"""Draw the speed chart from what `sliding_tiles.py --save` wrote. Needs matplotlib."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

PANELS = {
    "published": "18x48x80 tokens, 40 heads, window 3,3,3",
    "720p": "21x45x80 tokens (Wan, 720p, 81 frames), 40 heads, equal density",
    "defaults": "21x45x80 tokens (Wan, 720p, 81 frames), 40 heads, auto windows",
}
OUR_COLOUR, PEER_COLOUR = "#1f6fd0", "#9aa0a8"
PEERS = "dense", "FlexAttention", "comfy-kitchen"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    results = json.loads(options.results.read_text(encoding="utf-8"))
    panels = {title: results["milliseconds"][case] for case, title in PANELS.items() if case in results["milliseconds"]}

    figure = Figure(figsize=(9, 3 * len(panels)), layout="constrained")
    figure.suptitle(f"One attention call. {results['machine']}", fontsize=10)
    bar_counts = [len(times) for times in panels.values()]
    all_axes = figure.subplots(len(panels), sharex=True, height_ratios=bar_counts, squeeze=False)[:, 0]
    for axes, (title, times) in zip(all_axes, panels.items(), strict=True):
        baseline_name, baseline = next(iter(times.items()))
        names = sorted(times, key=times.get, reverse=True)
        colours = [PEER_COLOUR if name.startswith(PEERS) else OUR_COLOUR for name in names]
        bars = axes.barh(names, [baseline / times[name] for name in names], color=colours)
        axes.bar_label(bars, [f"{baseline / times[name]:.1f}x, {times[name]:.1f} ms" for name in names], padding=4)
        axes.set_title(title, loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.2)
    all_axes[-1].set_xlabel(f"Speed, in times that of {baseline_name}")
    figure.savefig(options.picture, dpi=110)


if __name__ == "__main__":
    main()
