"""Rounds or prunes every matrix of a model in place."""

import torch


def _rounded(weight, bits=4):
    groups = weight.reshape(-1, 32)
    step = groups.abs().amax(1, keepdim=True).clamp_min(1e-12) / (2 ** (bits - 1) - 1)
    return ((groups / step).round() * step).view_as(weight)


def _pruned(weight, share=0.3):
    return weight * (weight.abs() > weight.abs().kthvalue(round(share * weight.shape[-1]), keepdim=True).values)


DAMAGES = {"rounding": _rounded, "pruning": _pruned}


@torch.no_grad()
def damaged(model, damage="rounding", **options):
    for weight in (weight for weight in model.parameters() if weight.ndim > 1):
        weight.copy_(DAMAGES[damage](weight, **options))
    return model
