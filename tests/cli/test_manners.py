"""Help, completion, colour and progress."""

import os
import pty
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

from duly.cli import cli
from tests.support.cli_reference import PAGE, commands, reference


@pytest.mark.parametrize("name", commands())
def test_each_commands_help_ends_with_an_example_that_parses(name):
    shown = CliRunner().invoke(cli, [*name.split(), "--help"]).output
    heading, example = map(str.strip, shown.splitlines()[-2:])
    assert heading == "Example:"
    assert f"{example} ".startswith(f"duly {name} ")
    commands()[name].make_context(name, shlex.split(example)[1 + len(name.split()) :])


def test_the_list_of_commands_cuts_no_summary_short():
    assert "...\n" not in CliRunner().invoke(cli, ["--help"]).output.partition("Commands:")[2]


def test_the_reference_is_what_the_help_says():
    assert PAGE.read_text() == reference(), "Run python -m tests.support.cli_reference"


def test_the_version_needs_no_app():
    assert CliRunner().invoke(cli, ["--version"]).output == f"duly {version('duly')}\n"


def test_bash_completes_commands_and_flags():
    script = """
        source <(_DULY_COMPLETE=source_bash duly)
        complete_last() { COMP_WORDS=(duly "$@") COMP_CWORD=$#; _duly_completion duly; }
        complete_last dea; echo "${COMPREPLY[@]}"
        complete_last dead retry --al; echo "${COMPREPLY[@]}"
    """
    path = {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.defpath])}  # noqa: PTH120
    assert subprocess.check_output(["bash", "-c", script], env=path).split() == [b"dead", b"--all"]


def on_a_terminal(project, *arguments, **settings):
    screen, terminal = pty.openpty()
    environment = project.environment(TERM="xterm-256color", **settings)
    command, text = [sys.executable, "-m", "duly", *arguments], b""
    with subprocess.Popen(
        command, cwd=project.folder, env=environment, stdout=terminal, stderr=terminal
    ):
        os.close(terminal)
        with suppress(OSError):
            while more := os.read(screen, 4096):
                text += more
    os.close(screen)
    return text.decode()


@pytest.mark.parametrize("no_colour", ["", "1"])
def test_progress_shows_only_on_a_terminal_and_no_color_is_obeyed(local, no_colour):
    local.app.enqueue_many(local.shop.quick.prepare() for _ in range(3))
    text = on_a_terminal(local, "check", NO_COLOR=no_colour)
    assert re.search(r"Checking jobs.*3/3", text)
    assert bool(re.search(r"\x1b\[(\d+;)*3\d[;m]", text)) == (not no_colour)
    assert local.cli("check").stderr == ""
