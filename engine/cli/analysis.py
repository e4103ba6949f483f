"""spotfuse show and kinetics"""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, echo

from spotfuse.cli.parsing import parse_numbers
from spotfuse.errors import InputError

if TYPE_CHECKING:
    from spotfuse.api.fit import Fit
    from spotfuse.data import Dataset

FORMATS = (".png", ".pdf", ".svg")


def show(
    folder: Annotated[Path, Argument(metavar="DIR", help="A fit's folder, or its fit.nc.")],
    aoi: Annotated[int | None, Option(help="AOI number. [default: the first]")] = None,
    frame: Annotated[
        int | None, Option(help="Centre the images here. [default: the first binding]")
    ] = None,
    channel: Annotated[str | None, Option(help="Channel name. [default: the first]")] = None,
    out: Annotated[
        Path | None, Option(help="Save a .png, .pdf or .svg file instead of a window.")
    ] = None,
    data: Annotated[Path | None, Option(help="The data, if they have moved.")] = None,
    level: Annotated[float | None, Option(help="Of the intervals, such as 0.68.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the picture.")] = False,
) -> None:
    """Draw one AOI's raw and fitted images above its traces.

    Opens a window in which the arrow keys step through AOIs and frames. Where no window can open,
    the picture is saved beside the fit.
    """
    from spotfuse.api.fit import load_fit
    from spotfuse.files.atomic import atomic_write, refuse_existing
    from spotfuse.files.folders import replacing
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
    beside_fit = out is None
    if out is None:
        try:
            browse(fit, dataset, aoi, frame, channel)
            return
        except NoWindowError:
            echo("No window can open here, so the picture goes to a file.", err=True)
            name = f"aoi{aoi}" + f"-channel{place}" * (place > 0)
            out = folder / (name + f"-frame{frame}" * (frame is not None) + ".png")
    with ExitStack() as stack:
        home = out.parent
        if beside_fit:  # then it is one of the fit's results, which go when the fit does
            home = stack.enter_context(replacing(folder, out.name, [out.name], overwrite))
        temporary = stack.enter_context(atomic_write(home / out.name, overwrite))
        plot_aoi(fit, dataset, aoi, frame, channel).savefig(temporary, dpi=110)
    echo(f"Wrote {out}")


def _fitted_data(fit: "Fit", folder: Path, path: Path | None) -> "Dataset":
    from spotfuse.data.dataset import as_fitted
    from spotfuse.files import load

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
    level: Annotated[float, Option(help="Probability that an interval holds.")] = 0.95,
    seed: Annotated[int, Option(help="Seed of the sampled paths.")] = 0,
    plots: Annotated[bool, Option(help="Draw the plots.")] = True,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier results.")] = False,
) -> None:
    """Rates, dwell times and time to first binding, from a fit."""
    options = dict(locals())  # which `write_report` names alike
    del options["fit"], options["out"]
    options["controls"] = parse_numbers([controls], "--controls")
    from spotfuse.kinetics import write_report

    out = out or (fit.parent if fit.is_file() else fit) / "kinetics"
    tables = write_report(fit, out, **options)
    dwells = tables["dwell_times"]
    shown = {
        "Two-state rates": tables["rates"],
        "Dwell times": dwells[dwells["preferred"]].drop(columns=["delta_bic", "preferred"]),
        "Time to first binding": tables["first_binding"],
    }
    if "joint_rates" in tables:
        shown["Each dye with and without another"] = tables["joint_rates"].dropna(subset="mean")
    for title, table in shown.items():
        text = table.to_string(index=False, float_format="{:.4g}".format, na_rep="unknown")
        if len(table):
            echo(f"{title}, with {100 * level:g}% intervals\n{text}\n")
    for name, note in tables["notes"].itertuples(index=False):
        echo(f"Channel {name}: {note}")
    echo(f"Wrote {out}")
