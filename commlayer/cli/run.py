"""``commlayer run``."""

import gc
import inspect
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from commlayer.cli.flags import Config, Device, Devices
from commlayer.environment import is_writable
from commlayer.errors import ConfigError, LaunchError


def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="The Python file that every rank runs.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="Passed to the script.")] = None,
    nprocs: Annotated[
        int,
        typer.Option(
            "-n", "--nprocs", "--nproc-per-node", min=1, metavar="N", help="Ranks on a host, or in all with --hostfile."
        ),
    ] = 1,
    backend: Annotated[str | None, typer.Option(metavar="NAME", help="A backend that doctor lists.")] = None,
    config: Config = None,
    device: Device = None,
    devices: Devices = None,
    timeout: Annotated[str | None, typer.Option(metavar="TIME", help="The limit for a call, such as 10m.")] = None,
    redirect: Annotated[
        bool, typer.Option("--redirect", help="Have SCRIPT's own init_process_group or Horovod use the backend.")
    ] = False,
    module: Annotated[bool, typer.Option("-m", "--module", help="SCRIPT names a module, as for python -m.")] = False,
    nnodes: Annotated[int, typer.Option(min=1, metavar="N", help="The number of hosts that run this command.")] = 1,
    node_rank: Annotated[int | None, typer.Option(min=0, metavar="I", help="This host's place among them.")] = None,
    master_addr: Annotated[str | None, typer.Option(metavar="HOST", help="The address of host 0.")] = None,
    master_port: Annotated[int, typer.Option(min=1, max=65535, metavar="PORT", help="A free port on it.")] = 29500,
    hostfile: Annotated[Path | None, typer.Option(metavar="FILE", help="Have mpiexec use these hosts.")] = None,
    max_restarts: Annotated[
        int, typer.Option(min=0, metavar="N", help="Start all ranks again after a failure, up to N times.")
    ] = 0,
) -> None:
    """Start a script on several ranks.

    The exit status is that of the first rank to fail. Ctrl-C goes to every rank, and a second one kills them.
    SIGTERM, SIGUSR1 and SIGUSR2 reach the ranks but not their loaders' workers.
    """
    if not module and not Path(script).exists():
        hint = " Leave out the interpreter." if Path(script).name.startswith("python") else ""
        raise LaunchError(f"There is no script {script!r}.{hint} Usage: commlayer run -n 2 train.py [ARGS]...")

    if nnodes > 1 and hostfile is not None:
        raise LaunchError("--hostfile starts the ranks on every host, so it does not go with --nnodes.")
    if nnodes > 1 and (node_rank is None or master_addr is None):
        raise LaunchError("--nnodes needs --node-rank, which differs on each host, and --master-addr, which does not.")
    if (node_rank or 0) >= nnodes:
        raise LaunchError(f"--node-rank is {node_rank}, but counts from 0 and must be below --nnodes, {nnodes}.")

    gc.disable()  # Collecting garbage while torch is imported would delay every job by half a second.
    import torch

    from commlayer.core.settings import load_settings
    from commlayer.jobs.agent import Agent
    from commlayer.jobs.hostfile import HostfileJob
    from commlayer.jobs.job import Job, Nodes
    from commlayer.launch.startup import choose_backend
    from commlayer.patches.redirect import variables as redirect_variables

    gc.freeze()
    gc.enable()

    given = {"backend": backend, "device": device, "devices": devices, "timeout": timeout}
    flags = {key: value for key, value in given.items() if value is not None}
    settings = load_settings(flags | {"redirect": redirect or None}, config)
    if settings["devices"] is not None and len(settings["devices"]) < nprocs and hostfile is None:
        raise LaunchError(f"devices = {list(settings['devices'])} must list a GPU for each of the {nprocs} ranks.")
    if nnodes > 1 and choose_backend(settings)[1].mpiexec_only:
        raise LaunchError(
            f"Backend {settings['backend']!r} needs one mpiexec for the whole job, so it does not go with --nnodes. On "
            f"one host, run: commlayer run -n {nnodes * nprocs} --hostfile HOSTS ..."
        )
    variables = {f"COMMLAYER_{key.upper()}": value for key, value in flags.items()}
    variables |= redirect_variables()
    if settings["redirect"]:
        variables["COMMLAYER_REDIRECT"] = "true"
    if not torch.accelerator.is_available():  # Otherwise accelerate and transformers would train each CPU rank alone.
        variables["ACCELERATE_USE_CPU"] = os.environ.get("ACCELERATE_USE_CPU", "true")
    if settings.file is not None:
        variables["COMMLAYER_CONFIG"] = str(settings.file)

    def new_job(nodes: Nodes | None) -> Job:
        return Job(nprocs, settings, nodes) if hostfile is None else HostfileJob(nprocs, settings, hostfile)

    agent = Agent(new_job, [*(["-m"] if module else []), script, *(arguments or [])], variables, max_restarts)
    nodes = Nodes(nnodes, node_rank or 0, master_addr or "", master_port) if nnodes > 1 else None
    raise typer.Exit(agent.run_job(nodes, nprocs, settings["timeout"]))


def profile(
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the calls, for bench --replay.")] = None,
    timeline: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a timeline, for Perfetto.")] = None,
    **flags: Any,
) -> None:
    """Run a script with --redirect, then show what its calls took, and which rank the others waited for.

    It takes the flags of run. Ctrl-C ends the script early, and still gives the profile.
    """
    taken = {Path(flags["script"]).resolve()}
    for flag, path in (("--json", json), ("--timeline", timeline)):
        if path is not None and (path.resolve() in taken or not (flags["node_rank"] or is_writable(path))):
            raise ConfigError(f"{flag} is {path}. Name a file of its own, in a folder that exists.")
        taken.add((path or Path()).resolve())
    os.environ["COMMLAYER_PROFILE"] = str(json.absolute()) if json else os.devnull
    if timeline is not None:
        os.environ["COMMLAYER_TIMELINE"] = str(timeline.absolute())
    run(**flags)


_own, _of_run = (list(inspect.signature(command).parameters.values()) for command in (profile, run))
profile.__signature__ = inspect.Signature([*_of_run[:3], *_own[:-1], *_of_run[3:]])  # type: ignore[attr-defined]
profile.__annotations__ = run.__annotations__ | profile.__annotations__
