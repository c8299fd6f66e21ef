"""The `h5feed` command's entry: turns what it raises into a message and an exit status."""

import io
import sys

from h5feed_protocol.errors import Error
from h5feed_protocol.text import printable


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Its encoding may lack a name's letters.
    try:
        # Here, since Ctrl-C may come meanwhile.
        from h5feed_server.commands.app import app
        from h5feed_server.workers.process import raise_open_files

        raise_open_files()  # So that every command reads what a daemon would.
        app(prog_name="h5feed")
    except (Error, OSError, MemoryError) as error:
        lines = (str(error) or "there is not enough memory").split("\n")
        sys.exit("h5feed: " + "\n".join(map(printable, lines)))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
