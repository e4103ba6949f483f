"""Join the other ranks, when started by torchrun, and take a run of AOIs each."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as distributed
import typer

from spotfuse.data import Dataset
from spotfuse.data.dataset import ImageSource
from spotfuse.errors import InputError
from spotfuse.files import aoi_count, load
from spotfuse.files.loading import find_data, is_netcdf, pick_images
from spotfuse.files.netcdf import reading
from spotfuse.files.torch_archive import check_archive
from spotfuse.inference.device import choose_device
from spotfuse.inference.ranks import Ranks


@contextmanager
def launched(requested: str | None) -> Iterator[tuple[str | None, Ranks]]:
    """Each rank's own card becomes its current one, which is what a fit then judges."""
    if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", "1")) == 1:
        _insist(requested, alone := Ranks(sharded=False))
        yield requested, alone
        return
    backend = "gloo"
    if requested != "cpu" and torch.cuda.is_available():
        cards = torch.cuda.device_count()
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % cards)
        # NCCL refuses two ranks on one card. Results are gathered on the host either way.
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        if local_ranks <= cards and distributed.is_nccl_available():
            backend = "cpu:gloo,cuda:nccl"
    distributed.init_process_group(backend)
    ranks, status = Ranks(sharded=True), 0
    try:
        _insist(requested, ranks)
        yield requested, ranks
    except InputError as error:  # every rank has it, and one says so
        if ranks.rank == 0:
            typer.echo(f"error: {error}", err=True)
        status = 1
    except typer.Exit as stop:
        status = stop.exit_code
    ranks.share(None)  # torchrun would end rank 0 as soon as another had failed
    distributed.destroy_process_group()
    if status:
        raise typer.Exit(status)


def _insist(requested: str | None, ranks: Ranks) -> None:
    if requested == "cuda" and (doubt := choose_device(requested, ranks).doubt):
        raise InputError(f"--cuda cannot be used: {doubt}; use --cpu")


def load_shard(source: Path, excluded: list[int], ranks: Ranks) -> Dataset:
    if ranks.size == 1:
        return load(source).excluding(excluded)
    with ranks.together():
        if (aois := aoi_count(source)) < ranks.size:
            raise InputError(f"{source}: {aois} AOIs cannot be shared among {ranks.size} ranks")
        first, stop = (aois * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
        data = load(source, slice(first, stop))
    if not is_netcdf(file := find_data(source)):
        sums = None
        for turn in range(ranks.size):
            with ranks.together(), reading(file, "data.tpqr"):
                if turn == ranks.rank:
                    sums = check_archive(file, turn, ranks.size, sums)
            sums = ranks.share(sums)[turn]
    shards = ranks.share(data.aoi_numbers)
    with ranks.together():
        elsewhere = np.setdiff1d(np.concatenate(shards), data.aoi_numbers)
        return data.excluding(np.setdiff1d(excluded, elsewhere).astype(int).tolist())


def report_images(shard: Dataset, file: Path, ranks: Ranks) -> ImageSource:
    """All the AOIs, for rank 0's report. With several ranks it reads what it shows from `file`."""
    pick = shard.pick if ranks.size == 1 else partial(pick_images, file)
    return ImageSource(shard.name, shard.side, shard.offset, pick)
