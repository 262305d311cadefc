"""``commlayer bench ddp``."""

import functools
from pathlib import Path
from typing import Annotated

import typer

from commlayer.cli.flags import Backends, BenchRanks, Config, Csv, Device, Devices


def ddp(
    nprocs: BenchRanks = None,
    backends: Backends = None,
    algorithms: Annotated[str, typer.Option(metavar="LIST", help="Such as bytegrad,local_sgd.")] = "all",
    size: Annotated[str, typer.Option(metavar="BYTES", help="That of the model's float32 weights.")] = "32M",
    batch_size: Annotated[int, typer.Option(min=1, metavar="N", help="Samples for each rank.")] = 16,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="Steps in each of five rounds.")] = 16,
    device: Device = None,
    devices: Devices = None,
    timeout: Annotated[str | None, typer.Option(metavar="TIME", help="The limit for a call.")] = None,
    config: Config = None,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the results.")] = None,
    csv: Csv = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw time and bytes, as .png or .svg.")] = None,
) -> None:
    """Time a training step under each backend and algorithm, beside torch's DDP, and name the fastest.

    Under srun, mpiexec or torchrun it measures one backend on the launcher's ranks, and so on your network. The exit
    status is 1 if a backend failed.
    """
    from commlayer.bench import cases, machine, planning, running, training
    from commlayer.bench.outputs import Outputs
    from commlayer.bench.results import Run, Step
    from commlayer.bench.sizes import parse_size
    from commlayer.core.settings import ALGORITHMS

    names = cases.choices(algorithms, ALGORITHMS, "--algorithms")
    workload = training.Workload(names, parse_size(size, "--size"), batch_size, steps)
    run, outputs = Run[Step](machine.describe()), Outputs(json, csv, plot)
    flags = {"device": device, "devices": devices, "timeout": timeout}
    ranks = planning.choose_ranks(nprocs, backends, flags, config, len(run.machine["gpus"]))
    try:
        check_outputs = functools.partial(outputs.require_possible, 1)
        running.on_each_backend(run, ranks, workload.nbytes, check_outputs, training.measure_all, workload)
    finally:  # After Ctrl-C too, so that what was measured is kept.
        if run.results:
            outputs.finish([run])
    if run.failures:
        raise typer.Exit(1)
