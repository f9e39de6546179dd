"""Collectives over a process group. With no group there is one rank, which sends nothing."""

import builtins
import contextlib
import importlib
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, distributed

Wait = Callable[[], Any]
"""What a `start_` method returns. Call it to wait for the transfer to end."""


def in_a_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def start_group(backend: str, **options: Any) -> None:
    """`init_process_group`, such that `destroy_process_group` ends the group's threads.

    One that is left running can abort the process while Python shuts down.
    """
    # torch imports this with the first optimiser. By then, its default arguments would hold the
    # group for good.
    importlib.import_module("torch.distributed.nn")
    distributed.init_process_group(backend, **options)


def _as_bytes(values: Tensor) -> Tensor:
    """Gloo and NCCL each lack some dtypes, so everything travels as bytes."""
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8)


class Ranks:
    """The processes of a group. Every method is collective: all call it, in the same order."""

    _gpu: torch.device | None = None

    def __init__(self, group: Any = None, alone: bool = False) -> None:
        self.group = group
        self.joined = in_a_group() and not alone
        self.rank = 0
        self.size = 1
        if self.joined:
            if not (group is None or isinstance(group, distributed.ProcessGroup)):
                raise TypeError(f"group must be a process group that has this rank, got {group!r}")
            self.rank = distributed.get_rank(group)
            self.size = distributed.get_world_size(group)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        whole = (distributed.get_rank(), distributed.get_world_size()) if in_a_group() else None
        if self.joined and self.group is not None and whole not in (None, (self.rank, self.size)):
            warnings.warn(
                "a pickle cannot hold a subgroup of ranks, so this rank's share will not find the "
                "others again. To keep a sharded table, use embkit.save and embkit.load",
                stacklevel=2,
            )
        return vars(self) | {"group": None, "_gpu": None}

    def follow(self, device: torch.device) -> Self:
        """Send host data through this device, if it is a GPU, and not through the current one."""
        self._gpu = device if device.type == "cuda" else None
        return self

    def _connected(self) -> bool:
        """Whether there is a group to send to. An unpickled table may have lost its own."""
        if not self.joined:
            return False
        if not (
            in_a_group()
            and distributed.get_rank(self.group) == self.rank
            and distributed.get_world_size(self.group) == self.size
        ):
            raise RuntimeError(
                f"this is the share of rank {self.rank} of {self.size}, and that process group is "
                "not here. To take a whole table elsewhere, freeze() or save() it on its ranks"
            )
        return True

    @property
    def device(self) -> torch.device:
        """Where host data must be to travel."""
        only_gpus = self._connected() and "cpu:" not in distributed.get_backend_config(self.group)
        if not only_gpus:
            return torch.device("cpu")
        return self._gpu or torch.device("cuda")

    def start_all_to_all(
        self, values: Tensor, sent: Sequence[int], out: Tensor, received: Sequence[int]
    ) -> Wait:
        """Send `sent[r]` rows to rank r, and fill `out` with what arrives, in rank order."""
        if not self._connected():
            out.copy_(values)
            return lambda: None
        row_bytes = math.prod(values.shape[1:]) * values.element_size()
        transfer = distributed.all_to_all_single(
            _as_bytes(out),
            _as_bytes(values.contiguous()),
            [count * row_bytes for count in received],
            [count * row_bytes for count in sent],
            self.group,
            async_op=True,
        )
        return transfer.wait

    def all_to_all(self, values: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        out = values.new_empty(sum(received), *values.shape[1:])
        wait = self.start_all_to_all(values, sent, out, received)
        wait()
        return out

    def transpose(self, values: Tensor) -> Tensor:
        """Row r goes to rank r, and row r of the result came from it."""
        return self.all_to_all(values, [1] * self.size, [1] * self.size)

    def routing(self, targets: Tensor) -> "Routing":
        """Plan to send each of some rows to its target rank."""
        sent = torch.bincount(targets, minlength=self.size)
        received = self.transpose(sent)
        return Routing(self, targets.argsort(stable=True), sent.tolist(), received.tolist())

    def all_gather(self, values: Tensor) -> Tensor:
        """All ranks' rows, in rank order. They need not have equally many."""
        if not self._connected():
            return values
        sizes = self.all_gather_object(len(values))
        out = values.new_empty(sum(sizes), *values.shape[1:])
        for rank, part in enumerate(out.split(sizes)):
            if rank == self.rank:
                part.copy_(values)
            if part.numel():
                distributed.broadcast(_as_bytes(part), group=self.group, group_src=rank)
        return out

    def start_all_reduce(self, values: Tensor) -> Wait:
        """Sum over the ranks, in place."""
        if not self._connected():
            return lambda: None
        return distributed.all_reduce(values, group=self.group, async_op=True).wait

    def all_reduce(self, values: Tensor) -> Tensor:
        wait = self.start_all_reduce(values)
        wait()
        return values

    def all_gather_object(self, value: Any) -> list[Any]:
        """Each rank's small Python value."""
        values = [value] * self.size
        if not self._connected():
            return values
        # Under NCCL, torch sends objects through the current GPU, which is 0 unless it was set.
        with torch.cuda.device(self._gpu) if self._gpu else contextlib.nullcontext():
            distributed.all_gather_object(values, value, self.group)
        return values

    def check_same(self, what: str, value: Any) -> None:
        values = self.all_gather_object(value)
        for rank, other in enumerate(values):
            if other != values[0]:
                raise ValueError(
                    f"{what} must be the same on every rank, but rank 0 has {values[0]!r:.200} "
                    f"and rank {rank} has {other!r:.200}"
                )

    @contextlib.contextmanager
    def raise_together(self) -> Iterator[None]:
        """Around local work: an error on one rank raises on all, so none is left waiting."""
        try:
            yield
        except Exception as error:
            self.all_gather_object((_builtin_kind(error), str(error)))
            raise
        for rank, failure in enumerate(self.all_gather_object(None)):
            if failure is not None:
                kind, message = failure
                raise getattr(builtins, kind)(f"on rank {rank}: {message}")


def _builtin_kind(error: Exception) -> str:
    """The nearest kind of exception that any rank can make from a message alone."""
    if isinstance(error, UnicodeError):
        return "ValueError"
    return next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins")


ALONE = Ranks(alone=True)


class Routing(NamedTuple):
    """Which rank each of some rows goes to, and the way back."""

    ranks: Ranks
    order: Tensor  # sorts the rows by their target rank
    sent: list[int]
    received: list[int]

    def send(self, values: Tensor) -> Tensor:
        """Gives the rows that were sent here, by source rank and then in their order."""
        return self.ranks.all_to_all(values[self.order], self.sent, self.received)

    def send_back(self, answers: Tensor) -> Tensor:
        """Takes an answer for each row that came, and gives one for each that was sent."""
        answers = self.ranks.all_to_all(answers, self.received, self.sent)
        return answers[self.order.argsort()]
