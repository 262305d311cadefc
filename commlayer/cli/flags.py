"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Config = Annotated[Path | None, typer.Option(metavar="FILE", help="Settings in TOML, YAML or JSON.")]
Device = Annotated[str | None, typer.Option(metavar="cpu|cuda", help="Where the ranks compute.")]
Devices = Annotated[str | None, typer.Option(metavar="2,3", help="A GPU index for each rank.")]
Csv = Annotated[Path | None, typer.Option(metavar="FILE", help="Write the rows as CSV.")]
BenchRanks = Annotated[
    int | None,
    typer.Option("-n", "--nprocs", min=1, metavar="N", help="Ranks to start; by default one for each GPU, or 2."),
]
Backends = Annotated[
    str | None,
    typer.Option("--backends", "--backend", metavar="LIST", help="Such as gloo,mpi; by default all that can start."),
]
