"""Lists the public names, parameters, flags and routes, one fact to a line.

So a new optional parameter or flag adds a line, and anything that could break a caller removes one.
"""

import dataclasses
import enum
import inspect
import re
from pathlib import Path

import duly
import duly.testing
from duly.client.queues import SizingOptions
from duly.model.controls import Limit
from duly.model.policies import Policy
from duly.web.auth import Auth
from duly.web.site import Site
from tests.support.cli_reference import commands

SNAPSHOT = Path(__file__).parents[1] / "surface.txt"
# Duly makes these, so how they are made is its own affair.
_GIVEN = {"Call", "Handle", "Job", "Run", "Workflow", "WorkflowHandle", "Jobs", "Enqueued"}
_BETWEEN_OUR_PROCESSES = {"DULY_DETACHED_FROM", "DULY_RELOAD_TOKEN", "DULY_REPLAY"}
_SETTINGS = Policy, Limit, duly.Cron, duly.Retry, duly.Unique  # Made, and not read.


def _callable(name, function):
    every = inspect.signature(function).parameters.values()
    parameters = [it for it in every if it.name != "self" and it.name[0] != "_"]
    if any(it.name == "sizing" for it in parameters):
        yield from (f"{name} takes {key} by name" for key in SizingOptions.__annotations__)
    required = [it for it in parameters if it.default is it.empty]
    needs = ", ".join(str(it.replace(annotation=it.empty)) for it in required)
    yield f"{name}({needs}){' async' * inspect.iscoroutinefunction(function)}"
    for place, it in enumerate(parameters):
        if it not in required:
            where = "by name" if it.kind is it.KEYWORD_ONLY else f"at {place}"
            yield f"{name} takes {it.name}={it.default!r} {where}"


def _class(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("duly")]
    yield name
    if issubclass(kind, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in kind)
        return
    if issubclass(kind, BaseException):
        bases = [
            base for base in kind.__mro__[1:] if base not in ours or base.__name__ in duly.__all__
        ]
        yield from (f"{name} is {base.__name__}" for base in bases if base is not object)
    if kind.__name__ not in _GIVEN and inspect.isfunction(kind.__init__):
        yield from _callable(name, kind.__init__)
    if issubclass(kind, _SETTINGS):
        return
    members = {it for base in ours for it in (*vars(base), *inspect.get_annotations(base))}
    members |= (
        {it.name for it in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    )
    for member in members:
        if inspect.isfunction(value := getattr(kind, member, None)) and member[0] != "_":
            yield from _callable(f"{name}.{member}", value)
        elif member[0] != "_":
            yield f"{name}.{member}"


def _python():
    for module in duly, duly.testing:
        for name in module.__all__:
            value = getattr(module, name)
            describe = _class if inspect.isclass(value) else _callable
            yield from describe(f"{module.__name__}.{name}", value)


def _commands():
    for name, command in commands().items():
        yield f"$ duly {name}"
        for parameter in command.params:
            if not getattr(parameter, "hidden", False):
                yield from (f"$ duly {name} {flag}" for flag in parameter.opts)


def _routes():
    core = duly.App("sqlite:///never-opened.db")._core
    for route in Site(core, Auth.__new__(Auth)).asgi.routes[:-1]:
        if route.path in ("/", "/healthz", "/metrics") or route.path.startswith("/api/"):
            yield f"{min(route.methods)} {route.path}"


def _variables():
    source = "".join(path.read_text() for path in Path(duly.__file__).parent.rglob("*.py"))
    for name in set(re.findall(r'"(DULY_[A-Z_]+[A-Z])"', source)) - _BETWEEN_OUR_PROCESSES:
        yield f"${name}"


def surface():
    return sorted({*_python(), *_commands(), *_routes(), *_variables()})


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(surface()) + "\n")
