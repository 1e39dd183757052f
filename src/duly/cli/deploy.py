"""Commands that print what runs this app on a platform."""

import re
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from duly.autoscale.platforms.naming import default_prefix
from duly.cli.common import AppFlag, GraceFlag, PrefixFlag, app_path, open_app, read_grace
from duly.cli.foreign import Subject
from duly.cli.output import say
from duly.cli.platforms import check_cluster, check_namespace
from duly.cli.services import PORT
from duly.model.errors import Error, InvalidArguments

if TYPE_CHECKING:
    from duly.autoscale.platforms.deploy.kubernetes import Manifest
    from duly.autoscale.platforms.deploy.spec import AppSpec

group = typer.Typer(help="Print what runs this app on a platform.", no_args_is_help=True)
ImageFlag = Annotated[
    str | None, typer.Option(help="The app's image.  [default: the prefix, with the tag latest]")
]
PortFlag = Annotated[int, typer.Option(min=1, max=65535, help="The dashboard's, on loopback.")]


class Host(StrEnum):
    HEROKU = "heroku"
    SCALINGO = "scalingo"


@group.command(epilog="duly deploy procfile --platform scalingo")
def procfile(
    platform: Annotated[Host, typer.Option(case_sensitive=False)] = Host.HEROKU,
    grace: GraceFlag = None,
    app: AppFlag = None,
) -> None:
    """A Procfile for Heroku or Scalingo."""
    from duly.autoscale.platforms.deploy.procfile import procfile

    sys.stdout.write(procfile(_spec(app, None, grace), platform))


@group.command(epilog="duly deploy kubernetes --image shop:1.4 --namespace shop")
def kubernetes(
    image: ImageFlag = None,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="Otherwise the one it is applied to.")
    ] = None,
    prefix: PrefixFlag = None,
    grace: GraceFlag = None,
    app: AppFlag = None,
) -> None:
    """Kubernetes objects, scaled by Duly."""
    sys.stdout.write(_manifest(_spec(app, prefix, grace), image, namespace).text())


@group.command(epilog="duly deploy keda --image shop:1.4 --namespace shop")
def keda(
    image: ImageFlag = None,
    namespace: Annotated[
        str, typer.Option("--namespace", "-n", help="Where KEDA will find the dashboard.")
    ] = "default",
    prefix: PrefixFlag = None,
    grace: Annotated[
        str | None,
        typer.Option(
            "--grace",
            "-t",
            help="How long jobs may finish after TERM.  [default: the pool's longest time-out]",
        ),
    ] = None,
    app: AppFlag = None,
) -> None:
    """Kubernetes objects, scaled by KEDA to Duly's count."""
    from duly.autoscale.platforms.deploy.keda import keda

    manifest = _manifest(_spec(app, prefix, grace), image, namespace)
    sys.stdout.write(keda(manifest, None if grace is None else manifest.app.grace))


@group.command(epilog="duly deploy ecs --image shop:1.4 --secret STRIPE_KEY")
def ecs(
    image: Annotated[
        str | None, typer.Option(help="The app's image.  [default: a parameter of the stack]")
    ] = None,
    cluster: Annotated[
        str | None, typer.Option(help="A cluster that exists.  [default: a new one, the prefix]")
    ] = None,
    secrets: Annotated[
        list[str] | None,
        typer.Option("--secret", metavar="NAME", help="Another variable to take from the secret."),
    ] = None,
    policy: Annotated[
        bool, typer.Option("--policy", help="Print only the autoscaler's IAM policy.")
    ] = False,
    prefix: PrefixFlag = None,
    grace: GraceFlag = None,
    app: AppFlag = None,
) -> None:
    """A CloudFormation template for ECS on Fargate, scaled by Duly."""
    from duly.autoscale.platforms.deploy.ecs import Stack

    check_cluster(cluster)
    if not all(re.fullmatch(r"(?a)[a-zA-Z_]\w{0,254}", name) for name in secrets or ()):
        # What was given is not shown, as it may be NAME=VALUE.
        raise InvalidArguments("--secret takes only a variable's name, like STRIPE_KEY.")
    stack = Stack(_spec(app, prefix, grace), image and _image(image), cluster, secrets or ())
    sys.stdout.write(stack.policy() if policy else stack.text())


@group.command(epilog="duly deploy compose --image shop:1.4")
def compose(
    image: Annotated[
        str | None, typer.Option(help="The app's image.  [default: built from this folder]")
    ] = None,
    port: PortFlag = PORT,
    prefix: PrefixFlag = None,
    grace: GraceFlag = None,
    app: AppFlag = None,
) -> None:
    """A Compose file for one machine."""
    from duly.autoscale.platforms.deploy.compose import compose

    sys.stdout.write(compose(_spec(app, prefix, grace), image and _image(image), port))


@group.command(epilog="duly deploy systemd --output units")
def systemd(
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write each unit to this folder.")
    ] = None,
    port: PortFlag = PORT,
    prefix: PrefixFlag = None,
    grace: GraceFlag = None,
    app: AppFlag = None,
) -> None:
    """systemd units for this machine, folder and user."""
    from duly.autoscale.platforms.deploy.systemd import systemd

    units = systemd(_spec(app, prefix, grace), port)
    if output:
        _write({output / name: text for name, text in units.items()})
    else:
        sys.stdout.write("\n".join(f"# {name}\n{text}" for name, text in units.items()))


def _spec(app: str | None, prefix: str | None, grace: str | None) -> "AppSpec":
    from duly.autoscale.platforms.deploy.spec import AppSpec

    core, seconds = open_app(app), read_grace(grace)
    Subject(core, core.catalog.pools).select([])  # Refuses an app that has no jobs.
    prefix = default_prefix(core.namespace) if prefix is None else prefix
    if not re.fullmatch(r"(?a)[a-zA-Z][\w.:-]*", prefix):
        raise InvalidArguments(
            f"Names can't begin with {prefix!r:.60}. "
            "Give a --prefix of letters, digits and hyphens, with a letter first."
        )
    return AppSpec(core, app_path(app), prefix, seconds)


def _manifest(spec: "AppSpec", image: str | None, namespace: str | None) -> "Manifest":
    from duly.autoscale.platforms.deploy.kubernetes import Manifest

    check_namespace(namespace)
    return Manifest(spec, _image(image or f"{spec.name('')}:latest"), namespace)


def _image(name: str) -> str:
    if not re.fullmatch(r"\S{1,500}", name):
        raise InvalidArguments(f"--image {name!r:.60} must be like shop:1.4, with no spaces.")
    return name


def _write(files: dict[Path, str]) -> None:
    from duly.autoscale.platforms.deploy.spec import MARK

    try:
        for path in files:
            if path.exists() and not path.read_bytes().startswith(MARK.encode()):
                raise Error(f"{path} is not Duly's, so nothing was written. Change --prefix.")
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            say(str(path))
    except OSError as error:
        raise Error(f"The units can't be written: {error}. Change --output.") from None
