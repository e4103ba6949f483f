"""What the ranks of the sharding tests run. A child process must be able to import it."""

import os
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as distributed
from jobs import command

from spotfuse import Fitter, fit, simulate
from spotfuse.cli.jobs import shards


def six_aois():
    return simulate(4, 2, 200, seed=3)


def first_gradients(data, **options):
    """The ELBO's gradients in a fit's first step: the globals' summed, and these AOIs' own."""
    fitter, found = Fitter(data, "cpu", **options), {}
    objective, shared = fitter.model.compact, fitter.model.globals
    gradients, step = objective.gradients, shared.step

    def keep_local(*arguments):
        elbo, by_name = gradients(*arguments)
        found.update({name: by_name[name].clone() for name in ("q_aois", "q_images")})
        return elbo, by_name

    def keep_shared(gradient):
        found.update(shared.split(gradient.clone()))
        return step(gradient)

    objective.gradients, shared.step = keep_local, keep_shared
    fitter.step()
    return found


def fit_shard(bounds, model):
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    shard = six_aois().select(slice(*bounds[rank : rank + 2]))
    torch.save(first_gradients(shard, model=model, sharded=True), f"gradients{rank}.pt")
    fit(shard, "cpu", model=model, sharded=True).save(f"fit{rank}")
    distributed.destroy_process_group()


def read_rows(line):
    """Run a command, and note the AOIs that it loads."""
    load, rows = shards.load, []

    def noting(*arguments):
        data = load(*arguments)
        rows.append(data.aoi_numbers.tolist())
        return data

    with mock.patch.object(shards, "load", noting):
        status = command(line)
    Path(f"rows{os.environ['RANK']}.txt").write_text(str(rows))
    return status
