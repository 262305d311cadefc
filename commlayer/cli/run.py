"""``commlayer run``."""

import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from commlayer.errors import LaunchError


def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="The Python file that every rank runs.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="Passed to the script.")] = None,
    nprocs: Annotated[int, typer.Option("-n", "--nprocs", min=1, metavar="N", help="The number of ranks.")] = 1,
    backend: Annotated[str | None, typer.Option(metavar="NAME", help="A backend that doctor lists.")] = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="Settings in TOML, YAML or JSON.")] = None,
    devices: Annotated[str | None, typer.Option(metavar="2,3", help="A GPU index for each rank.")] = None,
    module: Annotated[bool, typer.Option("-m", "--module", help="SCRIPT names a module, as for python -m.")] = False,
) -> None:
    """Start a script on several ranks of this host.

    The exit status is that of the first rank to fail. Ctrl-C goes to every rank, and a second one kills them.
    """
    if not module and not Path(script).exists():
        hint = " Leave out the interpreter." if Path(script).name.startswith("python") else ""
        raise LaunchError(f"There is no script {script!r}.{hint} Usage: commlayer run -n 2 train.py [ARGS]...")

    from commlayer.core.settings import load_settings
    from commlayer.launch.guard import FORWARDED, shell_status
    from commlayer.launch.job import Job

    flags = {key: value for key, value in {"backend": backend, "devices": devices}.items() if value is not None}
    settings = load_settings(flags, config)
    if settings["devices"] is not None and len(settings["devices"]) < nprocs:
        raise LaunchError(f"devices = {list(settings['devices'])} must list a GPU for each of the {nprocs} ranks.")
    variables = {f"COMMLAYER_{key.upper()}": value for key, value in flags.items()}
    if settings.file is not None:
        variables["COMMLAYER_CONFIG"] = str(settings.file)

    received: list[signal.Signals] = []
    for signum in FORWARDED:
        if signal.getsignal(signum) is not signal.SIG_IGN or signum is not signal.SIGHUP:  # Respect nohup.
            signal.signal(signum, lambda number, _: received.append(signal.Signals(number)))
    with Job(nprocs, settings) as job:
        job.start([*(["-m"] if module else []), script, *(arguments or [])], variables)
        failure = job.wait(interrupted=lambda: received)
        interrupted_by = received[:1]
        job.stop(
            received[0] if interrupted_by else signal.SIGTERM, impatient=lambda: len(received) > len(interrupted_by)
        )
    if interrupted_by:
        raise typer.Exit(128 + interrupted_by[0])
    if failure is not None:
        print(f"commlayer: {failure}.", file=sys.stderr)
        raise typer.Exit(shell_status(failure.returncode))
