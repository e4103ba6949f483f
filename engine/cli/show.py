"""spotfuse show"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from spotfuse.api.fit import Fit
    from spotfuse.data import Dataset

FORMATS = (".png", ".pdf", ".svg")


def show(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A fit's folder, or its fit.nc.")],
    aoi: Annotated[int | None, typer.Option(help="AOI number. [default: the first]")] = None,
    frame: Annotated[
        int | None, typer.Option(help="Centre the images here. [default: the first binding]")
    ] = None,
    channel: Annotated[str | None, typer.Option(help="Channel name. [default: the first]")] = None,
    out: Annotated[
        Path | None, typer.Option(help="Save a .png, .pdf or .svg file instead of a window.")
    ] = None,
    data: Annotated[Path | None, typer.Option(help="The data, if they have moved.")] = None,
    level: Annotated[float | None, typer.Option(help="Of the intervals, such as 0.68.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the picture.")] = False,
) -> None:
    """Draw one AOI's raw and fitted images above its traces.

    Opens a window in which the arrow keys step through AOIs and frames. Where no window can open,
    the picture is saved beside the fit.
    """
    from spotfuse.api.fit import load_fit
    from spotfuse.errors import InputError
    from spotfuse.files.atomic import atomic_write, refuse_existing
    from spotfuse.plots.record import NoWindowError, browse, plot_aoi
    from spotfuse.plots.selection import locate

    if out is not None:
        if out.suffix.lower() not in FORMATS:
            raise InputError(f"--out must end in {', '.join(FORMATS)}: {out}")
        refuse_existing(out, overwrite)
    fit = load_fit(folder)
    folder = folder if folder.is_dir() else folder.parent
    aoi = int(fit.posterior["aoi"][locate(fit.posterior, "aoi", aoi)])
    place = locate(fit.posterior, "channel", channel)
    fit = fit if level is None else fit.at_level(level)
    dataset = _fitted_data(fit, folder, data)
    if out is None:
        try:
            browse(fit, dataset, aoi, frame, channel)
            return
        except NoWindowError:
            typer.echo("No window can open here, so the picture goes to a file.", err=True)
            name = f"aoi{aoi}" + f"-channel{place}" * (place > 0)
            out = folder / (name + f"-frame{frame}" * (frame is not None) + ".png")
    with atomic_write(out, overwrite) as temporary:
        plot_aoi(fit, dataset, aoi, frame, channel).savefig(temporary, dpi=110)
    typer.echo(f"Wrote {out}")


def _fitted_data(fit: "Fit", folder: Path, path: Path | None) -> "Dataset":
    from spotfuse.errors import InputError
    from spotfuse.files import load
    from spotfuse.files.matching import as_fitted

    if path is None:
        if "data_path" not in fit.posterior.attrs:
            raise InputError("the fit does not record where its data are; give --data")
        recorded = Path(fit.posterior.attrs["data_path"])
        # Data that were moved along with the results usually lie in or beside their folder.
        places = [recorded, folder / recorded.name, folder.resolve().parent / recorded.name]
        path = next((place for place in places if place.exists()), None)
        if path is None:
            raise InputError(f"the data are no longer at {recorded}; give --data")
    dataset = load(path)
    try:
        as_fitted(dataset, fit.posterior)
    except InputError as error:
        raise InputError(f"{path}: {error}; give the right file with --data") from None
    return dataset
