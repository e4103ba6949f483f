"""What the page shows, read when it is first shown."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property, lru_cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from spotfuse.data import Dataset
from spotfuse.errors import InputError
from spotfuse.files.aoi_lists import folder_of, read_rejected, set_rejected
from spotfuse.files.data_file import rows_of
from spotfuse.files.loading import find_data, image_shape, is_netcdf, load
from spotfuse.files.netcdf import open_netcdf
from spotfuse.plots.binding import Binding
from spotfuse.plots.selection import mean_of_finite
from spotfuse.results.diagnostics import compare
from spotfuse.results.posterior import with_level

OTHER_DATA = "these are not the data that were fitted; give the right file with --data"


class Store:
    """`posterior` may still be on disk. `read` gives the data of some rows."""

    def __init__(
        self,
        posterior: xr.Dataset,
        read: Callable[[slice], Dataset],
        positions: np.ndarray | None,
        level: float | None = None,
    ) -> None:
        self.posterior, self._read, self.positions, self._level = posterior, read, positions, level
        self.folder = folder_of(posterior)
        self._unsaved: set[int] = set()  # the rejected AOIs of a fit that has no folder
        self._per_image = {n for n, v in posterior.items() if {"aoi", "frame"} <= set(v.dims)}
        for name in posterior.variables.keys() - self._per_image:
            posterior.variables[name].load()
        posterior.variables["p_specific"].load()
        self.record = lru_cache(16)(self._record)
        self.worker = ThreadPoolExecutor(1)  # for the kinetics, which the page does not wait for
        self.rejected()
        self._refuse_other_data()

    @classmethod
    def of_file(
        cls, posterior: xr.Dataset, path: Path, level: float | None, files: ExitStack
    ) -> "Store":
        """With the data at `path`, which stays open as long as `files` do."""
        path, positions = find_data(path), None
        read = partial(load, path)
        if is_netcdf(path):
            content = files.enter_context(open_netcdf(path, "data"))
            if "position" in content:
                positions = content["position"].transpose("aoi", "channel", "axis").values
            truth = [name for name in content if str(name).startswith("true_")]
            read = partial(rows_of, content.drop_vars(truth))
            shape: tuple = tuple(map(content.sizes.get, posterior["p_specific"].dims))
        else:
            shape = image_shape(path)[:3]
        if shape != posterior["p_specific"].shape:
            raise InputError(f"{path}: {OTHER_DATA}")
        return cls(posterior, read, positions, level)

    def _record(self, row: int) -> tuple[xr.Dataset, Dataset]:
        """The posterior and the data of one AOI."""
        own = self.posterior.isel(aoi=slice(row, row + 1)).load()
        return with_level(own, self._level) if self._level else own, self._read(slice(row, row + 1))

    def _refuse_other_data(self) -> None:
        """By one AOI's chi2, since the fingerprint would read every pixel."""
        own, data = self.record(
            int(np.isfinite(self.posterior["p_specific"].values).sum((1, 2)).argmax())
        )
        same = data.shape == own["chi2"].shape and data.aoi_numbers[0] == own["aoi"].item()
        if same and (usable := np.argwhere(np.isfinite(own["chi2"].values[0]))[:50].T).size:
            squares = compare(own, data, 0, *usable).residual.reshape(usable.shape[1], -1) ** 2
            ratio = mean_of_finite(squares, 1) / own["chi2"].values[0][tuple(usable)]
            same = np.nanmedian(abs(ratio - 1)) < 0.02
        if not same:
            raise InputError(OTHER_DATA)

    def rejected(self) -> set[int]:
        return set(read_rejected(self.folder)) if self.folder else set(self._unsaved)

    def toggle(self, aoi: int) -> None:
        if self.folder:
            set_rejected(self.folder, aoi, aoi not in self.rejected())
        else:
            self._unsaved ^= {aoi}

    @cached_property
    def _evidence(self) -> xr.Dataset:
        """Without its folder, so that rejected AOIs keep their ranks."""
        from spotfuse.kinetics.ranking import VARIABLES

        needed = {"log_odds", "prior_log_odds", "evidence", "switch_evidence", *VARIABLES}
        return self.posterior.drop_vars(self._per_image - needed).drop_encoding().load()

    @cached_property
    def _everything(self) -> Binding:
        return Binding(self._evidence)

    def rates(self) -> str:
        rejected = self.rejected().intersection(self.posterior["aoi"].values.tolist())
        return (Binding(self._evidence, rejected) if rejected else self._everything).rates_html()

    def ranking(self) -> pd.DataFrame:
        return self._everything.ranking.reindex(self.posterior["aoi"].values)
