"""spotfuse export"""

from pathlib import Path
from typing import Annotated

import typer


def export(
    source: Annotated[Path, typer.Argument(help="A fit's folder or fit.nc, or a data file.")],
    out: Annotated[
        Path | None, typer.Option(help="Folder to write to.  [default: tapqir/ beside SOURCE]")
    ] = None,
    data: Annotated[Path | None, typer.Option(help="The fit's data, if it has moved.")] = None,
    matlab: Annotated[bool, typer.Option("--matlab", help="Also write cosmos_params.mat.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace existing files.")] = False,
) -> None:
    """Write a fit or a data set as Tapqir's files, and p(specific) as a tidy CSV."""
    from spotfuse.api import exporting

    out = out or (source if source.is_dir() else source.parent) / "tapqir"
    for path in exporting.export(source, out, data, matlab=matlab, overwrite=overwrite):
        typer.echo(f"wrote {path}")
    if not (out / "data.tpqr").exists():
        typer.echo("no data.tpqr: the fit's data was not found; give it with --data", err=True)
