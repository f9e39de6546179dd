"""PaddleBox's dense operators. PyTorch's own kernels do the work, so embkit has none for them."""

import torch
from torch import Tensor

from .._base import checks as check


def batch_fc(
    input: Tensor, weight: Tensor, bias: Tensor, batchcount: int = 0, transpose_weight: bool = False
) -> Tensor:
    """G independent linear layers, as one `torch.baddbmm` on strided views.

    | Layout | input | weight | bias | result |
    |---|---|---|---|---|
    | default | `[G, B, I]` | `[G, I, O]` | `[G, O]` | `[G, B, O]` |
    | `batchcount=G` | `[B, G*I]` | `[I, G*O]` | `[1, G*O]` | `[B, G*O]` |
    | and `transpose_weight` | `[G, B, I]` | `[I, G*O]` | `[1, G*O]` | `[G, B, O]` |
    """
    device = check.floats("input", input).device
    groups = check.integer("batchcount", batchcount)
    check.floats("weight", weight, None, device)
    check.floats("bias", bias, None, device)
    if transpose_weight and not groups:
        raise ValueError("transpose_weight needs batchcount, the number of layers")
    if groups:
        if weight.ndim != 2 or weight.shape[1] % groups:
            raise ValueError(f"weight has shape {tuple(weight.shape)}; expected [I, {groups} * O]")
        check.shaped("bias", bias, (1, weight.shape[1]))
        weight = weight.unflatten(1, (groups, weight.shape[1] // groups)).transpose(0, 1)
    else:
        if weight.ndim != 3:
            raise ValueError(f"weight has shape {tuple(weight.shape)}; expected [G, I, O]")
        check.shaped("bias", bias, (weight.shape[0], weight.shape[2]))
    layers, inputs, outputs = weight.shape
    bias = bias.reshape(layers, 1, outputs)
    if groups and not transpose_weight:
        check.shaped("input", input, (*input.shape[:1], layers * inputs))
        grouped = input.unflatten(1, (layers, inputs)).transpose(0, 1)
        return torch.baddbmm(bias, grouped, weight).transpose(0, 1).flatten(1)
    batch_size = input.shape[1] if input.ndim > 1 else 1
    check.shaped("input", input, (layers, batch_size, inputs))
    return torch.baddbmm(bias, input, weight)


def log_loss(probabilities: Tensor, labels: Tensor, epsilon: float = 1e-4) -> Tensor:
    """`-y * log(p + epsilon) - (1 - y) * log(1 - p + epsilon)` for each sample, as in PaddleBox.

    For training, prefer `binary_cross_entropy_with_logits`, which needs no epsilon.
    """
    p = check.floats("probabilities", probabilities)
    epsilon = check.number("epsilon", epsilon)
    check.shaped("labels", check.tensor("labels", labels, p.device), p.shape)
    y = labels.to(p.dtype)
    return -torch.xlogy(y, p + epsilon) - torch.xlogy(1 - y, 1 - p + epsilon)
