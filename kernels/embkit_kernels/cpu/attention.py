"""The inputs of attention over a history. A task owns whole (group, sample) pairs."""

from numba import float32, int32
from torch import Tensor

from ..layout import History
from .compiling import helper
from .memory import pointer
from .runtime import Kernel, task_range, tasks_for
from .simd import Kind, float_bytes, kind_of, load, store, zeros


@helper
def _sample(shape: History, pair: int) -> int:
    """Outputs are group-major and inputs sample-major."""
    return pair % shape.batch * shape.groups + pair // shape.batch


@helper
def _side_slot(shape: History, slot: int) -> int:
    return slot if slot < shape.first_ad else slot - shape.ad_slots


@Kernel
def _attention_inputs(task: int, tasks: int, kind: Kind, sizes: tuple, tensors: tuple) -> None:
    shape = History(*sizes)
    size = float_bytes(kind)
    history, ads, attention, mask, side, ad_history = tensors
    part = shape.ad_slots * size
    sides = shape.slots - shape.ad_slots
    for pair in range(*task_range(task, tasks, shape.groups * shape.batch)):
        sample = _sample(shape, pair)
        for step in range(shape.steps):
            row = pair * shape.steps + step
            bits = int32(0)
            for slot in range(shape.slots):
                source = history + ((sample * shape.slots + slot) * shape.steps + step) * size
                seen = load(kind, source)
                ad = slot - shape.first_ad
                for j in range(size // 4):
                    bits |= pointer(source, int32)[j]
                if 0 <= ad < shape.ad_slots:
                    candidate = load(kind, ads + sample * part + ad * size)
                    target = attention + row * 4 * part + ad * size
                    store(kind, target, seen)
                    store(kind, target + part, candidate)
                    store(kind, target + 2 * part, seen - candidate)
                    store(kind, target + 3 * part, seen * candidate)
                    store(kind, ad_history + row * part + ad * size, seen)
                else:
                    store(kind, side + (row * sides + _side_slot(shape, slot)) * size, seen)
            pointer(mask, float32)[row] = bits & 0x7FFFFFFF != 0  # -0.0 is zero too


@Kernel
def _attention_inputs_backward(
    task: int, tasks: int, kind: Kind, sizes: tuple, tensors: tuple
) -> None:
    shape = History(*sizes)
    size = float_bytes(kind)
    history, ads, attention, side, ad_history, out_history, out_ads = tensors
    part = shape.ad_slots * size
    sides = shape.slots - shape.ad_slots
    for pair in range(*task_range(task, tasks, shape.groups * shape.batch)):
        sample = _sample(shape, pair)
        first = pair * shape.steps
        for slot in range(shape.slots):
            start = (sample * shape.slots + slot) * shape.steps * size
            ad = slot - shape.first_ad
            if not 0 <= ad < shape.ad_slots:
                for step in range(shape.steps):
                    source = side + ((first + step) * sides + _side_slot(shape, slot)) * size
                    store(kind, out_history + start + step * size, load(kind, source))
                continue
            candidate = load(kind, ads + sample * part + ad * size)
            summed = zeros(kind)
            for step in range(shape.steps):
                source = attention + (first + step) * 4 * part + ad * size
                at = start + step * size
                difference = load(kind, source + 2 * part)
                product = load(kind, source + 3 * part)
                direct = load(kind, source) + load(
                    kind, ad_history + (first + step) * part + ad * size
                )
                store(kind, out_history + at, direct + difference + product * candidate)
                through = (
                    load(kind, source + part) - difference + product * load(kind, history + at)
                )
                summed = summed + through
            store(kind, out_ads + sample * part + ad * size, summed)


def _launch(kernel: Kernel, shape: History, tensors: list[Tensor]) -> None:
    tasks = tasks_for(tensors[0].numel() // shape.dim, shape.dim)
    kernel(tasks, kind_of(shape.dim), tuple(shape), tuple(part.data_ptr() for part in tensors))


def attention_inputs(shape: History, history: Tensor, ads: Tensor, outs: list[Tensor]) -> None:
    _launch(_attention_inputs, shape, [history, ads, *outs])


def attention_inputs_backward(
    shape: History, history: Tensor, ads: Tensor, upstream: list[Tensor], outs: list[Tensor]
) -> None:
    _launch(_attention_inputs_backward, shape, [history, ads, *upstream, *outs])
