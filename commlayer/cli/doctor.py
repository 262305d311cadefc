"""``commlayer doctor``."""

import json
import platform
from pathlib import Path
from typing import Annotated, Any

import typer

from commlayer import __version__, patches
from commlayer.cli.flags import Config
from commlayer.errors import BackendUnavailableError, CommError, LaunchError
from commlayer.tables import aligned


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    config: Config = None,
) -> None:
    """Show which backends can start here, what commlayer patches, and the settings in force.

    The exit status is 2 if init() would refuse these settings.
    """
    report = _examine(config)
    print(json.dumps(report, indent=2, default=repr) if as_json else _as_text(report))
    if report["problem"]:
        raise typer.Exit(2)


def _examine(config: Path | None) -> dict[str, Any]:
    import torch

    from commlayer.core import registry
    from commlayer.core.settings import load_settings
    from commlayer.launch.startup import choose_backend

    report: dict[str, Any] = {
        "versions": {"commlayer": __version__, "python": platform.python_version(), "torch": torch.__version__},
        "gpus": torch.cuda.device_count(),
        "backends": {name: _examine_backend(name) for name in registry.backend_names()},
        "settings_file": None,
        "settings": {},
        "chosen": None,
        "problem": None,
        "patches": [
            {
                "name": p.name,
                "trigger": ", or ".join(t.value for t in p.triggers),
                "versions": p.versions,
                "reason": p.reason,
            }
            for p in patches.PATCHES
        ],
    }
    try:
        settings = load_settings({}, config)
        report["settings_file"] = settings.file and str(settings.file)
        report["settings"] = {key: setting._asdict() for key, setting in settings.with_adapter_defaults().items()}
        name, _, device = choose_backend(settings)
        report["chosen"] = {"backend": name, "device": device}
    except CommError as error:
        report["problem"] = str(error)
    return report


def _examine_backend(name: str) -> dict[str, Any]:
    from commlayer.core import registry
    from commlayer.jobs.mpiexec import find_mpiexec

    try:
        adapter = registry.load(name)
        detail = adapter.probe()
    except BackendUnavailableError as error:
        return {"usable": False, "detail": error.reason, "fix": error.fix}
    if adapter.needs_mpiexec({key: option.default for key, option in adapter.options.items()}):
        try:
            detail += f", started by {find_mpiexec()}"
        except LaunchError as error:
            detail += f". {error}"
    return {"usable": True, "detail": detail, "fix": None}


def _as_text(report: dict[str, Any]) -> str:
    """Format the report in plain columns. Lines are never wrapped, so that a command can be copied whole."""
    backends = []
    for name, backend in report["backends"].items():
        backends.append((name, "usable" if backend["usable"] else "not usable", backend["detail"]))
        if backend["fix"]:
            backends.append(("", "", f"To fix it: {backend['fix']}"))
    settings = [(key, _shown(entry["value"]), entry["source"]) for key, entry in report["settings"].items()]
    changes = [(patch["name"], patch["versions"], f"when {patch['trigger']}") for patch in report["patches"]]
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    lines = [f"{versions}, GPUs: {report['gpus']}", "", "Backends", *_columns(backends), ""]
    lines += ["Patches (--json has their reasons)", *_columns(changes), ""]
    if settings:
        lines += [f"Settings (file: {report['settings_file'] or 'none'})", *_columns(settings), ""]
    outcome = report["problem"] or "init() would run {backend} on {device}.".format(**report["chosen"])
    return "\n".join([*lines, outcome])


def _shown(value: object) -> str:
    return "unset" if value is None else json.dumps(value, default=repr)


def _columns(rows: list[tuple[str, str, str]]) -> list[str]:
    return [f"  {line}" for line in aligned(rows, left=3)]
