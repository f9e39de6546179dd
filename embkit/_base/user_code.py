"""Calling and pickling the functions that users plug in."""

import contextlib
import copy
import inspect
import operator
import pickle
from collections.abc import Iterator
from typing import Any

import cloudpickle
import torch


@contextlib.contextmanager
def running(name: str, outcome: str) -> Iterator[None]:
    """Around a user's function. An error keeps its type, and says what became of the table."""
    try:
        with torch.no_grad():
            yield
    except Exception as error:
        error.add_note(f"This came from {name}. {outcome}")
        raise


class Argument:
    """Pickles and copies as the value that it wraps, but names the argument if that fails."""

    def __init__(self, name: str, value: Any) -> None:
        self.name = name
        self.value = value

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.value, memo)

    def unwrapped(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.value], 0)

    def __reduce__(self) -> tuple[Any, ...]:
        # Try plain functions alone. A method would bring its object, which may hold this table.
        parts = [self.value, *getattr(self.value, "__dict__", {}).values()]
        try:
            pickle.dumps([part for part in parts if inspect.isfunction(part)])
        except (pickle.PicklingError, AttributeError) as error:
            raise pickle.PicklingError(
                f"the table's {self.name}= cannot be pickled. Give it an importable function, "
                f"defined at the top of a module, or store the table with embkit.save: {error}"
            ) from error
        return self.unwrapped()


# `launch` sends its job with cloudpickle, which can copy a lambda too.
cloudpickle.Pickler.dispatch_table[Argument] = Argument.unwrapped
