"""Refusing gevent's and eventlet's monkey-patches, in a process that relies on real threads.

The patch is stopped before it acts. Afterwards, even reporting it could hang on a lock.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NoReturn

from duly.model.errors import Error

# How the names of the patching functions begin, in each module that has some.
_PATCHERS = {
    "gevent.monkey": "patch_",
    "eventlet": "monkey_patch",
    "eventlet.patcher": "monkey_patch",
}


def forbid() -> None:
    """From now on, applying one raises."""
    refuse_if_applied()
    for name in _PATCHERS.keys() & sys.modules.keys():
        _disarm(sys.modules[name])
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def refuse_if_applied() -> None:
    if getattr(sys.modules.get("gevent.monkey"), "saved", None):
        _refuse("gevent")
    if getattr(sys.modules.get("eventlet.patcher"), "already_patched", None):
        _refuse("eventlet")


def _refuse(library: str) -> NoReturn:
    raise Error(
        f"{library}'s monkey-patch would hang Duly's workers, autoscaler and dashboard, which need "
        "real threads. Move it to a module that only your web server imports, or leave it to "
        "`gunicorn -k gevent`: enqueueing works under it. To run many jobs at once, use "
        "--concurrency or `async def` jobs."
    )


def _disarm(module: ModuleType) -> None:
    library = module.__name__.partition(".")[0]
    for name in [it for it in vars(module) if it.startswith(_PATCHERS[module.__name__])]:
        setattr(module, name, lambda *_, **__: _refuse(library))


class _Finder:
    """Disarms those modules as they are imported, so that an app without them pays nothing."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _PATCHERS or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_disarm(module: ModuleType) -> None:
            execute(module)
            if module.__name__ in _PATCHERS:  # An archive's modules share one loader.
                _disarm(module)

        loader.exec_module = execute_and_disarm
        return spec


_FINDER = _Finder()
