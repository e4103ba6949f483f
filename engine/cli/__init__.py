"""The command line. Each command imports its heavy libraries only when it runs."""

import atexit
import gc
import sys
from typing import Annotated

import typer

from spotfuse.cli import analyse, analysis, data, extract, fit
from spotfuse.cli.failures import INTERRUPTED, one_line
from spotfuse.version import __version__


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"spotfuse {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Bayesian analysis of single-molecule colocalisation movies."""


def build_app() -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_options)
    before = (analyse.analyse, fit.demo, data.simulate, extract.extract, data.info)
    after = (analysis.show, analysis.kinetics, analysis.series, data.export)
    for command in (*before, fit.fit, *after):
        app.command()(command)
    return app


def main() -> None:
    gc.set_threshold(50_000)  # the default spends half a second sweeping over fresh imports
    if "xarray" not in sys.modules:  # so the process is the command's own
        atexit.register(gc.freeze)  # spares one more sweep, on the way out
        sys.modules["dask"] = None  # type: ignore[assignment]  # xarray would load it, to no use
    try:
        build_app()(prog_name="spotfuse", windows_expand_args=False)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except Exception as error:
        if (cause := one_line(error)) is None:
            raise
        sys.exit(f"error: {cause}")
