"""The options that several commands take, and how the help shows all options.

Python's types, such as `<bool>` beside each flag, are kept out of it. The parameters and contexts
are Click's or Typer's own, by Typer's version, and so have no one type.
"""

from typing import Annotated, Any

from typer import Option
from typer.core import TyperCommand, TyperGroup

Workers = Annotated[
    int | None, Option(metavar="N", help="Reader processes.", show_default="the usable cores")
]
Memory = Annotated[
    str | None,
    Option(metavar="SIZE", help="For the cache and batches.", show_default="half of the host's"),
]
CacheDir = Annotated[
    str | None,
    Option(
        metavar="FOLDER",
        help="A local folder that keeps blocks and indexes across restarts.",
        show_default="a config's, or H5FEED_CACHE_DIR",
    ),
]
CacheSize = Annotated[
    str | None,
    Option(metavar="SIZE", help="The most that it holds.", show_default="4/5 of the free space"),
]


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
