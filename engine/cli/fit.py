"""spotfuse fit and demo"""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, echo

from spotfuse.cli.failures import interruptible
from spotfuse.cli.parsing import parse_numbers, parse_settings, parse_shares, parse_size

Cuda = Annotated[
    bool | None, Option("--cuda/--cpu", help="Where to fit.  [default: on a GPU, if there is one]")
]
Model = Annotated[
    str | None,
    Option(metavar="adaptive|cosmos", help="'cosmos' is the paper's model.  [default: adaptive]"),
]
SpotPrior = Annotated[
    str | None,
    Option(metavar="paper|learned", help="'paper' implies cosmos, and is its default."),
]


def device_name(cuda: bool | None) -> str | None:
    return None if cuda is None else "cuda" if cuda else "cpu"


def fit(
    data: Annotated[
        list[Path], Argument(help="data.nc or data.tpqr files, or folders that hold one.")
    ],
    out: Annotated[
        Path, Option(metavar="DIR", help="For the results; a folder in it for each of several.")
    ],
    cuda: Cuda = None,
    model: Model = None,
    seed: Annotated[int, Option(help="Random seed.")] = 0,
    spots: Annotated[
        int | None,
        Option(
            "--spots",
            "--k-max",
            "-k",
            help="Most spots an image.  [default: from the data; 2 for cosmos]",
        ),
    ] = None,
    height_prior: SpotPrior = None,
    width_prior: SpotPrior = None,
    crosstalk: Annotated[
        str | None,
        Option(
            metavar="none|SHARES",
            help="Each dye's share in each channel, as 0.75,0.25/0.08,0.92.  [default: learned]",
        ),
    ] = None,
    program: Annotated[
        str | None,
        Option(metavar="fused|sites", help="Implies cosmos. 'sites' is slower: site by site."),
    ] = None,
    passes: Annotated[int | None, Option(help="Run exactly this many passes.")] = None,
    max_passes: Annotated[
        int | None, Option(help="Stop by this many, converged or not.  [default: 2000]")
    ] = None,
    prior: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="Change a prior, as height_std=5000. Repeatable."),
    ] = None,
    exclude: Annotated[
        list[str] | None, Option(metavar="AOIS", help="AOI numbers to leave out, as 3,7,10-12.")
    ] = None,
    memory: Annotated[
        str | None,
        Option(metavar="SIZE", help="The device's budget, as 8GB.  [default: what is free]"),
    ] = None,
    start: Annotated[
        Path | None, Option(metavar="FIT", help="Start from an earlier fit's globals.")
    ] = None,
    matlab: Annotated[bool, Option("--matlab", help="Also write cosmos_params.mat.")] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Fit again, and replace earlier results.")
    ] = False,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Print only problems.")] = False,
) -> None:
    """Fit a model, and write fit.nc, summary.csv and report.html.

    A fit that was interrupted resumes when the same command is given again, and one that has
    finished is not repeated. Under torchrun the ranks share out each data set's AOIs.
    """
    farewell = "Interrupted. The same command resumes."
    with interruptible(farewell if os.environ.get("RANK", "0") == "0" else "") as check:
        options: dict[str, Any] = {"model": model, "seed": seed, "spots": spots, "program": program}
        options |= {"height_prior": height_prior, "width_prior": width_prior}
        options |= {"passes": passes, "max_passes": max_passes}
        options["crosstalk"] = None if crosstalk is None else parse_shares(crosstalk, "--crosstalk")
        options["priors"] = parse_settings(prior or [], "--prior")
        excluded = parse_numbers(exclude or [], "--exclude")
        budget = None if memory is None else parse_size(memory, "--memory")

        from spotfuse.api.fit import load_fit
        from spotfuse.cli.jobs import Job, fit_many, fit_one, launched

        with launched(device_name(cuda)) as (device, ranks):
            with ranks.together():
                options["start"] = None if start is None else load_fit(start)
            job = Job(options, device, ranks, excluded, budget, matlab, overwrite, quiet, check)
            if len(data) == 1:
                fit_one(job, data[0], out)
            elif not fit_many(job, data, out):
                raise Exit(1)


def demo(
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the data and the results here.")
    ] = None,
    cuda: Cuda = None,
    model: Model = None,
    seed: Annotated[int, Option(help="Random seed.")] = 0,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing files.")] = False,
) -> None:
    """Simulate a small data set, fit it, and print the truth beside the estimates."""
    with interruptible("Interrupted.") as check:
        import spotfuse
        from spotfuse.api.fit import RESULT_FILES
        from spotfuse.cli.jobs.job import doubts, effort, truth_table
        from spotfuse.files.folders import refuse_earlier, replacing

        names = ("data.nc", *RESULT_FILES)
        if out is not None:
            refuse_earlier(out, "fit", names, overwrite)
        data = spotfuse.simulate(seed=seed)
        echo(f"Simulated {data.shape[0]} AOIs over {data.shape[1]} frames, half of them controls.")
        result = spotfuse.fit(
            data, device_name(cuda), seed, model=model, progress=True, callback=lambda _: check()
        )
        echo(f"\n{truth_table(result, data)}\n\n{effort(result)}")
        for doubt in doubts(result):
            echo(doubt, err=True)
        if out is not None:
            file = result.posterior.attrs["data_path"] = str((out / "data.nc").resolve())
            with replacing(out, "fit", names, overwrite, file) as new:
                spotfuse.save(data, new)
                result._write(new, data)
            echo(f"Wrote {', '.join(names)} in {out}")
