"""spotfuse show, kinetics and series"""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, echo

from spotfuse.cli.parsing import parse_numbers
from spotfuse.errors import InputError

if TYPE_CHECKING:
    import xarray

FORMATS = (".png", ".pdf", ".svg")


def show(
    folder: Annotated[Path, Argument(metavar="DIR", help="A fit's folder, or its fit.nc.")],
    aoi: Annotated[int | None, Option(help="AOI number. [default: the first]")] = None,
    frame: Annotated[
        int | None, Option(help="Centre the images here. [default: the first binding]")
    ] = None,
    channel: Annotated[str | None, Option(help="Channel name. [default: the first]")] = None,
    out: Annotated[
        Path | None, Option(help="Save a .png, .pdf or .svg file instead of opening the viewer.")
    ] = None,
    data: Annotated[Path | None, Option(help="The data, if they have moved.")] = None,
    level: Annotated[float | None, Option(help="Of the intervals, such as 0.68.")] = None,
    port: Annotated[
        int, Option(help="To listen on. [default: any free one]", show_default=False)
    ] = 0,
    browser: Annotated[bool, Option(help="Open the page, if there is a screen.")] = True,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the picture.")] = False,
) -> None:
    """Look through a fit's AOIs in a browser, and reject bad ones.

    The page listens on this machine only; reach it from another through an SSH tunnel.
    """
    if level is not None and not 0 < level < 1:
        raise InputError(f"--level must lie between 0 and 1, such as 0.68, not {level}")
    if out is not None:
        return _save_picture(folder, data, (aoi, frame, channel), level, out, overwrite)
    from spotfuse.files.fit_file import open_posterior
    from spotfuse.plots.selection import first_place
    from spotfuse.plots.viewer.server import Viewer
    from spotfuse.plots.viewer.store import Store

    # Closed by hand, or the files' readers would claim every error as their own.
    with closing(ExitStack()) as files:
        posterior = files.enter_context(open_posterior(folder))
        place = first_place(posterior, aoi, frame, channel)
        store = Store.of_file(posterior, data or _find_data(posterior), level, files)
        Viewer(store, place, port).wait(browser)


def _save_picture(
    folder: Path, data: Path | None, place: tuple, level: float | None, out: Path, overwrite: bool
) -> None:
    from spotfuse.api.fit import load_fit
    from spotfuse.data.dataset import as_fitted
    from spotfuse.files import load
    from spotfuse.files.atomic import atomic_write, refuse_existing
    from spotfuse.plots.record import plot_aoi

    if out.suffix.lower() not in FORMATS:
        raise InputError(f"--out must end in {', '.join(FORMATS)}: {out}")
    refuse_existing(out, overwrite)
    fit = load_fit(folder)
    dataset = load(path := data or _find_data(fit.posterior))
    try:
        as_fitted(dataset, fit.posterior)
    except InputError as error:
        raise InputError(f"{path}: {error}; give the right file with --data") from None
    figure = plot_aoi(fit if level is None else fit.at_level(level), dataset, *place)
    with atomic_write(out, overwrite) as temporary:
        figure.savefig(temporary, dpi=110)
    echo(f"Wrote {out}")


def _find_data(posterior: "xarray.Dataset") -> Path:
    if "data_path" not in posterior.attrs:
        raise InputError("the fit does not record where its data are; give --data")
    recorded = Path(posterior.attrs["data_path"])
    folder = Path(posterior.encoding["source"]).parent
    # Data that were moved along with the results usually lie in or beside their folder.
    for place in (recorded, folder / recorded.name, folder.resolve().parent / recorded.name):
        if place.exists():
            return place
    raise InputError(f"the data are no longer at {recorded}; give --data")


def kinetics(
    fit: Annotated[Path, Argument(metavar="DIR", help="A fit's folder, or its fit.nc.")],
    out: Annotated[
        Path | None, Option(help="Folder for the results.  [default: DIR/kinetics]")
    ] = None,
    channel: Annotated[str | None, Option(help="Analyse only the channel so named.")] = None,
    unit: Annotated[
        str | None, Option(help="frame or second.  [default: second, if there are time stamps]")
    ] = None,
    exponentials: Annotated[int, Option(help="Most exponentials per dwell fit, 1-3.")] = 3,
    draws: Annotated[int, Option(help="Paths to sample for each AOI.")] = 10,
    controls: Annotated[
        str, Option(help="AOIs with no target that were fitted as on-target, as 3,7-20.")
    ] = "",
    start_frame: Annotated[
        int | None, Option(help="First frame that counts.  [default: where the binder arrives]")
    ] = None,
    end_frame: Annotated[int | None, Option(help="Last frame that counts.")] = None,
    exclude: Annotated[
        list[str] | None, Option(help="AOIs to leave out, as 3,7-20, beside DIR/rejected.csv.")
    ] = None,
    lost: Annotated[
        Path | None, Option(help="Table of aoi and lost: the first frame without the target.")
    ] = None,
    keep_outliers: Annotated[
        bool, Option("--keep-outliers", help="Count even AOIs that are far unlike the rest.")
    ] = False,
    level: Annotated[float, Option(help="Probability that an interval holds.")] = 0.95,
    seed: Annotated[int, Option(help="Seed of the sampled paths.")] = 0,
    plots: Annotated[bool, Option(help="Draw the plots.")] = True,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier results.")] = False,
) -> None:
    """Rates, dwell times and time to first binding, from a fit."""
    options = dict(locals())  # which `write_report` names alike
    del options["fit"], options["out"]
    options["controls"] = parse_numbers([controls], "--controls")
    options["exclude"] = parse_numbers(exclude or [], "--exclude")
    from spotfuse.kinetics import write_report

    out = out or (fit.parent if fit.is_file() else fit) / "kinetics"
    write_report(fit, out, verbose=True, **options)
    echo(f"Wrote {out}")


def series(
    table: Annotated[
        Path, Argument(metavar="TABLE", help="With the columns fit, concentration and power.")
    ],
    out: Annotated[
        Path | None, Option(help="Folder for the results.  [default: series, beside TABLE]")
    ] = None,
    labelled_fraction: Annotated[
        float | None, Option(help="Share of the binders that carry a dye.  [default: 1]")
    ] = None,
    channel: Annotated[
        str | None, Option(help="The binder's channel, if there are several.")
    ] = None,
    unit: Annotated[
        str | None, Option(help="frame or second.  [default: second, if there are time stamps]")
    ] = None,
    level: Annotated[float, Option(help="Probability that an interval holds.")] = 0.95,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier results.")] = False,
) -> None:
    """Second-order kon, koff without bleaching and Kd, from several fits."""
    options: dict[str, Any] = dict(locals(), out=out or table.parent / "series")
    from spotfuse.kinetics import series
    from spotfuse.kinetics.listing import Listing

    echo(Listing.of(f"With {100 * level:g}% intervals", series(**options)).text())
    echo(f"Wrote {options['out']}")
