"""``commlayer bench ddp``."""

import functools
from pathlib import Path
from typing import Annotated

import typer

from commlayer.cli.flags import Backends, BenchRanks, Config, Csv, Device, Devices
from commlayer.errors import CommError


def ddp(
    nprocs: BenchRanks = None,
    backends: Backends = None,
    algorithms: Annotated[str, typer.Option(metavar="LIST", help="Such as bytegrad,local_sgd.")] = "all",
    size: Annotated[str, typer.Option(metavar="BYTES", help="That of the model's float32 weights.")] = "32M",
    batch_size: Annotated[int, typer.Option(min=1, metavar="N", help="Samples for each rank.")] = 16,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="Steps to time; a multiple of any interval.")] = 16,
    device: Device = None,
    devices: Devices = None,
    timeout: Annotated[str | None, typer.Option(metavar="TIME", help="The limit for a call.")] = None,
    config: Config = None,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the results.")] = None,
    csv: Csv = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw time and bytes, as .png or .svg.")] = None,
) -> None:
    """Time a training step under each backend and algorithm, beside torch's DDP.

    Under srun, mpiexec or torchrun it measures one backend on the launcher's ranks, and so on your network. The exit
    status is 1 if a backend failed.
    """
    from commlayer.bench import cases, machine, planning, running, training
    from commlayer.bench.outputs import Outputs
    from commlayer.bench.results import Run
    from commlayer.bench.sizes import parse_size
    from commlayer.core.settings import ALGORITHMS
    from commlayer.launch import spawning, startup

    names = cases.choices(algorithms, ALGORITHMS, "--algorithms")
    workload = training.Workload(names, parse_size(size, "--size"), batch_size, steps)
    run, outputs = Run[training.Step](machine.describe()), Outputs(json, csv, plot)
    flags = {"device": device, "devices": devices, "timeout": timeout}
    ranks = planning.choose_ranks(nprocs, backends, flags, config, len(run.machine["gpus"]))
    if ranks.own_rank is not None:
        with startup.init(ranks.backends[0] if ranks.backends else None, **ranks.settings) as comm:
            running.require_on_all(comm, lambda: None if comm.rank else outputs.require_possible(1))
            running.require_on_all(
                comm, lambda: machine.require_memory(workload.nbytes, comm.local_world_size, comm.device)
            )
            run.results = training.measure_all(comm, workload)
        if ranks.own_rank == 0:
            print(training.table(run.results))
            outputs.write_steps(run, functools.partial(training.draw, run))
        return
    outputs.require_possible(1)
    task = planning.Task([], 0, False, ranks.settings)
    try:
        for backend in running.startable(
            run, task, None if backends == "all" else ranks.backends, workload.nbytes, ranks.world_size
        ):
            try:
                results = spawning.spawn(
                    training.measure_all, ranks.world_size, [workload], backend=backend, **ranks.settings
                )[0]
            except CommError as error:
                run.failures[backend] = str(error).strip().splitlines()[-1]
            else:
                run.results += results
                print(training.table(results), end="\n\n", flush=True)
    finally:  # After Ctrl-C too, so that what was measured is kept.
        outputs.write_steps(run, functools.partial(training.draw, run))
    for backend, reason in run.failures.items():
        print(f"# {backend} failed: {reason}")
    if run.failures:
        raise typer.Exit(1)
