"""The ``commlayer`` command. A command imports torch only when it runs, so that ``--help`` is quick."""

import sys
from typing import Annotated

import typer

from commlayer import CommError, __version__
from commlayer.cli import bench
from commlayer.cli.doctor import doctor
from commlayer.cli.help import Command
from commlayer.cli.port import port
from commlayer.cli.run import profile, run

app = typer.Typer(
    context_settings={"help_option_names": ["-h", "--help"]},
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for launcher in (run, profile):
    app.command(cls=Command, context_settings={"allow_interspersed_args": False}, no_args_is_help=True)(launcher)
app.command()(doctor)
app.command(cls=Command, no_args_is_help=True)(port)
app.add_typer(bench.app, name="bench")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"commlayer {__version__}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run distributed PyTorch programs on interchangeable communication backends."""


def main() -> None:
    try:
        app(prog_name="commlayer")
    except CommError as error:
        print(f"commlayer: {error}", file=sys.stderr)
        sys.exit(2)
