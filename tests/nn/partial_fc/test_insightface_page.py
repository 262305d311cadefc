"""The code of docs/insightface.md goes on from insightface's checkpoint as its own training does."""

import types

import pytest
import torch
from torch.nn.functional import cross_entropy, normalize, one_hot

from tests.nn.partial_fc.test_head import mine
from tests.support.backends import pool
from tests.support.pages import blocks

CLASSES, SIZE = 23, 6


def batch(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(12, 5, generator=generator), torch.randint(CLASSES, (12,), generator=generator)


def insightfaces_loss(embeddings, weight, labels, cfg):
    """The margin changes the own class's value, and autograd does not see it."""
    cosines, own = normalize(embeddings) @ normalize(weight).T, one_hot(labels, CLASSES).bool()
    if cfg.interclass_filtering_threshold:
        cosines = cosines * (own | (cosines <= cfg.interclass_filtering_threshold))
    _, m2, m3 = cfg.margin_list
    change = (cosines.acos() + m2).cos() - m3 - cosines
    return cross_entropy(64 * (cosines + change.detach().where(own, 0)), labels)


def schedule_for(optimizer):
    return torch.optim.lr_scheduler.PolynomialLR(optimizer, 10)


def train_as_insightface(cfg):
    """Take two steps, save them as three ranks would, take two more, and return the weights."""
    torch.manual_seed(0)
    backbone, weight = torch.nn.Linear(5, SIZE), torch.randn(CLASSES, SIZE, requires_grad=True)
    kind, options = (torch.optim.SGD, {"momentum": 0.9}) if cfg.optimizer == "sgd" else (torch.optim.AdamW, {})
    opt = kind(
        [{"params": backbone.parameters()}, {"params": [weight]}], cfg.lr, weight_decay=cfg.weight_decay, **options
    )
    schedule = schedule_for(opt)
    for step in range(4):
        for rank in range(3) if step == 2 else ():
            state = opt.state_dict()
            state["state"][2] = {key: t.tensor_split(3)[rank] if t.dim() else t for key, t in state["state"][2].items()}
            saved = {"epoch": 1, "global_step": step, "state_dict_backbone": backbone.state_dict()}
            saved |= {
                "state_dict_softmax_fc": {"weight": weight.detach().tensor_split(3)[rank]},
                "state_optimizer": state,
            }
            torch.save(saved | {"state_lr_scheduler": schedule.state_dict()}, f"{cfg.output}/checkpoint_gpu_{rank}.pt")
        images, labels = batch(step)
        insightfaces_loss(backbone(images), weight, labels, cfg).backward()
        opt.step(), opt.zero_grad(), schedule.step()
    return backbone.weight.detach(), weight.detach()


def follow_the_page(comm, cfg):
    start, make, resume, export = blocks("insightface", "python")
    backbone = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(5, SIZE))
    exec(start.replace("commlayer.init()", "commlayer.current()") + make, names := {"cfg": cfg, "backbone": backbone})
    head, opt, amp = names["module_partial_fc"], names["opt"], names["amp"]
    names |= {"torch": torch, "lr_scheduler": schedule_for(opt)}
    exec(resume + (export if comm.rank == 0 else ""), names)
    if comm.rank == 0:
        torch.testing.assert_close(torch.load(f"{cfg.output}/model.pt"), backbone.module.state_dict())
    for step in range(names["global_step"], 4):
        images, labels = (mine(comm, t) for t in batch(step))
        amp.scale(head(backbone(images), labels)).backward()
        amp.step(opt), amp.update(), opt.zero_grad(), names["lr_scheduler"].step()
    return backbone.module.weight.detach(), head.full_weight()


@pytest.mark.parametrize(
    ("optimizer", "margin_list", "threshold"), [("sgd", (1.0, 0.5, 0.0), 0), ("adamw", (1.0, 0.0, 0.4), 0.4)]
)
def test_two_ranks_go_on_from_the_checkpoint_of_three(tmp_path, optimizer, margin_list, threshold):
    sizes = {"embedding_size": SIZE, "num_classes": CLASSES, "sample_rate": 1, "output": tmp_path}
    margin = {"margin_list": margin_list, "interclass_filtering_threshold": threshold}
    cfg = types.SimpleNamespace(**sizes, **margin, optimizer=optimizer, lr=0.01, weight_decay=0.1)
    expected = train_as_insightface(cfg)
    torch.testing.assert_close(pool(2, "gloo").run(follow_the_page, cfg), [expected] * 2)
