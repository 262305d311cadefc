"""``commlayer bench`` and ``commlayer bench compare``."""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from commlayer.errors import ConfigError, LaunchError

if TYPE_CHECKING:
    from commlayer.bench.outputs import Outputs
    from commlayer.bench.results import Run

app = typer.Typer(rich_markup_mode=None, subcommand_metavar="[compare FILE...]")

_TIMEOUT_SECONDS = 60
Csv = Annotated[Path | None, typer.Option(metavar="FILE", help="Write the rows as CSV.")]
Plot = Annotated[Path | None, typer.Option(metavar="FILE", help="Draw latency and bandwidth, as .png or .svg.")]


@app.callback(invoke_without_command=True)
def bench(
    context: typer.Context,
    nprocs: Annotated[
        int | None, typer.Option("-n", "--nprocs", min=1, metavar="N", help="Ranks to start: one a GPU, or 2.")
    ] = None,
    backends: Annotated[
        str | None, typer.Option("--backends", "--backend", metavar="LIST", help="By default, all that can start here.")
    ] = None,
    collectives: Annotated[str, typer.Option(metavar="LIST", help="Such as all_reduce,all_gather.")] = "all",
    dtypes: Annotated[str, typer.Option(metavar="LIST", help="Such as float16,int64, or all.")] = "float32",
    ops: Annotated[str, typer.Option(metavar="LIST", help="Of sum, avg, max, min and prod, or all.")] = "sum",
    minbytes: Annotated[
        str | None, typer.Option("-b", "--minbytes", metavar="SIZE", help="The first size: 1K.")
    ] = None,
    maxbytes: Annotated[str | None, typer.Option("-e", "--maxbytes", metavar="SIZE", help="The limit: 64M.")] = None,
    factor: Annotated[int, typer.Option("-f", "--stepfactor", min=2, metavar="N", help="From size to size.")] = 4,
    seconds: Annotated[float, typer.Option(metavar="S", help="The time to spend on a case.")] = 0.1,
    bare: Annotated[bool, typer.Option("--bare", help="Also time the library's own call.")] = False,
    device: Annotated[str | None, typer.Option(metavar="cpu|cuda", help="Where the tensors are.")] = None,
    devices: Annotated[str | None, typer.Option(metavar="2,3", help="A GPU index for each rank.")] = None,
    timeout: Annotated[str | None, typer.Option(metavar="TIME", help="For one call: the setting, or 60s.")] = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="Settings in TOML, YAML or JSON.")] = None,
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
            raise ConfigError("compare takes its options after its name: commlayer bench compare FILE... --plot FILE")
        return
    from commlayer.bench.sizes import size_range

    sizes = size_range(minbytes, maxbytes, factor)
    if not 0 < seconds <= 3600:
        raise ConfigError(f"--seconds is {seconds}, but must be above 0 and at most 3600.")

    from commlayer.bench import cases, machine, running
    from commlayer.bench.outputs import Outputs
    from commlayer.bench.results import Run
    from commlayer.core import registry
    from commlayer.core.settings import load_settings
    from commlayer.launch import detect

    flags: dict[str, Any] = {"device": device, "devices": devices, "timeout": timeout}
    settings = load_settings(flags, config)
    if settings.entries["timeout"].source == "default":
        flags["timeout"] = _TIMEOUT_SECONDS
    named = None if backends is None else cases.choices(backends, registry.backend_names(), "--backends")
    place = detect()
    is_launched = place.world_size > 1 or (place.launcher != "none" and nprocs is None)
    if is_launched and (nprocs not in (None, place.world_size) or len(named or ()) > 1):
        raise LaunchError(
            f"A launcher started these {place.world_size} ranks, so bench measures one backend on them. Leave out -n, "
            "make a run with --json for each backend, and join them with commlayer bench compare."
        )
    run, outputs = Run(machine.describe()), Outputs(json, csv, plot)
    gpus = len(settings["devices"] or run.machine["gpus"]) if settings["device"] != "cpu" else 0
    world_size = place.world_size if is_launched else nprocs or max(gpus, 1 if settings["device"] == "cuda" else 2)
    if 0 < gpus < world_size and not is_launched and settings["device"] == "auto" and settings["devices"] is None:
        flags["device"] = "cpu"
        print(f"# On the CPU, since {world_size} ranks outnumber the GPUs. --devices can make ranks share one.")
    chosen = cases.make_cases(collectives, dtypes, ops, sizes, world_size)
    task = running.Task(chosen, seconds, bare, {**flags, "config": settings.file})
    topics = len({(case.collective, case.dtype, case.op) for case in chosen})
    for signum in (signal.SIGTERM, signal.SIGHUP):
        if place.rank == 0 and signal.getsignal(signum) is signal.SIG_DFL:
            signal.signal(signum, lambda number, _: sys.exit(128 + number))
    try:
        if is_launched:
            running.as_a_rank(run, task, named[0] if named else None, lambda: outputs.require_possible(topics))
        else:
            outputs.require_possible(topics)
            running.on_this_host(run, task, None if backends == "all" else named, world_size)
    finally:  # After a signal or an error too, so that what was measured is kept.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if run.results or (run.failures and not is_launched):
            _finish([run], outputs)
    if run.failures or any(result.wrong for result in run.results):
        raise typer.Exit(1)


@app.command(no_args_is_help=True)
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
        encoding = sys.stdout.encoding  # It may lack the letters of a name in a file.
        print("\n" + summary(comparison).encode(encoding, "replace").decode(encoding), flush=True)
