"""``commlayer bench`` and ``commlayer bench compare``."""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from commlayer.cli.bench_ddp import ddp
from commlayer.cli.flags import Backends, BenchRanks, Config, Csv, Device, Devices
from commlayer.cli.help import Command, Group
from commlayer.errors import ConfigError

if TYPE_CHECKING:
    from commlayer.bench.outputs import Outputs
    from commlayer.bench.results import Run

app = typer.Typer(cls=Group, rich_markup_mode=None, subcommand_metavar="[compare FILE... | ddp]")
app.command(cls=Command)(ddp)

Plot = Annotated[Path | None, typer.Option(metavar="FILE", help="Draw latency and bandwidth, as .png or .svg.")]


@app.callback(invoke_without_command=True)
def bench(
    context: typer.Context,
    nprocs: BenchRanks = None,
    backends: Backends = None,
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
    seconds: Annotated[float, typer.Option(metavar="S", help="Seconds to spend on a case.")] = 0.1,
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
    if context.invoked_subcommand is not None:
        if any(getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE" for name in context.params):
            name = context.invoked_subcommand
            raise ConfigError(f"{name} takes its options after its name: commlayer bench {name} ... --plot FILE")
        return
    from commlayer.bench.sizes import size_range

    sizes = size_range(minbytes, maxbytes, factor)
    if not 0 < seconds <= 3600:
        raise ConfigError(f"--seconds is {seconds}, but must be above 0 and at most 3600.")

    from commlayer.bench import cases, machine, planning, running
    from commlayer.bench.outputs import Outputs
    from commlayer.bench.results import Run

    run, outputs = Run(machine.describe()), Outputs(json, csv, plot)
    flags = {"device": device, "devices": devices, "timeout": timeout}
    ranks = planning.choose_ranks(nprocs, backends, flags, config, len(run.machine["gpus"]))
    chosen = cases.make_cases(collectives, dtypes, ops, sizes, ranks.world_size)
    task = planning.Task(chosen, seconds, bare, ranks.settings)
    topics = len({(case.collective, case.dtype, case.op) for case in chosen})
    for signum in (signal.SIGTERM, signal.SIGHUP):
        if ranks.own_rank in (None, 0) and signal.getsignal(signum) is signal.SIG_DFL:
            signal.signal(signum, lambda number, _: sys.exit(128 + number))
    try:
        if ranks.own_rank is None:
            outputs.require_possible(topics)
            running.on_this_host(run, task, None if backends == "all" else ranks.backends, ranks.world_size)
        else:
            backend = ranks.backends[0] if ranks.backends else None
            running.as_a_rank(run, task, backend, lambda: outputs.require_possible(topics))
    finally:  # After a signal or an error too, so that what was measured is kept.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if run.results or (run.failures and ranks.own_rank is None):
            _finish([run], outputs)
    if run.failures or any(result.wrong for result in run.results):
        raise typer.Exit(1)


@app.command(cls=Command, no_args_is_help=True)
def compare(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Written by bench --json.")],
    csv: Csv = None,
    plot: Plot = None,
) -> None:
    """Merge runs, and show what differs beyond the noise."""
    from commlayer.bench.comparison import topic_of
    from commlayer.bench.outputs import Outputs
    from commlayer.bench.results import read_json

    runs, outputs = [read_json(path) for path in dict.fromkeys(files)], Outputs(csv=csv, plot=plot)
    if not (topics := {topic_of(result) for run in runs for result in run.results}):
        raise ConfigError("These files hold no results.")
    outputs.require_possible(len(topics), files)
    _finish(runs, outputs)


def _finish(runs: "list[Run]", outputs: "Outputs") -> None:
    from commlayer.bench.comparison import Comparison
    from commlayer.bench.report import summary

    comparison = Comparison(runs)
    try:
        outputs.write(comparison)
    finally:
        encoding = sys.stdout.encoding  # The encoding may lack some letters of a name in a file.
        print("\n" + summary(comparison).encode(encoding, "replace").decode(encoding), flush=True)
