"""How a supervisor finds the line that a job is at, even while that job holds the GIL.

A child writes its threads' stacks to a pipe. It does so when asked. If it can't answer, a signal
makes it do so without the GIL, which is only safe because no Python code is running then.
"""

import faulthandler
import os
import re
import select
import signal
import sysconfig
from pathlib import Path

DUMP = signal.SIGWINCH  # Its default is to do nothing, and a child has no terminal to send it.
_PAUSE = 0.05
_THREAD = re.compile(r"^(?:Current thread|Thread) 0x(\w+).*:\n((?:  .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_ESCAPE = re.compile(r"\\(?:x\w{2}|u\w{4}|U\w{8})")
_LIBRARIES = (
    "<",
    f"{Path(__file__).parents[1]}/",
    *(sysconfig.get_path(it) for it in ("stdlib", "purelib", "platlib")),
)


def dump_on_signal(pipe: int) -> None:
    os.set_blocking(pipe, False)  # What doesn't fit is dropped, and never stops the child.
    faulthandler.register(DUMP, pipe)


def dump(pipe: int) -> None:
    faulthandler.dump_traceback(pipe)


def read(pipe: int, timeout: float = 0) -> str:
    """A dump is written in many pieces, so once one has begun, this waits for a pause."""
    readable, chunks = select.poll(), []
    readable.register(pipe)
    while readable.poll(1000 * timeout) and (chunk := os.read(pipe, 2**16)):
        chunks.append(chunk)
        timeout = _PAUSE
    return b"".join(chunks).decode(errors="replace")


def line_of(dumped: str, thread: int) -> str:
    """The innermost line that is the app's own, like "tasks.py:12 in resize", if there is one."""
    stack = next((it[2] for it in _THREAD.finditer(dumped) if int(it[1], 16) == thread), "")
    frames = _FRAME.findall(_ESCAPE.sub(lambda it: chr(int(it[0][2:], 16)), stack))
    # An app that is installed as a package has only library frames, and the innermost is best.
    for file, line, function in [it for it in frames if not it[0].startswith(_LIBRARIES)] + frames:
        return f"{file}:{line} in {function}"
    return ""
