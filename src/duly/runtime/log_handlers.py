"""Where lines go: to the app's handlers if it has any, and otherwise to Duly's own.

An app may set up logging at any time, even in a job, so this is decided for each line.
"""

import logging
import sys
from functools import cache, wraps
from typing import Any, TextIO

from duly.runtime.log_formats import Json, Readable

logger = logging.getLogger("duly")


class _Fallback(logging.StreamHandler[TextIO]):
    """Writes the lines that the app's handlers don't. Duly's logger has one, as may the root."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(Readable() if sys.stderr.isatty() else Json())


class _Lasting(logging.Logger):
    """Duly's logger outlasts `dictConfig` and `fileConfig`, which disable and strip loggers."""

    chosen_level = logging.NOTSET
    fallback: _Fallback

    @property
    def disabled(self) -> bool:
        return False

    @disabled.setter
    def disabled(self, _: bool) -> None:
        pass

    def getEffectiveLevel(self) -> int:
        # Never the root's, since most apps leave that at WARNING to quiet their libraries.
        return self.chosen_level or self.level or logging.INFO

    def callHandlers(self, record: logging.LogRecord) -> None:
        if self.fallback not in self.handlers:
            self.addHandler(self.fallback)
        super().callHandlers(record)


def install(level: int) -> None:
    if not isinstance(logger, _Lasting):
        # It keeps whatever class the app chose with `setLoggerClass`.
        logger.__class__ = type("Logger", (_Lasting, type(logger)), {})
        assert isinstance(logger, _Lasting)
        logger.fallback = _Fallback()
        logger.fallback.addFilter(lambda _: not _is_taken_over())
        logger.addHandler(logger.fallback)
    logger.chosen_level = level
    logger.setLevel(logger.level)  # Which clears the cache of levels.
    if not logging.root.handlers:
        for_others = _Fallback()
        for_others.addFilter(_is_left_to_root)
        logging.root.addHandler(for_others)
        if level or logging.root.level == logging.WARNING:
            logging.root.setLevel(max(level, logging.INFO))
        _give_way_to_basic_config()


def sole_handler() -> logging.StreamHandler[TextIO] | None:
    """Duly's own, if nothing of the app's would see one of its info lines."""
    if isinstance(logger, _Lasting) and len(logger.filters) == 1 and not _is_taken_over():
        return logger.fallback
    return None


def _is_taken_over() -> bool:
    if any(not isinstance(it, _Fallback) for it in logger.handlers):
        return True
    return logger.propagate and any(map(_is_main_log, logging.root.handlers))


def _is_main_log(handler: logging.Handler) -> bool:
    """One that only takes bad news elsewhere, as to mail, leaves the console to Duly."""
    if isinstance(handler, _Fallback | logging.NullHandler):
        return False
    return handler.level <= logging.INFO or _is_console(handler)


def _is_console(handler: logging.Handler) -> bool:
    consoles = sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__
    return isinstance(handler, logging.StreamHandler) and handler.stream in consoles


def _is_left_to_root(record: logging.LogRecord) -> bool:
    if record.name == logger.name or any(map(_is_main_log, logging.root.handlers)):
        return False
    below = logging.getLogger(record.name)
    while below.parent:
        for handler in below.handlers:
            if isinstance(handler, _Fallback):  # The line is from a child of Duly's logger.
                return False
            if _is_console(handler) and record.levelno >= handler.level and handler.filter(record):
                return False
        below = below.parent
    return True


@cache
def _give_way_to_basic_config() -> None:
    """It does nothing if the root has a handler, and Duly's must not count."""
    basic_config = logging.basicConfig

    @wraps(basic_config)
    def configure(**options: Any) -> None:
        if all(isinstance(it, _Fallback) for it in logging.root.handlers):
            options["force"] = True
        basic_config(**options)

    logging.basicConfig = configure
