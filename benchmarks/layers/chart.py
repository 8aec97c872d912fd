"""Results as a picture: each layer's speed-up over XLA, and its distance from the limit."""

from pathlib import Path

from matplotlib import ticker
from matplotlib.figure import Figure

from benchmarks.layers.results import Results

BAND = 0.8  # of the space between two layers, shared by their passes' bars


def draw(results: Results, path: Path) -> None:
    layers = list(dict.fromkeys(row.layer for row in results.rows))
    names = list(dict.fromkeys(row.pass_name for row in results.rows))
    figure = Figure(figsize=(11, 1.6 + 0.32 * len(layers)), layout="constrained")
    speed, limit = figure.subplots(1, 2, sharey=True, width_ratios=(2, 1))

    height = BAND / len(names)
    for row in results.rows:
        slot = names.index(row.pass_name)
        place = layers.index(row.layer) + (slot + 0.5) * height - BAND / 2
        if row.speedup is None or row.our_us is None:
            note = " failed" if row.failure else " XLA cannot run it"
            speed.text(1, place, note, color="red", fontsize=7, va="center")
            continue
        color = f"C{slot}"
        bar = speed.barh(place, row.speedup - 1, height, left=1, color=color, label=row.pass_name)
        label = "ran XLA" if row.algorithm == "xla" else f"{row.speedup:.3g}"
        speed.bar_label(bar, [label], padding=2, fontsize=6)
        limit.barh(place, row.limit_us / row.our_us, height, color=color)

    speedups = [1.0, *(row.speedup for row in results.rows if row.speedup)]
    speed.set_xscale("log", base=2)
    speed.set_xlim(min(speedups) / 2, max(speedups) * 2)
    speed.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}×"))
    speed.set_xlabel("XLA's time over ours")
    speed.set_yticks(range(len(layers)), layers, fontsize=8)
    speed.set_ylim(len(layers) - 0.5, -0.5)
    limit.xaxis.set_major_formatter(ticker.PercentFormatter(1))
    limit.set_xlabel("share of the H100's limit")
    for axes in (speed, limit):
        axes.axvline(1, color="black", linewidth=0.8)
        axes.grid(axis="x", alpha=0.3)
        axes.set_axisbelow(True)

    handles, labels = speed.get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))  # one entry for each pass, not for each bar
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=len(names))
    figure.suptitle(f"pallas_conv ({results.algorithm}) on {results.device}")
    figure.savefig(path, dpi=130)
