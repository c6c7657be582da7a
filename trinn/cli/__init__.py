"""The `trinn` command line: one file per command, registered in `app`."""

from trinn.cli.app import main

__all__ = ["main"]
