"""Finding the user's app."""

import importlib
import sys
import traceback
from pathlib import Path

from duly.client.app import App
from duly.client.core import Core
from duly.model.errors import Error
from duly.runtime import log_records, monkey_patches


def load_app(path: str, *, lasting: bool = True) -> Core:
    """`path` is module:attribute, importable from the current folder. The attribute is `app`.

    A `lasting` process, such as a worker, relies on real threads, and refuses a monkey-patch.
    """
    if lasting:
        monkey_patches.forbid()
    name, attribute = module_of(path), path.partition(":")[2] or "app"
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, folder)
    log_records.install()  # The app may log as it is imported, in a format that names job fields.
    try:
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise Error(
                f"There is no module {name!r} in {folder}. "
                "Run duly from your project's folder, with --app module:attribute."
            ) from None
        kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
        text = " ".join(str(error).split())
        raise Error(f"The app {path!r} failed to import{_place(error)}: {kind}{text}") from None
    app = getattr(module, attribute, None)
    if not isinstance(app, App):
        apps = [key for key, value in vars(module).items() if isinstance(value, App)]
        advice = f"Did you mean {name}:{apps[0]}?" if apps else "Create one with app = duly.App()."
        raise Error(f"{name}:{attribute} is not a duly.App. {advice}")
    return app._core


def module_of(path: str) -> str:
    return path.partition(":")[0].removesuffix(".py").replace("/", ".").lstrip(".")


def _place(error: BaseException) -> str:
    """The last line of the user's own code on the way to the error."""
    outside = ("<frozen", str(Path(__file__).parents[1]), sys.base_prefix, sys.prefix + "/lib")
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(outside)]
    return f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
