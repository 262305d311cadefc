"""Plain ``--help`` output. typer's own shows Python types, and ranges such as ``x>=1``."""

import re
from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperGroup

_RANGE = re.compile(r"\s*\[\S*x[<>]=\d+]|; \S*x[<>]=\d+")


class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(str(each.metavar) for each in self.params if isinstance(each, TyperArgument))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_parameters(self.get_params(ctx), ctx, formatter)


class Group(TyperGroup):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        _write_parameters(self.get_params(ctx), ctx, formatter)
        self.format_commands(ctx, formatter)


def _write_parameters(parameters: list[Any], ctx: Any, formatter: Any) -> None:
    arguments = [(each.metavar, each.help) for each in parameters if isinstance(each, TyperArgument)]
    options = [each.get_help_record(ctx) for each in parameters if not isinstance(each, TyperArgument)]
    for title, rows in (("Arguments", arguments), ("Options", options)):
        if rows:
            with formatter.section(title):
                formatter.write_dl([(name, _RANGE.sub("", text or "")) for name, text in rows])
