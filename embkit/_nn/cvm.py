"""The options of pooling with counters, checked and turned into what kernels take."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from embkit_kernels import layout
from embkit_kernels.layout import Cvm

from .._base import checks as check

_NUMBERS = ("threshold", "show_coeff", "clk_coeff", "embed_threshold", "pad_value")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CVM:
    """Sum pooling that puts show and click features before each vector, with PaddleBox's names.

    With L(x) = log(1 + x) of the pooled counters, the default head is L(show), L(click) - L(show).

    Args:
        use_cvm: False leaves out the head, and the first `embed_thres_size` values.
        clk_filter: the head is L(show) alone. This wins over `fix_ctr_to_click`.
        fix_ctr_to_click: the head is L(show), L(click).
        cvm_offset: 3 adds conversions. The head is L(show), L(click), L(conversion) - L(click).
        show_filter: with conversions, leaves out L(show).
        need_filter: drop rows whose score is below `threshold`.
        threshold: the least score that is kept.
        threshold_vec: a threshold for each slot, in order. It turns `need_filter` on.
        xbox_diff_thres_filter: PaddleBox's switch for `threshold_vec`. It need not be given.
        show_coeff, clk_coeff: the score is `show_coeff * (show - click) + clk_coeff * click`.
        embed_threshold_filter: also drop rows with |v0| + ‖v1 .. v(m-1)‖ below `embed_threshold`.
        embed_threshold: the least magnitude that is kept.
        embed_thres_size: that m; 0 means every value.
        quant_ratio: round values to steps of 1 / this; 0 does not. By default 128 when filtering.
        rounding: "trunc" is PaddleBox's trunc(v * q + 0.5) / q, a step too high below zero.
            "nearest" uses floor.
        pad_value: what every pooled column holds when no row survives.
        embedx_concate_size: above 1, the first rows of a bag keep their positions, side by side.
        embedx_concate_filter: whether the filters apply when positions are kept.
        fill_zero: a filtered row leaves padding in its position. If False, later rows move up.
        overflow: rows beyond the last position are dropped ("drop"), or summed into it ("add").
    """

    use_cvm: bool = True
    clk_filter: bool = False
    fix_ctr_to_click: bool = False
    cvm_offset: int = 2
    show_filter: bool = False
    need_filter: bool = False
    threshold: float = 0.96
    threshold_vec: Sequence[float] | None = None
    xbox_diff_thres_filter: bool | None = None
    show_coeff: float = 0.2
    clk_coeff: float = 1.0
    embed_threshold_filter: bool = False
    embed_threshold: float = 0.0
    embed_thres_size: int = 0
    quant_ratio: int | None = None
    rounding: str = "trunc"
    pad_value: float = 0.0
    embedx_concate_size: int = 1
    embedx_concate_filter: bool = False
    fill_zero: bool = True
    overflow: str = "drop"

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.type is bool:
                check.choice(field.name, getattr(self, field.name), (False, True))
        for name in _NUMBERS:
            check.number(name, getattr(self, name), -math.inf)
        check.integer("cvm_offset", self.cvm_offset, 2, 3)
        check.integer("embed_thres_size", self.embed_thres_size)
        check.integer("embedx_concate_size", self.embedx_concate_size, 1)
        check.integer("quant_ratio", 0 if self.quant_ratio is None else self.quant_ratio)
        check.choice("rounding", self.rounding, ("trunc", "nearest"))
        check.choice("overflow", self.overflow, ("drop", "add"))
        if (given := self.threshold_vec) is not None:
            given = given.tolist() if hasattr(given, "tolist") else given
            if isinstance(given, str | Mapping) or not isinstance(given, Sequence):
                raise TypeError(
                    f"threshold_vec must be a list of numbers, got {check.describe(given)}"
                )
            values = tuple(check.number("threshold_vec", value, -math.inf) for value in given)
            object.__setattr__(self, "threshold_vec", values)
        self._check_together()

    def _check_together(self) -> None:
        conversions = self.cvm_offset == 3
        per_slot = self.threshold_vec is not None
        two_counters_only = (
            "clk_filter",
            "fix_ctr_to_click",
            "quant_ratio",
            "embed_threshold_filter",
        )
        for name in two_counters_only:
            if conversions and getattr(self, name):
                raise ValueError(f"{name} does not go with cvm_offset=3, the conversion variant")
        if self.show_filter and not conversions:
            raise ValueError("show_filter needs cvm_offset=3, the conversion variant")
        if self.embed_threshold_filter and not (self.need_filter or per_slot):
            raise ValueError("embed_threshold_filter needs need_filter")
        if self.embedx_concate_size > 1 and self.embed_thres_size:
            raise ValueError("embedx_concate_size above 1 needs embed_thres_size=0")
        if self.xbox_diff_thres_filter not in (None, per_slot):
            raise ValueError(
                "xbox_diff_thres_filter must be True with threshold_vec, and only then"
            )

    def _head(self) -> int:
        if not self.use_cvm:
            return layout.NO_HEAD
        if self.cvm_offset == 3:
            return layout.CLICK_CONVERSION if self.show_filter else layout.SHOW_CLICK_CONVERSION
        if self.clk_filter:
            return layout.SHOW
        return layout.SHOW_CLICK if self.fix_ctr_to_click else layout.SHOW_RATE

    def _resolve(self, slots: int, values: int) -> tuple[Cvm, tuple[float, ...]]:
        """The kernels' options for rows of that many values, and each slot's threshold."""
        size = int(self.embed_thres_size)
        summing = self.embedx_concate_size == 1
        most = values if self.use_cvm else values - 1  # Without a head, one value must remain.
        if size > most:
            raise ValueError(
                f"embed_thres_size is {size}; expected at most {most} for {values} values"
            )
        thresholds = (self.threshold,) * slots if self.threshold_vec is None else self.threshold_vec
        if len(thresholds) != slots:
            raise ValueError(
                f"threshold_vec has {len(thresholds)} entries; expected {slots}, one a slot"
            )
        asked = bool(self.need_filter) or self.threshold_vec is not None
        filtered = asked and bool(summing or self.embedx_concate_filter)
        ratio = self.quant_ratio
        if ratio is None:
            ratio = 128 if asked and self.cvm_offset == 2 else 0
        rounding = layout.TRUNCATE if self.rounding == "trunc" else layout.FLOOR
        how = Cvm(
            counters=int(self.cvm_offset),
            head=self._head(),
            skip=0 if self.use_cvm else size,
            filtered=filtered,
            magnitude=(size or values) if filtered and self.embed_threshold_filter else 0,
            rounding=rounding if ratio else layout.EXACT,
            positions=int(self.embedx_concate_size),
            close_up=filtered and not summing and not self.fill_zero,
            spill=bool(summing or self.overflow == "add"),
            show_coeff=float(self.show_coeff),
            clk_coeff=float(self.clk_coeff),
            min_magnitude=float(self.embed_threshold),
            ratio=float(ratio or 1),
            pad=float(self.pad_value),
        )
        return how, tuple(thresholds)


def sample_mask(grad_mask: Tensor | None, size: int, device: torch.device) -> Tensor | None:
    if grad_mask is None:
        return None
    check.shaped("grad_mask", check.tensor("grad_mask", grad_mask, device), (size,))
    return grad_mask != 0


def masked(values: Tensor, mask: Tensor | None) -> Tensor:
    """Contiguous `values`, with zeros for the samples that the mask leaves out."""
    if mask is not None:
        values = torch.where(mask.view(-1, *[1] * (values.ndim - 1)), values, 0)
    return check.plain(values)
