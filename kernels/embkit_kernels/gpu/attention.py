"""The inputs of attention over a history.

A program owns one (group, sample) pair and walks it in tiles of steps by columns. Each value is
read once, and the candidate's gradient is summed in registers, with no atomics.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..layout import History
from .runtime import kernel, launch, tile


@triton.jit
def _pair(batch: tl.tensor, groups: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's place in the outputs, which are group-major, and in the inputs."""
    pair = tl.program_id(0).to(tl.int64)
    return pair, pair % batch * groups + pair // batch


@kernel("batch", "groups", "steps")
def _attention_inputs_kernel(
    history: tl.tensor,
    ads: tl.tensor,
    attention: tl.tensor,
    mask: tl.tensor,
    side: tl.tensor,
    ad_history: tl.tensor,
    batch: tl.tensor,
    groups: tl.tensor,
    steps: tl.tensor,
    SLOTS: tl.constexpr,
    ADS: tl.constexpr,
    FIRST_AD: tl.constexpr,
    WIDTH: tl.constexpr,
    STEPS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    pair, sample = _pair(batch, groups)
    done = 0
    while done < steps:
        step = done + tl.arange(0, STEPS)[:, None]
        row = pair * steps + step
        used = tl.zeros([STEPS, COLUMNS], tl.int32)
        for slot in range(SLOTS):
            ad = slot - FIRST_AD
            for first in range(0, WIDTH, COLUMNS):
                column = first + tl.arange(0, COLUMNS)[None, :]
                live = (step < steps) & (column < WIDTH)
                source = history + ((sample * SLOTS + slot) * steps + step) * WIDTH + column
                seen = tl.load(source, mask=live, other=0.0)
                used |= (seen != 0).to(tl.int32)
                if (ad >= 0) & (ad < ADS):
                    own = ads + (sample * ADS + ad) * WIDTH + column + 0 * step
                    candidate = tl.load(own, mask=live, other=0.0)
                    target = attention + (row * 4 * ADS + ad) * WIDTH + column
                    tl.store(target, seen, mask=live)
                    tl.store(target + ADS * WIDTH, candidate, mask=live)
                    tl.store(target + 2 * ADS * WIDTH, seen - candidate, mask=live)
                    tl.store(target + 3 * ADS * WIDTH, seen * candidate, mask=live)
                    tl.store(ad_history + (row * ADS + ad) * WIDTH + column, seen, mask=live)
                else:
                    place = row * (SLOTS - ADS) + (slot if FIRST_AD > 0 else slot - ADS)
                    tl.store(side + place * WIDTH + column, seen, mask=live)
        tl.store(mask + row, tl.max(used, 1, keep_dims=True).to(tl.float32), mask=step < steps)
        done += STEPS


@kernel("batch", "groups", "steps")
def _attention_inputs_backward_kernel(
    history: tl.tensor,
    ads: tl.tensor,
    attention: tl.tensor,
    side: tl.tensor,
    ad_history: tl.tensor,
    out_history: tl.tensor,
    out_ads: tl.tensor,
    batch: tl.tensor,
    groups: tl.tensor,
    steps: tl.tensor,
    SLOTS: tl.constexpr,
    ADS: tl.constexpr,
    FIRST_AD: tl.constexpr,
    WIDTH: tl.constexpr,
    STEPS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    pair, sample = _pair(batch, groups)
    for slot in range(SLOTS):
        ad = slot - FIRST_AD
        is_ad = (ad >= 0) & (ad < ADS)
        for first in range(0, WIDTH, COLUMNS):
            column = first + tl.arange(0, COLUMNS)[None, :]
            own = (sample * ADS + ad) * WIDTH + column
            candidate = tl.load(ads + own, mask=(column < WIDTH) & is_ad, other=0.0)
            summed = tl.zeros([STEPS, COLUMNS], tl.float32)
            done = 0
            while done < steps:
                step = done + tl.arange(0, STEPS)[:, None]
                row = pair * steps + step
                live = (step < steps) & (column < WIDTH)
                at = ((sample * SLOTS + slot) * steps + step) * WIDTH + column
                if is_ad:
                    source = attention + (row * 4 * ADS + ad) * WIDTH + column
                    difference = tl.load(source + 2 * ADS * WIDTH, mask=live, other=0.0)
                    product = tl.load(source + 3 * ADS * WIDTH, mask=live, other=0.0)
                    direct = tl.load(
                        ad_history + (row * ADS + ad) * WIDTH + column, mask=live, other=0.0
                    )
                    gradient = (
                        direct
                        + tl.load(source, mask=live, other=0.0)
                        + difference
                        + product * candidate
                    )
                    summed += tl.load(source + ADS * WIDTH, mask=live, other=0.0) - difference
                    summed += product * tl.load(history + at, mask=live, other=0.0)
                else:
                    place = row * (SLOTS - ADS) + (slot if FIRST_AD > 0 else slot - ADS)
                    gradient = tl.load(side + place * WIDTH + column, mask=live, other=0.0)
                tl.store(out_history + at, gradient, mask=live)
                done += STEPS
            tl.store(
                out_ads + own, tl.sum(summed, 0, keep_dims=True), mask=(column < WIDTH) & is_ad
            )


def _launch(function: object, shape: History, tensors: list[Tensor]) -> None:
    steps, columns = tile(shape.dim, 512, 32)
    launch(
        function,
        (shape.groups * shape.batch,),
        *tensors,
        *(shape.batch, shape.groups, shape.steps),
        SLOTS=shape.slots,
        ADS=shape.ad_slots,
        FIRST_AD=shape.first_ad,
        WIDTH=shape.dim,
        STEPS=steps,
        COLUMNS=columns,
        num_warps=2,
    )


def attention_inputs(shape: History, history: Tensor, ads: Tensor, outs: list[Tensor]) -> None:
    _launch(_attention_inputs_kernel, shape, [history, ads, *outs])


def attention_inputs_backward(
    shape: History, history: Tensor, ads: Tensor, upstream: list[Tensor], outs: list[Tensor]
) -> None:
    _launch(_attention_inputs_backward_kernel, shape, [history, ads, *upstream, *outs])
