"""The kinetics that the report and the viewer show. They load late, so that a page opens sooner."""

from collections.abc import Iterable
from functools import cached_property
from html import escape

import numpy as np
import pandas as pd
import xarray as xr

from spotfuse.errors import InputError
from spotfuse.plots.selection import describe_record
from spotfuse.style import LINE_COLOURS


class Binding:
    """`channels` holds each one's rates, by its position, and `refusals` why any has none."""

    def __init__(self, posterior: xr.Dataset, exclude: Iterable[int] = ()) -> None:
        from spotfuse.kinetics.records import read_records
        from spotfuse.kinetics.two_state import Rates

        self.posterior, self.channels, self.refusals = posterior, {}, []
        for channel in range(min(posterior.sizes["channel"], len(LINE_COLOURS))):
            try:
                [records] = read_records(posterior, channel, None, exclude=exclude)
                self.channels[channel] = Rates(records)
            except InputError as error:
                self.refusals.append(f"No rates: {error}.")

    def rates_html(self) -> str:
        from spotfuse.kinetics.listing import Listing

        level, parts = self.posterior.attrs["level"], []
        for channel, rates in self.channels.items():
            name = describe_record(self.posterior, None, channel)
            title = f"{name + ': r' if name else 'R'}ates, with {100 * level:g}% intervals"
            parts.append(Listing.of(title, rates.table(level)).html())
        return "".join(parts + [f"<p>{escape(text)}</p>" for text in self.refusals])

    @cached_property
    def ranking(self) -> pd.DataFrame:
        """Each target's worst channel, the worst target first."""
        from spotfuse.kinetics.ranking import rank

        tables = [rank(self.posterior, r).assign(channel=c) for c, r in self.channels.items()]
        if not tables:
            return pd.DataFrame({"score": np.empty(0), "fault": "", "events": 0, "counted": True})
        joined = pd.concat(tables).sort_values("score", ascending=False, kind="stable")
        return joined[~joined.index.duplicated()]
