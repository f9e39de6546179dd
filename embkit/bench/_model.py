"""Inference with a whole model, frozen against its training table."""

from functools import partial

import torch

from .. import datasets, models
from .._frozen.freeze import freeze
from ._records import Record, environment
from ._run import BATCHES, QUEUED_PASSES, back_to_back_summary, summary, timed, timed_back_to_back

SIZES = (2048, 8192)


def dcnv2(
    device: torch.device, rounds: int, sizes: tuple[int, ...] = SIZES, back_to_back: bool = False
) -> list[Record]:
    """DeepRec's reference shape on Criteo-shaped data. `table_share` is the lookup's part."""
    data = datasets.synthetic(BATCHES * max(sizes), ids_per_slot=1_000_000)
    model = models.DCNv2(
        data.slots, 64, num_dense=data.num_dense, hidden=(1024, 512, 256), rank=256, device=device
    )
    for batch in data.batches(max(sizes), device=device):
        model.bag(batch.sparse)  # gives every id a row
    model.eval()
    frozen = freeze(model)
    versions = {"embkit": model, "embkit-frozen": frozen}
    records = []
    for size in sizes:
        batches = list(data.batches(size, device=device))[:BATCHES]
        model_times: dict[str, list[float]] = {name: [] for name in versions}
        table_times: dict[str, list[float]] = {name: [] for name in versions}
        queued_times: dict[str, list[float]] = {name: [] for name in versions}
        with torch.no_grad():
            torch.testing.assert_close(model(batches[0]), frozen(batches[0]))
            for _ in range(rounds):
                for name, version in versions.items():
                    for batch in batches:
                        model_times[name].append(timed(partial(version, batch), device))
                    for batch in batches:
                        table_times[name].append(timed(partial(version.bag, batch.sparse), device))
                    if back_to_back:
                        queue = batches * QUEUED_PASSES
                        queued_times[name].append(timed_back_to_back(version, queue, device))
        for name in versions:
            whole = summary(model_times[name]) | back_to_back_summary(queued_times[name])
            table = summary(table_times[name])
            labels = {"workload": "dcnv2", "mode": f"B={size}", "contender": name, "status": "ok"}
            share = {"table_share": round(table["median_ms"] / whole["median_ms"], 3)}
            records.append(labels | whole | share | {"batch_size": size} | environment(device))
    return records
