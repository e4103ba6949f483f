"""`spotfuse extract`."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from spotfuse.cli.parsing import parse_numbers
from spotfuse.errors import InputError

if TYPE_CHECKING:
    from spotfuse.extraction.request import Request


def _files(*names: str, help: str, metavar: str = "FILE") -> Any:
    return Option(*names, metavar=metavar, help=help, show_default=False)


def extract(
    movies: Annotated[
        list[Path] | None,
        Argument(
            metavar="MOVIE",
            help="For each channel a Glimpse folder, a TIFF, ND2, SIF, SPE or CZI file, a folder "
            "of TIFFs or a quoted pattern; or a Tapqir folder, by default the current one.",
            show_default=False,
        ),
    ] = None,
    aois: Annotated[
        list[Path] | None,
        _files(
            "--aois",
            "--ontarget-aoiinfo",
            help="A CSV with x, y and perhaps aoi, on_target; or a list from imscroll, ImageJ, "
            "TrackMate, ThunderSTORM or Picasso.",
        ),
    ] = None,
    controls: Annotated[
        list[Path] | None,
        _files("--controls", "--offtarget-aoiinfo", help="The same, for off-target AOIs."),
    ] = None,
    drift: Annotated[
        list[Path] | None,
        _files(
            "--drift",
            "--driftlist",
            help="An imscroll driftlist, a CSV with frame, dx, dy, or 'none'.  [default: measured]",
        ),
    ] = None,
    targets: Annotated[
        Path | None,
        _files(metavar="MOVIE", help="A picture or movie in which to find the targets."),
    ] = None,
    target_channel: Annotated[
        str | None,
        Option(metavar="N|NAME", help="The targets' channel of --targets, or else of the movie."),
    ] = None,
    target_region: Annotated[
        str | None,
        Option(metavar="PART", help="Of a split view: left, right, top, bottom or X,Y,W,H."),
    ] = None,
    beads: Annotated[
        list[Path] | None,
        _files(help="Beads in the targets' channel and then each binder's, or in a split view."),
    ] = None,
    mapping: Annotated[
        list[Path] | None,
        _files(
            help="imscroll's mapping file, a CSV with target_x, target_y, x, y, or 'none'.  "
            "[default: from --beads, or the binder's events]"
        ),
    ] = None,
    offset_box: Annotated[
        tuple[int, int, int] | None,
        Option(metavar="X Y SIZE", help="A square with no light: left column, top row, side."),
    ] = None,
    dark_movie: Annotated[
        list[Path] | None,
        _files(metavar="MOVIE", help="Take each pixel's offset from a movie with no light."),
    ] = None,
    offset: Annotated[
        list[float] | None, Option(help="Use a constant offset; once, or once for each channel.")
    ] = None,
    gain_map: Annotated[
        list[Path] | None, _files(help="A picture of each pixel's counts per photoelectron.")
    ] = None,
    bin_size: Annotated[
        int | None, Option(help="Entries of the offset's histogram to merge.  [default: 1]")
    ] = None,
    side: Annotated[
        int | None,
        Option("--aoi-size", "--side", "-P", help="Pixels along a crop's side.  [default: 14]"),
    ] = None,
    frame_start: Annotated[int | None, Option(help="The first frame, counted from 1.")] = None,
    frame_end: Annotated[int | None, Option(help="The last frame, which is included.")] = None,
    frame_interval: Annotated[
        float | None, Option(help="Seconds between frames, in place of the movie's time stamps.")
    ] = None,
    axes: Annotated[
        str | None,
        Option(metavar="TCYX", help="The stack's axes: T time, C channel, Z, P position, then YX."),
    ] = None,
    position: Annotated[int | None, Option(help="The stage position to read, from 1.")] = None,
    z_slice: Annotated[int | None, Option(help="The slice to read, from 1.")] = None,
    stride: Annotated[
        int | None, Option(help="Frames in a cycle of alternating lasers; 1 if there is none.")
    ] = None,
    phases: Annotated[
        list[int] | None, Option("--phase", help="Keep this frame of each cycle, from 1.")
    ] = None,
    pixel_size: Annotated[
        float | None, Option(help="Microns, for lists not in pixels.  [default: the movie's]")
    ] = None,
    aoi_unit: Annotated[
        str | None, Option(metavar="px|nm|um", help="The lists' unit, if not their program's.")
    ] = None,
    aoi_origin: Annotated[
        float | None,
        Option(metavar="0|0.5|1", help="Where the lists put the first pixel's centre."),
    ] = None,
    exclude: Annotated[
        list[str] | None, Option(metavar="NUMBERS", help="AOIs to mask, such as 3,7,10-12.")
    ] = None,
    channels: Annotated[
        list[str] | None, Option("--channel", "--name", metavar="NAME", help="A channel's name.")
    ] = None,
    name: Annotated[
        str | None, Option("--dataset", metavar="NAME", help="The data set's name.")
    ] = None,
    labels: Annotated[
        list[Path] | None, _files("--ontarget-labels", help="imscroll's intervals for the AOIs.")
    ] = None,
    control_labels: Annotated[
        list[Path] | None,
        _files("--offtarget-labels", help="imscroll's intervals for the controls."),
    ] = None,
    imscroll_axes: Annotated[
        str | None,
        Option(metavar="glimpse|tiff", help="What imscroll showed, if not this kind of movie."),
    ] = None,
    out: Annotated[
        Path | None,
        _files("--out", "-o", help="The data file.  [default: data.nc, in a Tapqir folder if any]"),
    ] = None,
    picture: Annotated[
        Path | None, _files(help="The check picture.  [default: --out, with .png]")
    ] = None,
    no_picture: Annotated[bool, Option("--no-picture", help="Save no picture.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing output.")] = False,
    # The rest are Tapqir's spellings, which docs/extraction.md lists.
    folder: Annotated[Path | None, Option("--cd", hidden=True)] = None,
    glimpse_folder: Annotated[list[Path] | None, Option(hidden=True)] = None,
    offset_x: Annotated[int | None, Option(hidden=True)] = None,
    offset_y: Annotated[int | None, Option(hidden=True)] = None,
    offset_p: Annotated[int | None, Option("--offset-P", hidden=True)] = None,
    frame_range: Annotated[
        bool | None, Option("--frame-range/--no-frame-range", hidden=True)
    ] = None,
    use_offtarget: Annotated[
        bool | None, Option("--use-offtarget/--no-use-offtarget", hidden=True)
    ] = None,
    num_channels: Annotated[int | None, Option("--num-channels", "-C", hidden=True)] = None,
    use_labels: Annotated[bool, Option("--labels", "-l", hidden=True)] = False,
    no_input: Annotated[bool, Option("--no-input", hidden=True)] = False,
) -> None:
    """Find the targets, cut their AOIs out of a movie, and save them with a picture for checking.

    Give --targets, --target-channel or --aois. Give --aois, --controls, --drift and --mapping once
    for all channels, or once for each. The offset is estimated from the movie, unless one of
    --offset-box, --dark-movie and --offset gives it.
    """
    request, folder = request_of(dict(locals()))
    out = out or (folder or Path()) / "data.nc"
    write_extraction(
        request, out, None if no_picture else picture or out.with_suffix(".png"), overwrite
    )
    if folder:
        typer.echo(f"{folder / '.tapqir' / 'config.yaml'}: supplied the settings not given here")


def request_of(options: dict[str, Any]) -> tuple["Request", Path | None]:
    """From `extract`'s options, most of which `Request` names alike; and any Tapqir folder."""
    from spotfuse.extraction.request import Request, Switches, configured, tapqir_folder

    folder, movies = (
        options["folder"],
        [*(options["movies"] or []), *(options["glimpse_folder"] or [])],
    )
    if named := tapqir_folder(options["movies"] or []):
        folder, movies = named, movies[1:]
    elif not (folder or movies):
        folder = Path()
    options |= {"movie": movies, "exclude": parse_numbers(options["exclude"] or [], "--exclude")}
    given = {k: v for k, v in options.items() if k in Request.__dataclass_fields__ and v != []}
    box = tuple(options[f"offset_{part}"] for part in "xyp")
    others = (options[name] for name in ("frame_range", "use_offtarget", "num_channels"))
    switches = Switches(box, *others)._replace(labels=options["use_labels"] or None)
    return configured(Request(**given), folder, switches), folder


