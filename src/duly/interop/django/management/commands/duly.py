"""`manage.py duly`: the whole command line, for this project's app."""

import argparse
import io
import os
import runpy
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

from django.core.management import BaseCommand, CommandError

from duly.interop.django.sandbox import under_test

_START_WORKERS = ("run", "worker", "autoscale")


class Command(BaseCommand):  # type: ignore[misc]
    help = "Run Duly's commands, like `duly run` and `duly status`, on this project's jobs."
    requires_system_checks = ()

    def run_from_argv(self, argv: list[str]) -> None:
        # Django has applied these two already. Its other flags would hide Duly's own.
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--settings")
        parser.add_argument("--pythonpath")
        _run(parser.parse_known_args(argv[2:])[1])

    def print_help(self, prog_name: str, subcommand: str) -> None:
        _run(["--help"])

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER)

    def handle(self, *args: str, **options: Any) -> None:
        """Reached only through `call_command`, whose caller expects to go on."""
        if under_test() and args and args[0] in _START_WORKERS:
            raise CommandError(
                f"`duly {args[0]}` starts other processes, which would use the real store. "
                "In a test, run jobs with duly.testing."
            )
        # Some commands write bytes, which the usual StringIO can't take.
        captured = io.TextIOWrapper(io.BytesIO(), "utf-8")
        try:
            with redirect_stdout(captured if options.get("stdout") else sys.stdout):
                _run(args)
        except SystemExit as end:
            if end.code:
                raise CommandError("duly failed: see stderr.", returncode=end.code) from None
        finally:
            captured.seek(0)
            self.stdout.write(captured.read(), ending="")


def _run(arguments: Sequence[str]) -> None:
    # Workers are fresh interpreters, which must find what manage.py does, from any folder.
    installed = (f"{sys.base_prefix}/lib", f"{sys.prefix}/lib")
    own = [os.fspath(folder) or "." for folder in sys.path]
    os.environ["PYTHONPATH"] = os.pathsep.join(p for p in own if not p.startswith(installed))
    os.environ["DULY_APP"] = "duly.interop.django:app"
    before, sys.argv = sys.argv, ["duly", *arguments]
    try:
        runpy.run_module("duly", run_name="__main__")  # As `python -m duly` does.
    finally:
        sys.argv = before
