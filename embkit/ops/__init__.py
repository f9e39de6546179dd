"""Operators of industrial click models, on tensors that you supply."""

from ._attention import fused_seq_tensor
from ._dense import batch_fc, log_loss
from ._seqpool import cvm, fused_seqpool_cvm

__all__ = ["batch_fc", "cvm", "fused_seq_tensor", "fused_seqpool_cvm", "log_loss"]
