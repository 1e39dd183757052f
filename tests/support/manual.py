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


def run_commands(script, folder, tools):
    """In a shell that finds `tools` first, and that stops what it left running."""
    script = f"set -e; trap 'kill $(jobs -p); wait' EXIT\n{script}"
    path = f"{tools}:{os.environ['PATH']}"
    return run("bash", "-c", script, cwd=folder, PATH=path, DULY_WEB_PORT="0")


def follow_tutorial(folder, tools, docs=DOCS):
    """Every step after the install."""
    script = ""
    for kind, block in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (docs / "tutorial.md").read_text()):
        if kind == "sh":
            script += block
        elif kind != "console":
            script += f"cat > {block.split()[1]} <<'END'\n{block}END\n"
    output = run_commands(script, folder, tools)
    for shown in ("Each pays 33.33", "within_1_hour", "Purged 1 job", "1 passed"):
        assert shown in output
