"""`python -m h5feed_server` is the `h5feed` command, where its script is not on the path."""

from h5feed_server.commands.app import main

main()
