"""`h5feed pack`: its options."""

import functools
import os
import re
from pathlib import Path
from typing import Annotated, Literal

import typer

from h5feed_server.tools.commands.options import Memory
from h5feed_server.tools.commands.progress import progress_bar
from h5feed_server.tools.commands.signals import exit_on_signals


def pack(
    paths: Annotated[list[str], typer.Argument(metavar="SOURCE... OUT.h5")],
    compression: Annotated[
        Literal["none", "gzip"],
        typer.Option(case_sensitive=False, help="gzip compresses each sample by itself."),
    ] = "none",
    level: Annotated[
        int | None,
        typer.Option(min=1, max=9, metavar="N", help="1 is the fastest.", show_default="4"),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace OUT.h5 if it exists.")] = False,
    memory: Memory = None,
    dataset: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which of a config's datasets.")
    ] = None,
    freeze: Annotated[
        bool, typer.Option("--freeze", help="Keep one epoch of random crops and transforms.")
    ] = False,
    classes: Annotated[
        str | None,
        typer.Option(
            metavar="NAMES",
            help="The subfolders by label: cat,dog, or a file with a name on each line.",
            show_default="those of the folder and of the splits beside it",
        ),
    ] = None,
    resize: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="Scale images to cover 256, or 240x320 (height by width), and keep the middle.",
        ),
    ] = None,
    color: Annotated[
        Literal["rgb", "gray", "rgba", "raw"] | None,
        typer.Option(
            case_sensitive=False,
            help="The channels that every image gets. raw keeps the values of masks and depth.",
            show_default="rgb",
        ),
    ] = None,
    bits: Annotated[
        int | None,
        typer.Option(
            min=8, max=16, metavar="N", help="Keep the highest 8 of the N bits of deeper images."
        ),
    ] = None,
    upright: Annotated[bool, typer.Option(help="Turn images as their EXIF tag says.")] = True,
    pages: Annotated[
        Literal["first", "all"] | None,
        typer.Option(case_sensitive=False, help="Which of a file's pages or frames are samples."),
    ] = None,
    encoded: Annotated[
        bool, typer.Option("--encoded", help="Keep JPEG, PNG and WebP files' bytes, not pixels.")
    ] = False,
    skip_unreadable: Annotated[
        bool, typer.Option("--skip-unreadable", help="Leave out a folder's damaged files.")
    ] = False,
) -> None:
    """Write HDF5 that is fast to shuffle.

    SOURCE is an HDF5 file or its URL, a .toml config, .npy files, or a folder of images or .npy
    files.
    """
    from h5feed_protocol.urls import is_url
    from h5feed_server.config.load import server_settings
    from h5feed_server.tools.pack import job
    from h5feed_server.tools.pack.images import ImageFileReader
    from h5feed_server.tools.pack.target import PackOutput

    *sources, output = map(os.path.expanduser, paths)
    if not sources:
        raise typer.BadParameter("OUT.h5 is missing; name the file to write after the source")
    if is_url(output):
        raise typer.BadParameter("OUT.h5 must be a path; pack to a disk, and upload the result")
    if level is not None and compression == "none":
        raise typer.BadParameter("it needs --compression gzip", param_hint="--level")
    if bits and color == "raw":
        raise typer.BadParameter("--color raw keeps every bit; leave it out", param_hint="--bits")
    size = None if resize is None else _image_size(resize)
    decoder = ImageFileReader(size, color, bits, upright, pages)
    with exit_on_signals(), progress_bar() as progress:
        target = PackOutput(
            Path(output),
            compression=None if compression == "none" else compression,
            level=level,
            force=force,
            memory=server_settings({"memory": memory}, serving=False).memory,
            progress=functools.partial(progress, "packed"),
            fetching=functools.partial(progress, "fetched"),
        )
        lines = job.run(
            sources,
            target,
            dataset=dataset,
            decoder=decoder,
            encoded=encoded,
            skip_unreadable=skip_unreadable,
            classes=None if classes is None else _class_names(classes),
            freeze=freeze,
        )
    print(*lines, sep="\n")


def _class_names(text: str) -> list[str]:
    if os.path.isfile(text):
        entries = Path(text).read_text("utf-8-sig", "surrogateescape").splitlines()
    else:
        entries = text.split(",")
    names = [entry.strip() for entry in entries if entry.strip()]
    if not names or len(set(names)) < len(names):
        raise typer.BadParameter("name each class once, as in cat,dog", param_hint="--classes")
    return names


def _image_size(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*([1-9][0-9]{0,3})\s*(?:[xX\u00d7,]\s*([1-9][0-9]{0,3})\s*)?", text)
    if not found:
        raise typer.BadParameter("write 256, or 240x320 for height by width", param_hint="--resize")
    return int(found[1]), int(found[2] or found[1])
