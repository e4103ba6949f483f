"""Each rank's run of AOIs, and a view of them all for rank 0's report."""

from functools import partial
from pathlib import Path

import numpy as np

from spotfuse.data import Dataset
from spotfuse.data.dataset import ImageSource
from spotfuse.errors import InputError
from spotfuse.files import aoi_count, load
from spotfuse.files.loading import pick_images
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


def report_images(shard: Dataset, file: Path, ranks: Ranks) -> ImageSource:
    """All the AOIs, for rank 0's report. With several ranks it reads what it shows from `file`."""
    pick = shard.pick if ranks.size == 1 else partial(pick_images, file)
    return ImageSource(shard.name, shard.side, shard.offset, pick)