def write_extraction(
    request: "Request", out: Path, picture: Path | None, overwrite: bool, quiet: bool = False
) -> list[Path]:
    """Returns the tables that it wrote."""
    from spotfuse.extraction import progress
    from spotfuse.extraction.api import check_picture_path
    from spotfuse.extraction.finding.tables import describe, tables_beside, write_tables
    from spotfuse.extraction.pipeline import run
    from spotfuse.files import save
    from spotfuse.files.atomic import refuse_existing
    from spotfuse.files.describing import describe_offsets

    refuse_existing(out, overwrite)
    if out.suffix.lower() != ".nc":  # which also keeps the output off the inputs
        raise InputError(f"the data file's name must end in .nc: {out}")
    if picture:
        check_picture_path(picture, overwrite)

    with progress.shown(not quiet):
        extraction = run(request)
    for note in extraction.notes:
        typer.echo(f"note: {note}", err=True)
    data, tables = extraction.data, tables_beside(extraction.found, out, request, overwrite)
    if picture:
        from spotfuse.extraction.picture import render, write_picture

        with ThreadPoolExecutor(1) as pool:  # draw while the disk is busy
            content = pool.submit(render, extraction, picture.suffix)
            save(data, out, overwrite)
        write_picture(content.result(), picture, overwrite)
    else:
        save(data, out, overwrite)
    write_tables(tables, overwrite)
    targets, frames = int(data.on_target.sum()), data.frame_numbers
    lines = [
        *describe(extraction.found, data.channels),
        f"{out}: {targets} on-target and {data.shape[0] - targets} control AOIs "
        f"({int((~data.mask).sum())} excluded, {int((~extraction.kept).sum())} dropped), "
        f"frames {frames[0]} to {frames[-1]}, channels {', '.join(data.channels)}",
        f"offset: {describe_offsets(data)}",
        *[f"{', '.join(map(str, tables))}: what was found, to edit and pass back"] * bool(tables),
        *[f"{picture}: check the AOIs and the offset here"] * bool(picture),
    ]
    if not quiet:
        typer.echo("\n".join(lines))
    return list(tables)
