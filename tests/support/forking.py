"""Runs a Python program in a fork of a process that has already imported the large libraries.

A short Django or Celery script spends most of its time on those imports. The fork is still a
process of its own, which imports Duly afresh and can be killed. Don't use it to test start-up.
"""

import atexit
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        *("msgspec", "psutil", "pytest", "redis", "rich.console", "rich.table", "typer"),
        *("celery.app.amqp", "celery.app.task", "kombu.transport.redis"),
        *("django.contrib.admin", "django.db.migrations", "django.test"),
    ]
)


def run_python(*arguments, cwd, env, timeout=120):
    """Like `subprocess.run` of `python SCRIPT ...` or `python -m MODULE ...`, with the output."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        process = _context.Process(target=_become, args=([*map(str, arguments)], cwd, env, outputs))
        process.start()
        try:
            process.join(timeout)
            assert process.exitcode is not None, f"{arguments} did not end."
        finally:
            process.kill()
        return subprocess.CompletedProcess(
            arguments, process.exitcode, *map(Path.read_text, outputs)
        )


def _become(arguments, cwd, env, outputs):
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    atexit.register(weakref.finalize._exitfunc)  # Newer Pythons drop it at the fork.
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = [str(cwd), *filter(None, env.get("PYTHONPATH", "").split(os.pathsep))]
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()  # multiprocessing ends a process without them.
