"""Margin softmax in plain PyTorch, in one process, written from the formulas."""

import math

import torch
from torch.nn.functional import cross_entropy, normalize, one_hot

from commlayer import nn


def with_margin(cosine, margin):
    if isinstance(margin, nn.CosFace):
        return cosine - margin.margin
    if isinstance(margin, nn.CombinedMargin):
        return torch.cos(margin.m1 * cosine.acos() + margin.m2) - margin.m3
    m = margin.margin
    shifted = cosine * math.cos(m) - (1 - cosine**2).sqrt() * math.sin(m)
    if margin.straight_through:
        return cosine + (shifted - cosine).detach()
    return torch.where(cosine.acos() <= math.pi - m, shifted, cosine - m * math.sin(m))


def loss(embeddings, weight, labels, margin):
    cosines = normalize(embeddings) @ normalize(weight).T
    own = one_hot(labels.clamp(min=0), len(weight)).bool()
    return cross_entropy(margin.scale * torch.where(own, with_margin(cosines, margin), cosines), labels)
