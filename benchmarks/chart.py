"""Draws the chart of docs/benchmarks.md."""

import matplotlib.pyplot as plt

PANELS = {
    "Convert to npz": {"weightpack": "convert npz", "cp and sync": "convert copy"},
    **{
        title: {
            "weightpack": f"npz, {cache}",
            **{p: f"{p}, {cache}" for p in ("h5py", "safetensors")},
        }
        for title, cache in (("Load from the page cache", "warm"), ("Load from the disk", "cold"))
    },
    "Save, with fsync": {"weightpack": "save npz", "safetensors": "save safetensors"},
}


def draw(seconds, path):
    heights = [len(bars) for bars in PANELS.values()]
    figure, axes = plt.subplots(
        len(PANELS), figsize=(7, 4.6), height_ratios=heights, layout="constrained"
    )
    figure.suptitle("GPT-2 124M with Adam, 1.49 GB. Shorter is better.")
    for panel, (title, bars) in zip(axes, PANELS.items(), strict=True):
        colours = ["#1f6feb" if "weightpack" in label else "#9aa4af" for label in bars]
        drawn = panel.barh(list(bars), [seconds[key] for key in bars.values()], color=colours)
        panel.bar_label(drawn, fmt="%.2f s", padding=3)
        panel.set_title(title, loc="left", fontsize=10, fontweight="bold")
        panel.set(xticks=[], xmargin=0.12, frame_on=False)
        panel.tick_params(length=0)
        panel.invert_yaxis()
    figure.savefig(path, dpi=110)
