"""Examples read from the manual, so that what it tells users to run is what is tested."""

import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
CLEAN = {key: value for key, value in os.environ.items() if not key.startswith("DULY_")}


def statements_in(page):
    return "\n".join(re.findall(r"(?s)```sql\n(.*?)```", (DOCS / page).read_text()))


def run(*command, cwd, **environment):
    done = subprocess.run(
        command, cwd=cwd, env=CLEAN | environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())
