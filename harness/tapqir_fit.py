"""Tapqir's stored fit (3 + 3 AOIs x 200 frames), and how ours compares with it."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.scores import GLOBALS, elbo_per_image
from spotfuse import Fitter
from spotfuse.data import Dataset
from spotfuse.kernels import ImageGuide, Offset, image_elbo

SIDE, REACH, WIDTH_LIMITS = 14, 7.5, (0.75, 2.25)


@cache
def tapqir_arrays():
    with np.load(Path(__file__).with_suffix(".npz")) as file:
        return dict(file)


def tapqir_data(**changes):
    """The data set, labelled on target. Keywords replace arguments of `Dataset`."""
    arrays = tapqir_arrays()
    labels = np.full((6, 200, 1), -1, np.int8)
    labels[:3, :, 0] = arrays["true_z"]
    arguments = {name: arrays[name].copy() for name in ("images", "xy", "on_target")}
    offset = Offset(arrays["offset_samples"], arrays["offset_weights"])
    return Dataset(**arguments | {"offset": offset, "labels": labels} | changes)


def tapqir_image_guide():
    """The per-image guide in natural units, in float64."""

    def read(name):
        values = torch.tensor(tapqir_arrays()[f"guide/{name}"])
        return values.movedim(0, -1) if values.ndim == 4 else values

    return ImageGuide(
        read("b_loc"),
        read("b_loc") * read("b_beta"),
        read("m_probs").logit(eps=1e-12),
        read("h_loc"),
        read("h_loc") * read("h_beta"),
        *map(read, ("w_mean", "w_size", "x_mean", "y_mean", "size")),
    )


def tapqir_guide():
    """The packed float32 guide, (6, 200, 1, 18)."""
    return tapqir_image_guide().pack(SIDE, WIDTH_LIMITS).float()


def against_tapqir(device: str | torch.device, seed: int, draws: int = 64) -> dict[str, float]:
    """Our fit of the data set that Tapqir fitted, beside its fit."""
    data, theirs = tapqir_data(), tapqir_arrays()
    fitter = Fitter(data, device, seed, model="cosmos")
    while not fitter.done:
        fitter.step()
    fit = fitter.result()
    ours = {
        name: torch.tensor(fit.posterior[name].values, dtype=torch.float32)
        for name in (*GLOBALS, "background_mean", "background_sd")
    }

    def elbos(guide: torch.Tensor, mean: Any, sd: Any) -> torch.Tensor:
        """Each image's ELBO under our globals, with that fit's own background for its AOI."""
        total = 0.0
        for step in range(draws):
            total += image_elbo(
                data.images,
                data.xy.float(),
                guide,
                data.offset,
                **{name: ours[name] for name in GLOBALS},
                background_mean=torch.as_tensor(mean).float().view(-1, 1, 1),
                background_sd=torch.as_tensor(sd).float().view(-1, 1, 1),
                on_target=data.on_target[:, None, None],
                key=torch.tensor([seed + 1, step]),
            ).double()
        return total / draws

    guide = fitter.workload.chunks[0].state["q_images"].cpu()
    lead = elbos(
        tapqir_guide(), theirs["guide/background_mean_loc"], theirs["guide/background_std_loc"]
    ) - elbos(guide, ours["background_mean"], ours["background_sd"])
    agree = fit.posterior["call"].values[..., 0] == (theirs["p_specific"] > 0.5)
    return {
        "elbo": elbo_per_image(fit),
        "calls": float(agree[theirs["on_target"]].mean()),
        "beaten": float((lead > 2).double().mean()),
        "ahead": float((lead < -2).double().mean()),
    }
