"""Finding a job again in another process, by its name and the module that declares it."""

import importlib
import inspect
import sys
from collections import Counter
from functools import reduce
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

# The module, the job's name, and how many jobs of that name it declared before, for other apps.
_Address = tuple[str, str, int]
_declared = Counter[tuple[str, str]]()
_jobs = WeakValueDictionary[_Address, Any]()
_addresses = WeakKeyDictionary[Any, _Address]()


def remember(job: Any) -> None:
    # The module that is being imported, which for a job made by a factory is not its function's.
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "__main__") if frame else "__main__"
    key = "__main__" if module == "__mp_main__" else module, job.name
    _addresses[job] = address = (*key, _declared[key])
    _jobs[address] = job
    _declared[key] += 1


def reduced(job: Any) -> str | tuple[Any, ...]:
    """As for a function, unless its function's name leads to something else."""
    path: str = getattr(job, "__qualname__", "")
    module: object = sys.modules.get(job.__module__)
    if reduce(lambda owner, name: getattr(owner, name, None), path.split("."), module) is job:
        return path
    return find, _addresses[job]


def find(module: str, name: str, number: int) -> Any:
    if (module, name, number) not in _jobs:
        importlib.import_module(module)
    if (job := _jobs.get((module, name, number))) is None:
        from pickle import UnpicklingError

        raise UnpicklingError(
            f"Importing {module} does not declare the job {name}. "
            "To use it in another process, declare it at the top level of a module."
        )
    return job
