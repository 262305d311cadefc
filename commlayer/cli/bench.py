"""``commlayer bench``, with ``ddp`` and ``compare``."""

import functools
from pathlib import Path
from typing import Annotated

import typer

from commlayer.bench.sizes import parse_size, size_range
from commlayer.cli.flags import Backends, BenchRanks, Config, Csv, Device, Devices
from commlayer.cli.help import Command, Group
from commlayer.errors import ConfigError

app = typer.Typer(cls=Group, rich_markup_mode=None, subcommand_metavar="[compare FILE... | ddp]")

_REPLAY_SECONDS = 3.0

Plot = Annotated[Path | None, typer.Option(metavar="FILE", help="Draw latency and bandwidth, as .png or .svg.")]


@app.callback(invoke_without_command=True)
def bench(
    context: typer.Context,
    nprocs: BenchRanks = None,
    backends: Backends = None,
    replay: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Time the calls in this file of commlayer profile instead.")
    ] = None,
    collectives: Annotated[str, typer.Option(metavar="LIST", help="Such as all_reduce,all_gather.")] = "all",
    dtypes: Annotated[str, typer.Option(metavar="LIST", help="Such as float16,int64, or all.")] = "float32",
    ops: Annotated[str, typer.Option(metavar="LIST", help="Of sum, avg, max, min and prod, or all.")] = "sum",
    minbytes: Annotated[
        str | None, typer.Option("-b", "--minbytes", metavar="SIZE", help="The first size; by default 1K.")
    ] = None,
    maxbytes: Annotated[
        str | None, typer.Option("-e", "--maxbytes", metavar="SIZE", help="The largest size; by default 64M.")
    ] = None,
    factor: Annotated[
        int, typer.Option("-f", "--stepfactor", min=2, metavar="N", help="The factor between sizes.")
    ] = 4,
    seconds: Annotated[float, typer.Option(metavar="S", help="Seconds to spend on a case; 3 on a replay.")] = 0.1,
    bare: Annotated[bool, typer.Option("--bare", help="Also time the library's own call.")] = False,
    device: Device = None,
    devices: Devices = None,
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="The limit for a call; by default the setting, or 60s.")
    ] = None,
    config: Config = None,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the results, for compare.")] = None,
    csv: Csv = None,
    plot: Plot = None,
) -> None:
    """Time the collectives on each backend, and name the fastest.

    Under srun, mpiexec or torchrun it measures one backend on the launcher's ranks. The exit status is 1 if an element
    was wrong or a backend failed.
    """
    given = {
        name for name in context.params if getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE"
    }
    if (name := context.invoked_subcommand) is not None:
        if given:
            raise ConfigError(f"{name} takes its options after its name: commlayer bench {name} ... --plot FILE")
        return
    if replay is not None and given & {"collectives", "dtypes", "ops", "minbytes", "maxbytes", "factor", "bare"}:
        raise ConfigError("--replay takes its calls from the file, so leave out the flags that choose calls.")
    sizes = size_range(minbytes, maxbytes, factor)
    if not 0 < seconds <= 3600:
        raise ConfigError(f"--seconds is {seconds}, but must be above 0 and at most 3600.")

    from commlayer.bench import cases, planning, running, timing
    from commlayer.bench import replay as replaying
    from commlayer.bench.outputs import Outputs

    flags = {"device": device, "devices": devices, "timeout": timeout}
    if replay is None:
        ranks = planning.choose_ranks(nprocs, backends, flags, config)
        chosen = cases.make_cases(collectives, dtypes, ops, sizes, ranks.world_size)
        measure = functools.partial(timing.measure_all, chosen, seconds, bare)
        task = running.Task(measure, max(case.size_bytes for case in chosen), chosen, bare)
    else:
        profile, seconds = replaying.read(replay), seconds if "seconds" in given else _REPLAY_SECONDS
        flags |= {"device": device or profile.device, "check": "off"}  # The profile holds any checks as calls.
        ranks = planning.choose_ranks(nprocs, backends, flags, config, profile.world_size)
        if ranks.world_size < 2:
            raise ConfigError("--replay needs two ranks or more.")
        task = running.Task(functools.partial(replaying.measure_all, profile, seconds), replaying.memory_of(profile))
    if not running.benchmark(task, ranks, Outputs(json, csv, plot, inputs=[replay] if replay else [])):
        raise typer.Exit(1)


@app.command(cls=Command)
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
    from commlayer.bench import cases, planning, running, training
    from commlayer.bench.outputs import Outputs
    from commlayer.core.settings import ALGORITHMS

    names = cases.choices(algorithms, ALGORITHMS, "--algorithms")
    workload = training.Workload(names, parse_size(size, "--size"), batch_size, steps)
    task = running.Task(functools.partial(training.measure_all, workload), workload.nbytes)
    ranks = planning.choose_ranks(nprocs, backends, {"device": device, "devices": devices, "timeout": timeout}, config)
    if not running.benchmark(task, ranks, Outputs(json, csv, plot)):
        raise typer.Exit(1)


@app.command(cls=Command, no_args_is_help=True)
def compare(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Written by bench --json or bench ddp --json.")
    ],
    csv: Csv = None,
    plot: Plot = None,
) -> None:
    """Merge runs, and show what differs beyond the noise."""
    from commlayer.bench.comparison import topic_of
    from commlayer.bench.outputs import Outputs
    from commlayer.bench.results import Result, read_json

    runs, outputs = [read_json(path) for path in dict.fromkeys(files)], Outputs(None, csv, plot, inputs=files)
    if not (rows := [result for run in runs for result in run.results]):
        raise ConfigError("These files hold no results.")
    outputs.require_possible(len({topic_of(row) for row in rows if isinstance(row, Result)}))
    outputs.finish(runs)
