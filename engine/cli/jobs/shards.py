"""Each rank's run of AOIs, and a view of them all for rank 0's report."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from spotfuse.api.fit import Fit
from spotfuse.data import Dataset
from spotfuse.data.dataset import Index
from spotfuse.errors import InputError
from spotfuse.files import aoi_count, load
from spotfuse.inference.ranks import Ranks


def load_shard(source: Path, excluded: list[int], ranks: Ranks) -> Dataset:
    if ranks.size == 1:
        return load(source).excluding(excluded)
    with ranks.together():
        if (aois := aoi_count(source)) < ranks.size:
            raise InputError(f"{source}: {aois} AOIs cannot be shared among {ranks.size} ranks")
        first, stop = (aois * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
        data = load(source, slice(first, stop))
    shards = ranks.share(data.aoi_numbers)
    with ranks.together():
        elsewhere = np.setdiff1d(np.concatenate(shards), data.aoi_numbers)
        return data.excluding(np.setdiff1d(excluded, elsewhere).astype(int).tolist())


class _Gathered(Dataset):
    """Stands for the whole data set on rank 0, fetching just the images that are asked for.

    It knows the fit's fingerprint, which spares even a lone rank a second checksum.
    """

    def __init__(self, shard: Dataset, first: int, result: Fit, ranks: Ranks) -> None:
        vars(self).update(vars(shard), aoi_numbers=result.posterior["aoi"].values)
        self.shard, self.first, self.ranks = shard, first, ranks
        self.known = result.posterior.attrs["fingerprint"]

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.aoi_numbers), *self.shard.shape[1:]

    def fingerprint(self) -> str:
        return self.known

    def pick(self, aoi: Index, frame: Index, channel: Index) -> tuple[Tensor, Tensor]:
        index = np.stack(np.broadcast_arrays(aoi, frame, channel))
        self.ranks.share(index)
        places, *parts = zip(*self.answer(index), strict=True)
        order = np.concatenate(places).argsort()
        images, xy = (np.concatenate(each)[order] for each in parts)
        return tuple(  # type: ignore[return-value]
            torch.from_numpy(each.reshape(*index.shape[1:], *each.shape[1:]))
            for each in (images, xy)
        )

    def answer(self, index: np.ndarray) -> list[tuple[np.ndarray, ...]]:
        aoi, frame, channel = index.reshape(3, -1)
        held = np.flatnonzero((aoi >= self.first) & (aoi < self.first + self.shard.shape[0]))
        found = self.shard.pick(aoi[held] - self.first, frame[held], channel[held])
        return self.ranks.collect((held, *(each.numpy() for each in found)))


@contextmanager
def whole_view(shard: Dataset, result: Fit, ranks: Ranks) -> Iterator[Dataset]:
    """For rank 0 to read. The other ranks answer its requests until it leaves the block."""
    view = _Gathered(shard, sum(ranks.share(shard.shape[0])[: ranks.rank]), result, ranks)
    while ranks.rank and (index := ranks.share(None)[0]) is not None:
        view.answer(index)
    try:
        yield view
    finally:
        if ranks.rank == 0:
            ranks.share(None)
