"""Collectives over a process group. With no group there is one rank, which sends nothing."""

import builtins
import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, distributed


def in_a_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _as_bytes(values: Tensor) -> Tensor:
    """Gloo and NCCL each lack some dtypes."""
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8)


class Ranks:
    """Every method is collective: all ranks call them, in the same order."""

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
        return vars(self) | {"group": None}

    def _connected(self) -> bool:
        if self.joined and not (
            in_a_group()
            and distributed.get_rank(self.group) == self.rank
            and distributed.get_world_size(self.group) == self.size
        ):
            raise RuntimeError(
                f"this is the share of rank {self.rank} of {self.size}, and that process group is "
                "not here. To take a whole table elsewhere, freeze() or save() it on its ranks"
            )
        return self.joined

    @property
    def device(self) -> torch.device:
        """Where host data must be to travel."""
        only_gpus = self._connected() and "cpu:" not in distributed.get_backend_config(self.group)
        return torch.device("cuda" if only_gpus else "cpu")

    def start_all_to_all(
        self, values: Tensor, sent: Sequence[int], out: Tensor, received: Sequence[int]
    ) -> Callable[[], Any]:
        """Send `sent[r]` rows to rank r, and fill `out` in rank order. Call the result to wait."""
        if not self._connected():
            out.copy_(values)
            return lambda: None
        row = math.prod(values.shape[1:]) * values.element_size()
        incoming, outgoing = ([count * row for count in counts] for counts in (received, sent))
        flat = _as_bytes(out), _as_bytes(values.contiguous())
        return distributed.all_to_all_single(*flat, incoming, outgoing, self.group, True).wait

    def all_to_all(self, values: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        out = values.new_empty(sum(received), *values.shape[1:])
        self.start_all_to_all(values, sent, out, received)()
        return out

    def transpose(self, values: Tensor) -> Tensor:
        """Row r goes to rank r, and row r of the result came from it."""
        return self.all_to_all(values, [1] * self.size, [1] * self.size)

    def routing(self, targets: Tensor) -> "Routing":
        """Plan to send each of some rows to its target rank."""
        counts = torch.bincount(targets, minlength=self.size)
        return Routing(
            self, targets.argsort(stable=True), counts.tolist(), self.transpose(counts).tolist()
        )

    def all_gather(self, values: Tensor) -> Tensor:
        """All ranks' rows, in rank order."""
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

    def start_all_reduce(self, values: Tensor) -> Callable[[], Any]:
        """Sum over the ranks, in place. Call the result to wait."""
        if not self._connected():
            return lambda: None
        return distributed.all_reduce(values, group=self.group, async_op=True).wait

    def all_reduce(self, values: Tensor) -> Tensor:
        self.start_all_reduce(values)()
        return values

    def all_gather_object(self, value: Any) -> list[Any]:
        """Each rank's small Python value."""
        values = [value] * self.size
        if self._connected():
            distributed.all_gather_object(values, value, self.group)
        return values

    def check_same(self, what: str, value: Any) -> None:
        for rank, other in enumerate(values := self.all_gather_object(value)):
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
            kind = next(k for k in type(error).__mro__ if k.__module__ == "builtins")
            self.all_gather_object(
                ("ValueError" if issubclass(kind, UnicodeError) else kind.__name__, str(error))
            )
            raise
        for rank, failure in enumerate(self.all_gather_object(None)):
            if failure is not None:
                raise getattr(builtins, failure[0])(f"on rank {rank}: {failure[1]}")


ALONE = Ranks(alone=True)


class Routing(NamedTuple):
    """Rows' way to their target ranks, and back."""

    ranks: Ranks
    order: Tensor
    sent: list[int]
    received: list[int]

    def send(self, values: Tensor) -> Tensor:
        """The rows sent here, by source rank and then in their order."""
        return self.ranks.all_to_all(values[self.order], self.sent, self.received)

    def send_back(self, answers: Tensor) -> Tensor:
        answers = self.ranks.all_to_all(answers, self.received, self.sent)
        return answers[self.order.argsort()]
