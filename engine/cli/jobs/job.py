"""One data set, from its file to its folder of results, and what is said about its fit."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import typer

from spotfuse.api.exporting import write_matlab
from spotfuse.api.fit import RESULT_FILES, Fit, load_fit
from spotfuse.api.fitter import Fitter
from spotfuse.cli.jobs.shards import load_shard, report_images
from spotfuse.data import Dataset
from spotfuse.errors import InputError
from spotfuse.files.aoi_lists import set_aside_rejected
from spotfuse.files.folders import MATLAB, locked, refuse_earlier, replacing
from spotfuse.files.loading import find_data
from spotfuse.inference.checkpoint import remove_checkpoints
from spotfuse.inference.progress import progress_bar
from spotfuse.inference.ranks import Ranks
from spotfuse.model.settings import Settings
from spotfuse.model.variables import GLOBALS
from spotfuse.results.posterior import COORDINATE_DIMS, coordinates, fit_settings, join_coordinates
from spotfuse.results.summary import describe_model, format_number

CHECKPOINT = "checkpoint"
_LEFT_OUT = {
    "below_offset": "pixel{} at or below the lowest offset",
    "stuck": "stuck pixel{}",
    "saturated": "saturated pixel{}",
    "extreme": "extreme pixel{}",
    "blank": "blank image{}",
    "upset": "image{} of frames in which the whole field changed",
}


@dataclass
class Job:
    """What a command asks of each data set. `options` are those of `Settings.choose`."""

    options: dict[str, Any]
    device: str | None
    ranks: Ranks
    excluded: list[int]
    memory: float | None
    matlab: bool
    overwrite: bool
    quiet: bool
    check_interrupt: Callable[[], None]

    def __post_init__(self) -> None:
        Settings.choose(None, **self.options)  # refuse bad settings once, before any data is read

    @property
    def leads(self) -> bool:
        return self.ranks.rank == 0

    @property
    def files(self) -> list[str]:
        return [*RESULT_FILES, *[MATLAB] * self.matlab]

    def say(self, text: str, problem: bool = False) -> None:
        if self.leads and (problem or not self.quiet):
            typer.echo(text, err=problem)

    def run(self, source: Path, folder: Path, label: str = "") -> tuple[Fit | None, bool]:
        """The result, on rank 0, and whether it was fitted now rather than found finished."""
        data = load_shard(source, self.excluded, self.ranks)
        file = find_data(source).resolve()
        with ExitStack() as stack:
            with self.ranks.together():
                earlier = stack.enter_context(self._claim(folder, file)) if self.leads else None
            if self.ranks.share(earlier is not None)[0]:
                self._require_same(earlier, data, folder)
                with self.ranks.together():
                    if earlier is not None:
                        self._finish(earlier, data, folder)
                return earlier, False
            result = self._fit(data, folder, label)
            result.posterior.attrs["data_path"] = str(file)
            with self.ranks.together():
                if self.leads:
                    with replacing(folder, "fit", self.files, self.overwrite, file) as new:
                        result._write(new, report_images(data, file, self.ranks))
                        if self.matlab:
                            write_matlab(result.posterior, data, new)
                        set_aside_rejected(folder, result.posterior)
                    self._finish(result, data, folder)
        return result if self.leads else None, True

    @contextmanager
    def _claim(self, folder: Path, file: Path) -> Iterator[Fit | None]:
        """Hold the folder, and yield the finished fit in it unless that is to be replaced."""
        with locked(folder):
            if (folder / "fit.nc").exists() and not self.overwrite:
                try:
                    earlier = load_fit(folder)
                except InputError as error:
                    raise InputError(f"{error}; use --overwrite to replace it") from None
                yield earlier
                return
            refuse_earlier(folder, "fit", self.files, self.overwrite, file)
            if (folder / CHECKPOINT).is_file():
                raise InputError(f"{folder / CHECKPOINT} is in the way of the checkpoints' folder")
            yield None

    def _require_same(self, earlier: Fit | None, data: Dataset, folder: Path) -> None:
        fingerprint = self.ranks.fingerprint(data.aoi_digests(), data.offset)
        labels = join_coordinates(self.ranks.collect(coordinates(data)))
        with self.ranks.together():
            if earlier is not None:
                settings = Settings.choose(data.priors, **self.options).record()
                if difference := _difference(earlier, fingerprint, labels, settings):
                    raise InputError(
                        f"{folder / 'fit.nc'} already exists, and is a fit {difference}; "
                        "give another --out, or use --overwrite to replace it"
                    )

    def _fit(self, data: Dataset, folder: Path, label: str) -> Fit:
        with progress_bar(self.leads and not self.quiet, label) as show:
            fitter = Fitter(
                data,
                self.device,
                memory=self.memory,
                checkpoint=folder / CHECKPOINT,
                overwrite=self.overwrite,
                sharded=self.ranks.size > 1,
                **self.options,
            )
            if fitter.passes:
                self.say(f"{label}Resuming from the checkpoint at pass {fitter.passes}.")
            if fitter.workload.streamed:
                self.say(f"{label}Streaming in {len(fitter.workload.chunks)} chunks of AOIs.")
            while not fitter.done:
                self.check_interrupt()
                fitter.step()
                show(fitter.loop)
            return fitter.result()

    def _finish(self, result: Fit, data: Dataset, folder: Path) -> None:
        """What a finished fit may still lack."""
        remove_checkpoints(folder / CHECKPOINT)
        if self.matlab and not (folder / MATLAB).exists():
            with replacing(folder, MATLAB, [MATLAB], overwrite=False) as new:
                write_matlab(result.posterior, data, new)


def _difference(
    earlier: Fit, fingerprint: str, labels: dict[str, Any], settings: dict[str, Any]
) -> str | None:
    posterior = earlier.posterior

    def differs(name: str) -> bool:
        if name not in labels or name not in posterior.variables:
            return name in labels or name in posterior.variables
        return not np.array_equal(
            posterior[name].values, labels[name], equal_nan=name in ("time", "lost")
        )

    if not differs("aoi") and differs("mask"):
        return "with other AOIs excluded"
    names = (*COORDINATE_DIMS, "label")
    if posterior.attrs.get("fingerprint") != fingerprint or any(map(differs, names)):
        return "of other data"
    then, now = (
        {**each.pop("priors", {}), **each} for each in (fit_settings(posterior), dict(settings))
    )
    for name in ("model", *now, *then):
        old, new = (each.get(name) for each in (then, now))
        if old != new:
            old, new = ("the default" if value is None else value for value in (old, new))
            values = "" if name == "start" else f" ({old}, not {new})"
            return f"with another {name}{values}"
    return None


def fit_one(job: Job, source: Path, folder: Path) -> None:
    result, fitted = job.run(source, folder)
    if result is None:
        return
    job.say(f"{result._estimates()}\n\n{left_out(result)}\n{effort(result)}")
    if fitted:
        job.say(f"Wrote {', '.join(job.files)} in {folder}")
    else:
        job.say(f"{folder} already holds this fit, so it was skipped; --overwrite fits it again.")
    for doubt in doubts(result):
        job.say(doubt, problem=True)


def left_out(fit: Fit) -> str:
    counts = {
        words: fit.posterior.attrs.get(f"excluded_{name}") for name, words in _LEFT_OUT.items()
    }
    counts["excluded AOI{}"] = int((~fit.posterior["mask"].values).sum())
    found = [f"{n:,} {words.format('s' * int(n != 1))}" for words, n in counts.items() if n]
    return f"Left out: {', '.join(found) or 'nothing'}."


def effort(fit: Fit) -> str:
    attrs = fit.posterior.attrs
    return (
        f"{attrs['images']:,} images, {fit.passes:,} passes, "
        f"{attrs['seconds']:.1f} s with {attrs['backend']}."
    )


def doubts(fit: Fit) -> list[str]:
    return [f"Doubt: {doubt.title} {doubt.advice}" for doubt in fit.doubts]


def truth_table(fit: Fit, data: Dataset) -> str:
    """For a simulation of one channel."""
    assert data.truth is not None
    summary, level = fit.summary(), f"{100 * fit.level:g}%"
    columns = ["estimate", f"{level} lower", f"{level} upper"]
    table = summary.loc[list(GLOBALS)].set_axis(columns, axis=1)
    table.insert(0, "truth", pd.Series({name: data.truth[name].item() for name in GLOBALS}))
    scores = summary["mean"]
    return (
        f"The {describe_model(fit.posterior)}\n"
        f"{table.map(format_number).rename_axis(None).to_string()}\n\n"
        f"Calls against the truth: MCC {scores['mcc']:.3f}, "
        f"precision {scores['precision']:.3f}, recall {scores['recall']:.3f}."
    )
