"""Keeps Python's types, such as `<bool>` beside each flag, out of the help that Typer prints.

The parameters and contexts are Click's or Typer's own, by Typer's version, and so have no one type.
"""

from typing import Any

from typer.core import TyperCommand, TyperGroup


class PlainHelpGroup(TyperGroup):
    """The `h5feed` command itself."""

    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types(super().get_params(ctx))


class PlainHelpCommand(TyperCommand):
    """A subcommand. Its arguments appear in the usage line, and its docstring explains them."""

    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types(super().get_params(ctx))

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = filter(_is_argument, self.get_params(ctx))
        return ["[OPTIONS]", *(argument.metavar for argument in arguments)]


def _is_argument(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "argument")


def _without_types(parameters: list[Any]) -> list[Any]:
    for parameter in parameters:
        if _is_argument(parameter):
            parameter.hidden = True
        elif parameter.is_flag:
            parameter.metavar = ""
    return parameters
