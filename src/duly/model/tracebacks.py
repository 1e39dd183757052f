"""Finding, in a traceback's text, the line of the app's own code that an error came from."""

import linecache
import os
import re
from functools import lru_cache
from typing import NamedTuple

_CHAINED = ("of the following exception:\n\n", "another exception occurred:\n\n")
_HEADING = "Traceback (most recent call last):"
_GROUP = "  + Exception Group "
# The lines of a group, or of its first member, and the rule that follows if that has members too.
_BOXED = re.compile(r"((?: +(?:\||\+ ).*\n)+)( +\+-\+-+ 1 -+\n)?")
_MARGIN = re.compile(r"(?m)^ +[|+] ?(?:Exception Group (?=Traceback))?")
_UNINDENTED = re.compile(r"\n[^ ]")
_FRAME = re.compile(r'(?m)^  File "(.+)", line (\d{1,9}), in (.+)(?:\n    (.+))?')
_CUT = " [...] "
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/[^/]+")
_NOT_THE_APP = re.compile(
    r"/lib(?:64)?/(?:python|pypy)\d|/Lib/|/(?:site|dist)-packages/"
    r"|/duly/(?:model|runtime|stores|brokers|features|client|worker|interop|testing)/"
)


class Frame(NamedTuple):
    file: str  # Without its folders, which many deploys change.
    function: str
    code: str
    line: int
    path: str


def origin(traceback: str, job: str) -> tuple[Frame | None, str]:
    """Where the last exception of a chain came from.

    An exception group stands for its first member, whose type and message are returned too.
    """
    text = _last_of_chain(traceback)
    if not text.startswith(_GROUP):
        return _innermost(_stack(text), job), ""
    frame, member, start = None, "", 0
    while boxed := _BOXED.match(text, start):
        own = _last_of_chain(_MARGIN.sub("", boxed[1]))
        # A member that was never raised has no frames, so its group's serve.
        frame = _innermost(stack := _stack(own), job) or frame
        member, start = own[len(stack) :].strip() if start else "", boxed.end()
        if not boxed[2]:
            break
    return frame, member


def equal_lines_before(frame: Frame) -> int:
    """How many earlier lines of its function have its text. Only a worker has the source."""
    # A message that quotes a traceback can name any path, even a pipe's, or one that Path refuses.
    if not (frame.path.endswith(".py") and os.path.isfile(frame.path)):  # noqa: PTH113
        return 0
    lines = [it.strip() for it in linecache.getlines(frame.path)[: frame.line]]
    headings = f"def {frame.function}(", f"async def {frame.function}("
    start = max((n for n, text in enumerate(lines) if text.startswith(headings)), default=0)
    return lines[start:-1].count(lines[-1]) if lines else 0


def _last_of_chain(traceback: str) -> str:
    start = 0
    for words in _CHAINED:
        if (found := traceback.rfind(words, start)) >= 0:
            start = found + len(words)
    return traceback[start:]


def _stack(text: str) -> str:
    """What comes before the exception's message, which may itself quote a traceback."""
    if not text.startswith((_HEADING, " ")):
        return ""
    end = _UNINDENTED.search(text)
    return text[: end.start()] if end else text


@lru_cache(256)
def _innermost(stack: str, job: str) -> Frame | None:
    """An HTTP client raises every error from one line, so the app's call to it tells more."""
    frames = [it for it in _FRAME.finditer(stack) if _CUT not in it[0]]
    if not frames:
        return None
    paths = [it[1].replace("\\", "/") for it in frames]
    own = [n for n, path in enumerate(paths) if _is_own(path, job.partition(".")[0])]
    if not own and (package := _INSTALLED.match(paths[0])):
        # The app is installed too, and its jobs are not named after it.
        own = [n for n, path in enumerate(paths) if f"{path}/".startswith(f"{package[0]}/")]
    chosen = own[-1] if own else -1
    parts, (_, line, function, code) = paths[chosen].split("/"), frames[chosen].groups("")
    file = "/".join(parts[-2:]) if parts[-1] == "__init__.py" else parts[-1]
    return Frame(file, function, code.strip(), int(line), frames[chosen][1])


def _is_own(path: str, package: str) -> bool:
    if installed := _INSTALLED.match(path):
        return installed[0].removesuffix(".py").endswith(f"/{package}")
    return path.endswith(".py") and not _NOT_THE_APP.search(path)
