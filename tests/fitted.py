"""Ready-made fits: Tapqir's stored one, and ideal ones."""

import math
from dataclasses import asdict

import numpy as np
import torch
from scipy.special import logit
from torch.distributions import Beta

from harness.tapqir_fit import (
    REACH,
    SIDE,
    WIDTH_LIMITS,
    tapqir_arrays,
    tapqir_data,
    tapqir_image_guide,
)
from spotfuse.kernels import ImageGuide
from spotfuse.model import Camera, Priors
from spotfuse.results import GlobalFactor, build_posterior, coordinates, summarise_images


def tapqir_factors():
    guide = {name.removeprefix("guide/"): values for name, values in tapqir_arrays().items()}
    return {
        "gain": GlobalFactor(guide["gain_loc"], guide["gain_loc"] * guide["gain_beta"]),
        "proximity": GlobalFactor(
            guide["proximity_loc"], guide["proximity_size"], 0.0, (SIDE + 1) / math.sqrt(12)
        ),
        "pi": GlobalFactor(guide["pi_mean"][:, 1], guide["pi_size"][:, 0], 0.0, 1.0),
        "lamda": GlobalFactor(guide["lamda_loc"], guide["lamda_loc"] * guide["lamda_beta"]),
    }


def tapqir_theta_log_probs(guide):
    """log p(theta | image), (6, 200, 1, 3), over draws of x and y, at the globals' means."""
    pi, lamda, proximity = (
        tapqir_factors()[name].mean.item() for name in ("pi", "lamda", "proximity")
    )
    one = 1 - math.exp(-lamda)
    two = (2 * one - lamda * math.exp(-lamda)) / 2
    presence = torch.tensor([[two, two], [1, one], [one, 1]], dtype=torch.float64)  # (theta, k)
    half = torch.tensor(((REACH / proximity) ** 2 - 1) / 2, dtype=torch.float64)
    share = (torch.stack([guide.x_mean, guide.y_mean]) / REACH + 1) / 2
    size = guide.position_size
    drawn = np.random.default_rng(0).beta(share * size, (1 - share) * size, (20, *share.shape))
    near = Beta(half, half).log_prob(torch.tensor(drawn).clamp(1e-9, 1 - 1e-9)).sum(1)
    on_target = torch.tensor(tapqir_arrays()["on_target"]).double()[:, None, None, None]
    bound = (on_target * pi / 2).log() + near
    prior = torch.cat([(1 - on_target * pi).log().expand_as(bound[..., :1]), bound], -1)
    terms = []
    for pattern in torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]]):
        joint = prior + torch.where(pattern > 0, presence, 1 - presence).log().sum(-1)
        weight = torch.nn.functional.logsigmoid(guide.presence_logit * (2 * pattern - 1))
        terms.append(joint.log_softmax(-1) + weight.sum(-1, keepdim=True))
    return (torch.cat(terms).logsumexp(0) - math.log(len(drawn))).float()


def tapqir_posterior(data=None, *, level=0.95, **attrs):
    """The posterior, optionally of an altered `tapqir_data`. Keywords replace its attributes."""
    data = tapqir_data() if data is None else data
    guide, arrays = tapqir_image_guide(), tapqir_arrays()
    backgrounds = arrays["guide/background_mean_loc"], arrays["guide/background_std_loc"]
    attrs = {"elbo": float(arrays["elbo"]), "elbo_se": float(arrays["elbo_se"])} | attrs
    theta = tapqir_theta_log_probs(guide)
    return _posterior(data, guide, theta, tapqir_factors(), backgrounds, level, attrs)


def ideal_posterior(data, spots=None, **attrs):
    """A posterior that sits at `data.truth`, keeping its first `spots` spots. Any shape will do."""
    truth = data.truth.isel(spot=slice(spots))
    b, m, h, w, x, y, theta = (
        torch.tensor(truth[name].values, dtype=torch.float32)
        for name in ("background", "m", "height", "width", "x", "y", "theta")
    )
    size = torch.full_like(h, 300)
    w = w.clamp(WIDTH_LIMITS[0] + 0.03, WIDTH_LIMITS[1] - 0.03)
    guide = ImageGuide(b, 30 * b, 20 * m - 10, h, size, w, size, x, y, size)
    theta = (20.0 * (theta[..., None] == torch.arange(m.shape[-1] + 1))).log_softmax(-1)
    factors = {name: GlobalFactor(truth[name].values, 1e3) for name in ("gain", "lamda")}
    factors["pi"] = GlobalFactor(truth["pi"].values.clip(1e-4), 1e3, 0.0, 1.0)
    factors["proximity"] = GlobalFactor(truth["proximity"].values, 1e4, 0.0, 4.33)
    backgrounds = b.mean(1).numpy(), np.ones(b[:, 0].shape)
    attrs = {"elbo": -960.0 * b.numel()} | attrs
    return _posterior(data, guide, theta, factors, backgrounds, 0.95, attrs)


def _posterior(data, guide, theta_log_probs, factors, backgrounds, level, attrs):
    """Through the real summaries, but with made-up traces."""
    usable = data.mask[:, None, None].expand(data.shape)
    images = summarise_images(
        data.images,
        data.xy,
        usable,
        guide.pack(data.side, WIDTH_LIMITS).float(),
        theta_log_probs,
        Camera(data.offset, float(factors["gain"].mean)),
        WIDTH_LIMITS,
        level,
    )
    arrays = {name: values.numpy() for name, values in images.items()}
    arrays["prior_log_odds"] = np.broadcast_to(logit(factors["pi"].mean), data.shape)
    for name, values in zip(("background_mean", "background_sd"), backgrounds, strict=True):
        arrays[name] = np.where(data.mask[:, None], values.reshape(len(values), -1), np.nan)
    step = np.arange(0, 301, 5)
    approach = 1 + 0.3 * np.exp(-step / 40)
    traces = {name: np.multiply.outer(approach, factor.mean) for name, factor in factors.items()}
    traces |= {"step": step, "elbo": attrs["elbo"] / usable.numel() * approach**0.1}
    usual = {
        "images": int(usable.sum()),
        "passes": 300,
        "converged": True,
        "settings": {"priors": asdict(Priors()), "spots": guide.height_mean.shape[-1]},
        "fingerprint": data.fingerprint(),
    }
    return build_posterior(
        arrays,
        factors,
        coords=coordinates(data),
        traces=traces,
        attrs=usual | attrs,
        level=level,
    )
