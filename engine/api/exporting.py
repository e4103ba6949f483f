"""Hand data and results to Tapqir, to scripts written for it, and to spreadsheets."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas
import torch
import xarray

from spotfuse.data import Dataset
from spotfuse.data.dataset import as_fitted
from spotfuse.errors import InputError
from spotfuse.files.atomic import PathLike, atomic_write
from spotfuse.files.fit_file import load_posterior
from spotfuse.files.folders import MATLAB, replacing
from spotfuse.files.loading import DATA_NAMES, find_data, is_netcdf, load
from spotfuse.files.netcdf import netcdf_kind
from spotfuse.files.tables import write_csv
from spotfuse.files.tapqir_data import tapqir_clock, tapqir_order, write_archive, write_tapqir_data
from spotfuse.kernels.blocks import spans
from spotfuse.model.variables import CONCENTRATIONS, GLOBALS
from spotfuse.results import HasPosterior
from spotfuse.results.summary import classification, finite_mean

MAX_MATLAB_BYTES = 2**31  # of one variable in a version 5 MAT file
_NEEDED = ("p_specific", "p_theta", "p_present", "call", "snr", "chi2", "on_target", "mask")
_RESULT_FILES = ("cosmos_params.tpqr", "cosmos_summary.csv", "p_specific.csv")
_ROWS_AT_ONCE = 1 << 19
_ESTIMATES = (*GLOBALS, *CONCENTRATIONS)
_ENDS = {"Mean": "", "LL": "_lower", "UL": "_upper"}
_GLOBALS = ("gain", "proximity", "lamda", "pi")  # in the order of Tapqir's summary
_SCORES = {
    "MCC": "mcc",
    "Recall": "recall",
    "Precision": "precision",
    "TN": "true_negatives",
    "FP": "false_positives",
    "FN": "false_negatives",
    "TP": "true_positives",
}


def export(
    source: HasPosterior | xarray.Dataset | Dataset | PathLike,
    folder: PathLike,
    data: Dataset | PathLike | None = None,
    *,
    matlab: bool = False,
    overwrite: bool = False,
) -> list[Path]:
    """Write a fit or a data set, in memory or on disk, as Tapqir's files. Returns their paths.

    Data gives data.tpqr. A fit gives cosmos_params.tpqr, cosmos_summary.csv, p_specific.csv and,
    with `matlab`, cosmos_params.mat; also data.tpqr, if `data` is given or is still where the fit
    found it. They take the place of an earlier export, all at once or not at all.
    """
    posterior, data = _resolve(source, data)
    folder = Path(folder)
    names = [] if posterior is None else [*_RESULT_FILES]
    if matlab and posterior is None:
        raise InputError("--matlab exports a fit's parameters, and this is only data")
    names += [MATLAB] * matlab
    copy = folder / "data.tpqr"
    if data is None and posterior is not None:
        with suppress(InputError):  # an earlier export may hold the only copy of these pixels
            as_fitted(load(copy), posterior)
            data = copy
    # A Tapqir folder keeps the data.tpqr that was fitted: it holds what a copy would lose.
    in_place = _is_same_file(data, copy)
    names += ["data.tpqr"] * (data is not None and not in_place)
    if posterior is None and in_place:
        raise InputError(f"{data} would replace itself; give another folder")

    kept = copy if in_place or posterior is None else None  # data, and no fit's result
    with replacing(folder, "tapqir", names, overwrite, kept) as new:
        dataset = data if data is None or isinstance(data, Dataset) else load(data)
        if posterior is not None:
            try:
                dataset = None if dataset is None else as_fitted(dataset, posterior)
            except InputError as error:
                raise InputError(f"{error}; give the right file with --data") from None
            if in_place and dataset is not None and (dataset.on_target.int().diff() > 0).any():
                raise InputError(
                    f"{data} does not list its on-target AOIs first; give another folder"
                )
            _write_results(posterior, dataset, new, matlab)
        if dataset is not None and not in_place:
            write_tapqir_data(dataset, new)
    return [folder / name for name in names]


def _resolve(source: Any, data: Any) -> tuple[xarray.Dataset | None, Dataset | Path | None]:
    """The posterior, if there is one, and the data or where it is."""
    places = []
    if isinstance(source, str) or hasattr(source, "__fspath__"):
        path = Path(source)
        path = path / "fit.nc" if (path / "fit.nc").is_file() else find_data(path)
        is_fit = is_netcdf(path) and netcdf_kind(path) == "fit"
        source, places = (load_posterior(path) if is_fit else path), [path.parent]
    if isinstance(source, Dataset | Path):
        if data is not None:
            raise InputError("the source is already data; --data goes with a fit")
        return None, source
    posterior = getattr(source, "posterior", source)
    for name in (*_NEEDED, *(n + end for n in _ESTIMATES for end in _ENDS.values())):
        if name not in posterior:
            raise InputError(f"the fit has no {name}, which Tapqir's files need")
    if data is not None:
        return posterior, data if isinstance(data, Dataset) else find_data(data)
    recorded = Path(posterior.attrs.get("data_path", ""))
    candidates = [place / name for place in places for name in DATA_NAMES]
    if recorded.name:
        candidates = [recorded, *(recorded / name for name in DATA_NAMES), *candidates]
    return posterior, next((path for path in candidates if path.is_file()), None)


def _is_same_file(data: Dataset | Path | None, path: Path) -> bool:
    return isinstance(data, Path) and data.exists() and path.exists() and data.samefile(path)


def write_matlab(posterior: xarray.Dataset, data: Dataset | None, folder: Path) -> None:
    """cosmos_params.mat alone."""
    _save_matlab(_params(posterior, data), folder)


def _params(posterior: xarray.Dataset, data: Dataset | None) -> dict[str, Any]:
    times = posterior["time"].values if "time" in posterior.variables else None
    clock = tapqir_clock(times, None if data is None else data.start_time)
    stamps = {key: value.numpy() for key, value in clock.items() if value is not None}
    return tapqir_params(posterior) | stamps


def _save_matlab(params: dict[str, Any], folder: Path) -> None:
    from scipy.io import savemat

    if 3 * params["height"]["Mean"].nbytes >= MAX_MATLAB_BYTES:
        raise InputError("the fit is past a MAT file's 2 GB per variable; MATLAB can read fit.nc")
    with atomic_write(folder / MATLAB) as temporary:
        savemat(temporary, params)


def _write_results(
    posterior: xarray.Dataset, data: Dataset | None, folder: Path, matlab: bool
) -> None:
    params = _params(posterior, data)
    if matlab:
        _save_matlab(params, folder)
    write_archive(_as_tensors(params), folder / "cosmos_params.tpqr")
    write_csv(tapqir_summary(posterior, params), folder / "cosmos_summary.csv")
    write_csv(_tidy(posterior), folder / "p_specific.csv", index=False)


def _tidy(posterior: xarray.Dataset) -> Iterator[pandas.DataFrame]:
    """One row per image, a run of AOIs at a time."""
    wanted = ("on_target", "time", "p_specific", "log_odds", "call")
    columns = [name for name in wanted if name in posterior.variables]
    table = posterior.reset_coords()[columns]
    aois, *rest = posterior["p_specific"].shape
    for rows in spans(aois, _ROWS_AT_ONCE // int(np.prod(rest))):
        part = table.isel(aoi=rows).to_dataframe(["aoi", "frame", "channel"]).reset_index()
        yield part.astype({"on_target": "int8", "call": "Int8", "channel": "category"})


def tapqir_params(posterior: xarray.Dataset) -> dict[str, Any]:
    """The content of cosmos_params.tpqr, with the on-target AOIs first."""
    on_target = posterior["on_target"].values.astype(bool)
    order = tapqir_order(on_target)

    def read(name: str) -> np.ndarray:
        array = posterior.variables[name]
        array = array.isel(aoi=order, missing_dims="ignore")
        array = array.transpose("spot", "aoi", "frame", "channel", missing_dims="ignore")
        return np.array(array.values, np.float64, order="C")

    params: dict[str, Any] = {
        name: {key: read(name + end) for key, end in _ENDS.items()} for name in _ESTIMATES
    }
    # Tapqir has one gain.
    params["gain"] = {key: np.array(finite_mean(each)) for key, each in params["gain"].items()}
    pi = params["pi"]
    opposite = {"Mean": "Mean", "LL": "UL", "UL": "LL"}
    params["pi"] = {key: np.stack([1 - pi[opposite[key]], pi[key]], -1) for key in pi}
    specific = read("p_specific")
    # Tapqir draws from z_probs, which NaN would stop: an image that was left out keeps the prior.
    bound = np.where(np.isnan(specific), pi["Mean"], specific)
    params |= {
        "m_probs": read("p_present"),
        "theta_probs": read("p_theta"),
        "z_probs": np.stack([1 - bound, bound], -1) * on_target[order, None, None, None],
        "z_map": (specific > 0.5).astype(np.int64),
        "p_specific": specific,
        "chi2": {"values": read("chi2")},
    }
    params["width"] |= {"vmin": 0.5, "vmax": 2.5}
    for axis in "xy":
        params[axis] |= {"vmin": -9, "vmax": 9}
    params["height"] |= _plot_limits(params["height"]["Mean"][params["theta_probs"] > 0.5])
    params["background"] |= _plot_limits(params["background"]["Mean"])
    params["chi2"] |= _plot_limits(params["chi2"]["values"])
    return params


def _plot_limits(values: np.ndarray) -> dict[str, float]:
    values = values[np.isfinite(values)]
    top = float(np.percentile(values, 99)) if values.size else 1.0
    return {"vmin": -0.03 * top, "vmax": 1.3 * top}


def _as_tensors(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_tensors(item) for key, item in value.items()}
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value


def tapqir_summary(posterior: xarray.Dataset, params: dict[str, Any]) -> pandas.DataFrame:
    """The content of cosmos_summary.csv. Masked AOIs enter none of its statistics."""
    level = float(posterior.attrs.get("level", 0.95))
    rows = {name: [params[name][key].tolist() for key in _ENDS] for name in _GLOBALS}
    counted = posterior["on_target"].values.astype(bool) & posterior["mask"].values.astype(bool)
    for channel, snr in enumerate(np.moveaxis(posterior["snr"].values[counted], -1, 0)):
        rows[f"SNR_{channel}"] = [finite_mean(snr), None, None]
    if "label" in posterior:
        calls, labels = (posterior[name].values[counted] for name in ("call", "label"))
        if scores := classification(calls, labels):
            # Tapqir reports an undefined ratio as 0.
            rows |= {
                row: [np.nan_to_num(scores[n]).item(), None, None] for row, n in _SCORES.items()
            }
            rows["p(specific)"] = _call_interval(np.nan_to_num(scores["recall"]), level)
    columns = ["Mean", *(f"{100 * level:g}% {end}" for end in ("LL", "UL"))]
    return pandas.DataFrame(list(rows.values()), list(rows), columns, dtype=object)


def _call_interval(recall: float, level: float) -> list[Any]:
    """Median and narrowest interval of the 0 or 1 calls of the images that are labelled bound."""
    return [float(recall > 0.5), float(recall >= level), float(recall > 1 - level)]
