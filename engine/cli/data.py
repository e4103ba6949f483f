"""spotfuse simulate, info and export"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo


def simulate(
    out: Annotated[Path, Option(help="File or folder; .tpqr writes Tapqir's format.")] = Path(
        "data.nc"
    ),
    aois: Annotated[int, Option(help="On-target AOIs.")] = 5,
    controls: Annotated[int, Option(help="Control AOIs.")] = 5,
    frames: Annotated[int, Option(help="Frames.")] = 500,
    channels: Annotated[int, Option("--channels", "--num-channels", "-C", help="Channels.")] = 1,
    side: Annotated[int, Option("--side", "--aoi-size", "-P", help="Pixels a side, 5 to 50.")] = 14,
    spots: Annotated[int, Option("--spots", "--k-max", "-k", help="Most spots an image.")] = 2,
    height: Annotated[float, Option(help="A spot's total counts.")] = 3000,
    height_cv: Annotated[float, Option(help="The heights' sd over their mean.")] = 0,
    width: Annotated[float, Option(help="A spot's sd in pixels.")] = 1.4,
    background: Annotated[float, Option(help="Counts per pixel above the offset.")] = 150,
    gain: Annotated[float, Option(help="Camera gain.")] = 7,
    offset: Annotated[
        str, Option(help="A number, 'camera', or a CSV with the columns value and weight.")
    ] = "90",
    pi: Annotated[float, Option(help="Probability of a target-specific spot.")] = 0.15,
    lamda: Annotated[float, Option(help="Nonspecific spots per image.")] = 0.15,
    proximity: Annotated[float, Option(help="sd of a specific spot about its target.")] = 0.2,
    kon: Annotated[float | None, Option(help="Binding probability per frame; replaces pi.")] = None,
    koff: Annotated[float | None, Option(help="Leaving probability per frame.")] = None,
    seed: Annotated[int, Option(help="Random seed.")] = 0,
    cuda: Annotated[bool, Option("--cuda/--cpu", help="Where to draw the pixels.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing file.")] = False,
) -> None:
    """Draw a data set from the cosmos model, and keep the truth with it."""
    given = dict(locals())  # the options, which `data.simulate` names alike
    del given["out"], given["cuda"], given["overwrite"]
    from spotfuse import data, files
    from spotfuse.files.atomic import refuse_existing
    from spotfuse.files.tables import read_offset

    out = out / "data.nc" if out.is_dir() or not out.suffix else out
    refuse_existing(out, overwrite)
    given.update(offset=read_offset(offset), device="cuda" if cuda else "cpu")
    simulated = data.simulate(**given)
    write = files.write_tapqir_data if out.suffix.lower() == ".tpqr" else files.save
    write(simulated, out, overwrite)
    echo(f"wrote {out}: {aois} on-target and {controls} control AOIs, {frames} frames")


def info(
    paths: Annotated[
        list[Path] | None,
        Argument(help="data.nc, fit.nc, data.tpqr, cosmos_params.tpqr or a folder of them."),
    ] = None,
) -> None:
    """Describe data and results files, or with no path say where a fit will run and why."""
    if not paths:
        from spotfuse.inference.device import describe_machine

        return echo("\n".join(describe_machine()))
    from spotfuse.files.describing import describe

    for path in paths:
        for line in describe(path):
            echo(line)


def export(
    source: Annotated[Path, Argument(help="A fit's folder or fit.nc, or a data file.")],
    out: Annotated[
        Path | None, Option(help="Folder to write to.  [default: tapqir/ beside SOURCE]")
    ] = None,
    data: Annotated[Path | None, Option(help="The fit's data, if it has moved.")] = None,
    matlab: Annotated[bool, Option("--matlab", help="Also write cosmos_params.mat.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing files.")] = False,
) -> None:
    """Write a fit or a data set as Tapqir's files, and p(specific) as a tidy CSV."""
    from spotfuse.api import exporting

    out = out or (source if source.is_dir() else source.parent) / "tapqir"
    for path in exporting.export(source, out, data, matlab=matlab, overwrite=overwrite):
        echo(f"wrote {path}")
    if not (out / "data.tpqr").exists():
        echo("no data.tpqr: the fit's data was not found; give it with --data", err=True)
