"""Writes the manual's list of commands from their own help."""

import typer

from duly.cli import cli
from tests.support.manual import DOCS

PAGE = DOCS / "commands.md"
_TOP = """# Commands

This page lists every command, with an example. It is made from the commands' own `--help`, which
also explains each flag. [Operating](operating.md#jobs-and-queues) says how a command finds the app,
and [JSON](json.md) says what `--json` prints.

`duly --install-completion` sets up tab completion for bash, zsh or fish, and `duly --version`
prints the version. Long commands show their progress on a terminal. `NO_COLOR` turns colour off.

| Example | Does | Flags |
|---|---|---|
"""


def commands(group=None, prefix=""):
    found = {}
    for name, command in (group or typer.main.get_command(cli)).commands.items():
        is_group = hasattr(command, "commands")
        found |= commands(command, f"{name} ") if is_group else {prefix + name: command}
    return found


def reference():
    rows = []
    for command in commands().values():
        flags = [max(it.opts, key=len) for it in command.params if it.opts[0].startswith("-")]
        shown = " ".join(f"`{flag}`" for flag in flags if flag != "--app")
        example = command.epilog.splitlines()[-1].strip()
        rows.append(f"| `{example}` | {command.help.removesuffix('.')} | {shown} |\n")
    return _TOP + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(reference())
