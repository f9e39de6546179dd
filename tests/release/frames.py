"""A frame of the rarer types of id, and a model of it. To write a release's fixture:

git archive COMMIT | tar -x -C old && cp -r tests/release old/tests
cd old && PYTHONPATH=kernels python -m tests.release.frames ../tests/fixtures/COMMIT-frames
"""

import datetime
import io
import shutil
import sys
import tempfile
from decimal import Decimal
from pathlib import Path

import pandas as pd
import torch

import embkit as ek

_TIMES = pd.Series(pd.to_datetime(["2024-01-02 03:04:05.25", "2024-01-03 00:00:00.00"]))
FRAME = pd.DataFrame(
    {
        "click": [1, 0],
        "user": [7, 8],
        "flag": [True, False],
        "day": [datetime.date(2024, 1, 2), datetime.date(2024, 1, 3)],
        "time": _TIMES.astype("datetime64[us]"),
        "zoned": _TIMES.astype("datetime64[ns]").dt.tz_localize("UTC"),
        "wait": pd.to_timedelta([90, 1], "s").astype("timedelta64[ms]"),
        "price": [Decimal("7.50"), Decimal("0.00")],
    }
)
TEXT = "click;geo;hist\n1;12,34;[11, 12, 13]\n0;7,0;[]\n"


def from_frame(**options):
    return ek.Dataset.from_pandas(FRAME, label="click", sparse=list(FRAME)[1:], **options)


def from_text(**options):
    roles = {"label": "click", "sparse": ["geo"], "lists": {"hist": ","}}
    return ek.read(io.StringIO(TEXT), **roles, **options)


def from_partitions(folder, **options):
    if not folder.exists():
        frame = pd.DataFrame({"click": [1, 0], "user": [7, 8], "country": ["DE", "FR"]})
        frame.to_parquet(folder, partition_cols=["country"])
    return ek.read(folder, **options)


def bag_for(data):
    return ek.HashEmbeddingBag(data.slots, 2, device="cpu")


def write(folder, data):
    """Train for a step, and store the table with its schema and what it then gives the samples."""
    bag = bag_for(data)
    optimizer = ek.optim.SGD(bag, lr=1.0)
    samples = next(data.batches(9)).sparse
    bag(samples).sum().backward()
    optimizer.step()
    vectors = bag.eval()(samples).tolist()
    ek.save(folder, bag, metadata={"schema": data.schema.to_dict(), "vectors": vectors})


def main(target):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryDirectory() as scratch:
        root = Path(name)
        write(root / "frame", from_frame())
        write(root / "text", from_text())
        write(root / "partitions", from_partitions(Path(scratch, "log"), label="click"))
        shutil.make_archive(target, "zip", root)


if __name__ == "__main__":
    main(sys.argv[1])
