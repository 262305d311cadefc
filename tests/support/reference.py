"""Margin softmax in plain PyTorch, in one process, written from the formulas."""

import math

import torch
from torch.nn.functional import cross_entropy, normalize, one_hot

from commlayer import nn


def with_margin(cosine, margin):
    if isinstance(margin, nn.CosFace):
        return cosine - margin.margin
    if isinstance(margin, nn.CombinedMargin):
        lowered = torch.cos(margin.m1 * cosine.acos() + margin.m2) - margin.m3
        return cosine + (lowered - cosine).detach() if margin.straight_through else lowered
    m = margin.margin
    shifted = cosine * math.cos(m) - (1 - cosine**2).sqrt() * math.sin(m)
    if margin.straight_through:
        return cosine + (shifted - cosine).detach()
    return torch.where(cosine.acos() <= math.pi - m, shifted, cosine - m * math.sin(m))


def loss(embeddings, weight, labels, margin):
    cosines = normalize(embeddings) @ normalize(weight).T
    own = one_hot(labels.clamp(min=0), len(weight)).bool()
    return cross_entropy(margin.scale * torch.where(own, with_margin(cosines, margin), cosines), labels)


class DenseHead:
    """The head with all its options, on the whole logits. Each margin follows its paper."""

    def __init__(self, weight, options):
        self.weight, self.options = weight.clone().requires_grad_(), options
        self.margin = options.get("margin", nn.ArcFace())
        self.learned = list(self.margin.double().parameters()) if isinstance(self.margin, torch.nn.Module) else []
        self.mean, self.deviation, self.t = 20.0, 100.0, 0.0

    def losses(self, embeddings, labels, drawn=None):
        """Return each sample's loss, and the accuracy, over the classes that are ``drawn``."""
        counted = labels >= 0
        embeddings, labels = embeddings[counted], labels[counted]
        cosines = normalize(embeddings) @ normalize(self.weight).T
        cosines = cosines.view(len(labels), -1, self.options.get("sub_centers", 1)).amax(2)
        if drawn is not None:
            cosines, labels = cosines[:, drawn], torch.searchsorted(drawn, labels)
        accuracy, own = (cosines.argmax(1) == labels).double().mean(), cosines.gather(1, labels[:, None])
        others = cosines * (cosines <= self.options.get("interclass_threshold", 2))
        own, others = self._with_margin(own, others, embeddings.norm(dim=1, keepdim=True))
        logits = self.margin.scale * others.scatter(1, labels[:, None], own)
        losses = cross_entropy(logits, labels, reduction="none", label_smoothing=self.options.get("label_smoothing", 0))
        return losses.new_zeros(len(counted)).masked_scatter(counted, losses), accuracy

    def _with_margin(self, own, others, norms):
        margin = self.margin
        if isinstance(margin, nn.AdaFace):
            norms, share = norms.detach().clamp(1e-3, 100), margin.momentum
            self.mean = share * norms.mean() + (1 - share) * self.mean
            self.deviation = share * norms.std() + (1 - share) * self.deviation if len(norms) > 1 else self.deviation
            quality = ((norms - self.mean) / ((self.deviation + 1e-3) / margin.h)).clamp(-1, 1)
            angle = (own.acos() - margin.margin * quality).clamp(1e-3, math.pi - 1e-3)
            return angle.cos() - (margin.margin * quality + margin.margin), others
        if isinstance(margin, nn.CurricularFace):
            self.t = 0.01 * own.mean().item() + 0.99 * self.t
            is_hard = others > torch.cos(own.acos() + margin.margin)
            return with_margin(own, nn.ArcFace(1, margin.margin)), torch.where(
                is_hard, others * (self.t + others), others
            )
        return margin(own, norms) if self.learned else with_margin(own, margin), others
