"""spotfuse demo"""

from pathlib import Path
from typing import Annotated

from typer import Option, echo

from spotfuse.cli.failures import interruptible
from spotfuse.cli.fit import Cuda, device_name


def demo(
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the data and the results here.")
    ] = None,
    cuda: Cuda = None,
    seed: Annotated[int, Option(help="Random seed.")] = 0,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing files.")] = False,
) -> None:
    """Simulate a small data set, fit it, and print the truth beside the estimates."""
    with interruptible("Interrupted.") as check:
        import spotfuse
        from spotfuse.api.fit import RESULT_FILES
        from spotfuse.cli.jobs.wording import effort, truth_table, unconverged
        from spotfuse.files.atomic import refuse_existing

        if out is not None:
            for name in ("data.nc", *RESULT_FILES):
                refuse_existing(out / name, overwrite)
        data = spotfuse.simulate(seed=seed)
        echo(f"Simulated {data.shape[0]} AOIs over {data.shape[1]} frames, half of them controls.")
        result = spotfuse.fit(
            data, device_name(cuda), seed, progress=True, callback=lambda _: check()
        )
        echo(f"\n{truth_table(result, data)}\n\n{effort(result)}")
        if not result.converged:
            echo(unconverged(result), err=True)
        if out is not None:
            spotfuse.save(data, out / "data.nc", overwrite)
            result.posterior.attrs["data_path"] = str((out / "data.nc").resolve())
            result.save(out, data, overwrite)
            echo(f"Wrote data.nc, {', '.join(RESULT_FILES)} in {out}")
