"""The table of patches. Each prevents a wrong result or a hang, or is what a setting asks for."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Trigger(enum.Enum):
    START = "commlayer run or the redirect starts a program"
    ALGORITHM = "a redirected program makes a DDP while an algorithm is set"
    INIT = "a communicator opens"
    RANKS = "a communicator of several ranks opens, or a rank forks"
    GLOO = "torch.distributed starts on gloo's own group"
    BRIDGE = "a process group crosses the bridge"
    HEAD = "a PartialFC is made"
    SAMPLER = "a TrainSampler or an EvalSampler is made"
    COMPILE = "torch.compile traces a collective"


class Patch(NamedTuple):
    #: What is changed.
    name: str
    triggers: tuple[Trigger, ...]
    #: `function` is called with each of these modules, once that has been imported.
    modules: tuple[str, ...]
    #: As ``module:function``, within this package.
    function: str
    #: The library's versions that need the patch, or that it has been tested on.
    versions: str
    reason: str


_TORCH = "torch 2.8 and later"

PATCHES = (
    Patch(
        "torch.distributed.init_process_group and new_group",
        (Trigger.START,),
        ("torch.distributed",),
        "redirect:start_the_backend",
        _TORCH,
        "Under redirect they start the configured backend. Otherwise they tell the launcher that its ranks have met.",
    ),
    Patch(
        "torch.nn.parallel.DistributedDataParallel's constructor",
        (Trigger.START,),
        ("torch.nn.parallel.distributed",),
        "redirect:follow_the_algorithm",
        _TORCH,
        "Under redirect it follows the algorithm setting.",
    ),
    Patch(
        "torch.nn.parallel.DistributedDataParallel's methods",
        (Trigger.ALGORITHM,),
        ("torch.nn.parallel.distributed",),
        "ddp:extend",
        _TORCH,
        "They run the algorithm or the engine. A subclass would not do, since programs test type(model) is DDP.",
    ),
    Patch(
        "import horovod.torch",
        (Trigger.START,),
        ("sys",),
        "redirect:alias_horovod",
        "horovod 0.28",
        "Under redirect it loads commlayer.horovod.",
    ),
    Patch(
        "mpi4py.MPI.COMM_WORLD",
        (Trigger.START, Trigger.INIT),
        ("mpi4py.MPI",),
        "mpi:guard_world",
        "mpi4py 4 and later",
        "It raises in a job that no mpiexec has started, where it would hold one rank and give wrong results.",
    ),
    Patch(
        "ignite.distributed.backend",
        (Trigger.INIT,),
        ("ignite.distributed.comp_models.native",),
        "frameworks:name_a_backend_that_ignite_knows",
        "ignite 0.5",
        "It reports the bridge as gloo, since auto_model silently skips DDP on a backend that it does not know.",
    ),
    Patch(
        "Lightning's start of torch.distributed",
        (Trigger.INIT,),
        ("lightning.fabric.utilities.distributed", "lightning_fabric.utilities.distributed"),
        "frameworks:compare_lightnings_ranks",
        "Lightning 2.6",
        "It raises if Lightning counts other ranks than the open group has, which would then train apart.",
    ),
    Patch(
        "accelerate's BatchSamplerShard",
        (Trigger.SAMPLER,),
        ("accelerate.data_loader",),
        "frameworks:refuse_to_divide_again",
        "accelerate 1.16",
        "It raises for a sampler that has divided the data already, where it would skip samples.",
    ),
    Patch(
        "sys.exit",
        (Trigger.RANKS,),
        ("sys",),
        "python:track_exits",
        "Python 3.10 and later",
        "It records the status, which Python hides from exit handlers. A failing rank would wait for its peers.",
    ),
    Patch(
        "sys.stdout and sys.stderr",
        (Trigger.RANKS,),
        ("sys",),
        "python:write_whole_lines",
        "Python 3.10 and later",
        "They write whole lines. Launchers run Python unbuffered, which mixes pieces of the ranks' lines.",
    ),
    Patch(
        "torch.distributed.ProcessGroup's collectives",
        (Trigger.GLOO,),
        ("torch.distributed",),
        "groups:copy_views_for_gloo",
        _TORCH,
        "On gloo they copy a view first. gloo takes its memory for dense, and corrupts its neighbours.",
    ),
    Patch(
        "torch.distributed.monitored_barrier",
        (Trigger.BRIDGE,),
        ("torch.distributed",),
        "groups:allow_monitored_barrier",
        _TORCH,
        "It accepts the bridge, where it would refuse every backend but gloo.",
    ),
    Patch(
        "torch's hooks on all modules and optimizers",
        (Trigger.HEAD,),
        ("torch",),
        "heads:watch_wrappers_and_optimizers",
        _TORCH,
        "They keep DDP, FSDP, ZeRO and an optimizer's state dict from taking a shard for a replica.",
    ),
    Patch(
        "torch.nn.utils.clip_grad_norm_",
        (Trigger.HEAD,),
        ("torch.nn.utils.clip_grad",),
        "heads:clip_by_all_shards",
        _TORCH,
        "It takes the norm over all of a head's shards. Each rank's own norm would let the replicas diverge.",
    ),
    Patch(
        "torch.distributed.checkpoint's load planner",
        (Trigger.HEAD,),
        ("torch.distributed.checkpoint.default_planner",),
        "heads:plan_with_whole_sizes",
        _TORCH,
        "It compares the stored size with the whole matrix's, where it would refuse to load a shard.",
    ),
    Patch(
        "torch.distributed's copies of a state dict",
        (Trigger.HEAD,),
        ("torch.distributed._state_dict_utils",),
        "heads:keep_marks_in_copies",
        "torch 2.8",
        "A copy of a shard stays marked as one. async_save would take it for a replica, and store one rank's.",
    ),
    Patch(
        "torch.compile's graphs for DDP",
        (Trigger.COMPILE,),
        ("torch._functorch._aot_autograd.runtime_wrappers",),
        "compiler:skip_tokens",
        "torch 2.13 and later",
        "torch mistakes the token that orders commlayer's ops for a subgraph's first result.",
    ),
)
