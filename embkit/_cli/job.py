"""The stages of `embkit train`. Nothing is written until the last, which is all or nothing."""

import math
import warnings
from pathlib import Path
from typing import Any

import torch

from .. import models
from .._base import checks as check
from .._base.ranks import Ranks, in_a_group
from .._checkpoint.loading import load
from .._checkpoint.manifest import MANIFEST, read_manifest
from .._checkpoint.saving import save_delta
from .._data.dataset import Dataset, Passes
from .._data.reading import read
from .._distributed.sharding import shard
from .._training.evaluation import predict
from .._training.loop import default_optimizers, fit
from .._training.monitor import Monitor
from .._training.saved_model import rebuilt, save_model, schema_in
from ..optim._base import SparseOptimizer
from .score import quality

_MODELS: dict[str, dict[str, Any]] = {"DCNv2": {"rank": 32}, "DeepFM": {}, "DLRM": {}}
_FEWEST_TO_SPLIT = 20  # samples


def _print_on_rank_0(message: object) -> None:
    if Ranks().rank == 0:
        print(message, flush=True)


class Job:
    """Its arguments are the command's. It refuses now what would make the save fail."""

    def __init__(
        self,
        out: Path | None,
        resume: Path | None,
        delta: bool,
        model: str,
        lr: float | None,
        dense_lr: float | None,
    ) -> None:
        out = out or resume
        if out is None:
            raise ValueError("--out must name the folder for the model")
        if out.is_file():
            raise ValueError(f"--out is the file {out}; expected a folder")
        if files := [parent for parent in out.parents if parent.is_file()]:
            raise ValueError(f"--out is within the file {files[0]}; expected a folder")
        self._replaces = (out / MANIFEST).exists()
        if self._replaces:
            read_manifest(out, upto=0)
        self.schema: Any = None if resume is None else schema_in(resume)
        if resume is not None and self.schema is None:
            raise ValueError(f"{resume} was saved with no schema, so a log cannot be read for it")
        if delta and (resume is None or resume.resolve() != out.resolve()):
            raise ValueError("--delta adds to the folder of --resume, so give that, and no --out")
        self._name = {name.lower(): name for name in _MODELS}.get(model.lower(), model)
        check.choice("--model", self._name, _MODELS)
        self._has_ids = self.schema is not None and bool(self.schema._ids.tables())
        self._out = out
        self._resume = resume
        self._delta = delta
        self._lr = None if lr is None else check.number("--lr", lr)
        self._dense_lr = None if dense_lr is None else check.number("--dense-lr", dense_lr)

    def read(
        self,
        source: Any,
        valid: str | None,
        holdout: float | None,
        pass_size: int | None,
        options: dict[str, Any],
    ) -> tuple[Dataset, Dataset | None]:
        """The data to train on, and that held out."""
        share = 0.1 if holdout is None else check.number("--holdout", holdout, below=1)
        if holdout and (valid is not None or pass_size is not None):
            raise ValueError(
                "--holdout splits a log in memory, so it cannot go with --valid or --pass-size"
            )
        data = read(source, pass_size=pass_size, **options)
        if data.schema is None or data.schema.label is None:
            raise ValueError("--label must name the column to predict")
        if data._samples.labels is None:
            raise ValueError(f"the log must have each of the model's labels, {data.schema.label!r}")
        _print_on_rank_0(data)
        held_out = None
        if valid is not None:
            held_out = read(valid, like=data, decimal=options["decimal"], pass_size=pass_size)
        elif share and pass_size is None and len(data) >= _FEWEST_TO_SPLIT:
            # A model that is resumed has learnt with its own scaling and buckets.
            data, held_out = data.split(1 - share, rescale=self._resume is None)
        self.schema = data.schema
        return data, held_out

    def build(self, dim: int, device: torch.device) -> None:
        if self._resume is None:
            model = getattr(models, self._name)(
                self.schema.slots,
                dim,
                num_dense=sum(self.schema.dense.values()),
                num_labels=len(self.schema._label_names),
                device=device,
                pooling="sqrtn",
                **_MODELS[self._name],
            )
        else:
            model, _ = rebuilt(self._resume, device)
        self._model = shard(model) if model.bag is not None or in_a_group() else model
        self._optimizers = default_optimizers(model)
        if self._resume is not None:
            self._load(self._resume)
        for optimizer in self._optimizers:
            lr = self._lr if isinstance(optimizer, SparseOptimizer) else self._dense_lr
            if lr is not None:
                optimizer.param_groups[0]["lr"] = lr

    def _load(self, folder: Path) -> None:
        saved = [each["class"] for each in read_manifest(folder)["optimizers"]]
        own = [type(each).__name__ for each in self._optimizers]
        if saved and saved != own:
            raise ValueError(
                f"{folder} was trained with the optimisers {saved}, but this command uses {own}. "
                "Go on in Python, or save the model there with no optimisers"
            )
        if saved:
            load(folder, self._model, *self._optimizers)
            return
        if self._delta:
            raise ValueError(
                f"{folder} has no optimiser state, which a delta cannot add; "
                "resume it once without --delta"
            )
        warnings.warn(f"{folder} has no optimiser state, so that starts afresh", stacklevel=1)
        load(folder, self._model)

    def fit(self, data: Dataset, valid: Dataset | None, monitor: str | None, **how: Any) -> None:
        if monitor is not None and valid is None:
            raise ValueError("--monitor needs held-out data, from --valid or --holdout")
        history = fit(
            self._model,
            data,
            valid=valid,
            optimizers=self._optimizers,
            patience=None if valid is None else 1,
            monitor=monitor,
            **how,
        )
        best = history[-1]
        if valid is not None:
            best = Monitor(monitor, valid._samples.example()).best(history)
        if not math.isfinite(best["loss"]) or not self._is_sound(data):
            raise ValueError(
                f"training diverged, so nothing was saved to {self._out}. Lower --lr or "
                "--dense-lr, or look for extreme values in the log"
            )
        if valid is None:
            return
        scores = {key.removeprefix("valid_"): value for key, value in best.items()}
        _print_on_rank_0(f"held-out {quality(scores, self.schema)}, after epoch {best['epoch']}")

    def _is_sound(self, data: Dataset) -> bool:
        """A loss is from before its step, so it cannot show what the last step did."""
        values = list(self._model.parameters())
        for state in self._optimizers[-1].state.values():
            values += state.values()
        if not isinstance(data, Passes):
            values.append(predict(self._model, data[-1000:]))
        return all(each.isfinite().all() for each in values)

    def save(self) -> None:
        keys = 0 if self._model.bag is None else self._model.bag.num_keys()
        if self._delta:
            save_delta(self._out, self._model, *self._optimizers)
            _print_on_rank_0(f"added a delta to {self._out}, which now has {keys:,} keys")
            return
        save_model(self._out, self._model, self.schema, *self._optimizers, keep_ids=self._has_ids)
        replaced = ", and replaced the model that was there" if self._replaces else ""
        _print_on_rank_0(f"saved {keys:,} keys to {self._out}{replaced}")
