"""Draw performance.png from the records: `python docs/plot.py data/results/MACHINE.csv`."""

import csv
import sys
from pathlib import Path

from matplotlib.figure import Figure

WORKLOADS = ["small", "large", "ragged"]
CONTENDERS = ["embkit", "embkit-frozen", "fbgemm", "nn.EmbeddingBag", "torchrec-mch"]

with open(sys.argv[1], newline="") as file:
    records = [r for r in csv.DictReader(file) if r["status"] == "ok"]
figure = Figure(figsize=(9, 3.6), dpi=90, layout="constrained")
grid = figure.subplots(2, len(WORKLOADS), sharey="row")
for row, mode in zip(grid, ["step", "forward"], strict=True):
    for axes, workload in zip(row, WORKLOADS, strict=True):
        own = {r["contender"]: r for r in records if (r["workload"], r["mode"]) == (workload, mode)}
        names = [name for name in reversed(CONTENDERS) if name in own]
        # MCH evicts on some steps only, which a median would hide.
        uneven = {("torchrec-mch", "step"): "mean_ms"}
        times = [float(own[name][uneven.get((name, mode), "median_ms")]) for name in names]
        bars = axes.barh(names, times, color=["C0" if "embkit" in n else "0.7" for n in names])
        axes.bar_label(bars, fmt="%.3g", padding=2, fontsize=8)
        axes.set_title(f"{workload}: {mode} (ms)", fontsize=10, loc="left")
        axes.set_xticks([])
        axes.margins(x=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
figure.savefig(Path(__file__).with_name("performance.png"))
