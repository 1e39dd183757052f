"""The source and the manual of the last release, taken from this repository's history."""

import compileall
import subprocess
from pathlib import Path

import pytest

LAST_RELEASE = "f28a9c2"


def unpack(folder, part="src"):
    """Gives the part's folder. That of the source is the one to put on PYTHONPATH."""
    command = "git", "-C", Path(__file__).parents[2], "archive", LAST_RELEASE, part
    archive = subprocess.run(command, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"this copy has no history to take {LAST_RELEASE} from")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    compileall.compile_dir(folder / part, quiet=1)  # Its processes may not cache bytecode.
    return folder / part
