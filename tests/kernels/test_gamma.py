"""The counter-based noise, and the Gamma draws made from it."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy import special, stats

from spotfuse.kernels import choose_backend, keyed_gamma
from spotfuse.kernels.compiler import Dual, Kernel
from spotfuse.kernels.gamma import reference
from spotfuse.kernels.gamma.maths import GammaDraw, beta_draw
from spotfuse.kernels.gamma.noise import BOOSTS, gamma_noise, threefry

SHAPES = [0.05, 0.3, 1.0, 4.0, 20.0, 1e3, 1e6, 1e8]
ONES = 0xFFFFFFFF
DRAWS = 400_000


def as_words(values, device):
    return torch.from_numpy(np.asarray(values).astype(np.uint32).view(np.int32).copy()).to(device)


def draw(shape, device="cpu", key=(1, 0), number=0, count=DRAWS, **options):
    """Logs of draws with mean 1, and their slopes in the log of the shape."""
    shapes = torch.full((count,), shape, dtype=torch.float64, device=device, requires_grad=True)
    logs = keyed_gamma(shapes, torch.tensor(key).to(device), number, **options)
    (slopes,) = torch.autograd.grad(logs.sum(), shapes)
    return logs.detach().cpu().numpy(), shape * slopes.cpu().numpy()


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [  # Random123's known answers for threefry2x32 with 20 rounds
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((ONES, ONES), (ONES, ONES), (0x1CB996FC, 0xBB002BE7)),
        ((0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_threefry_gives_the_published_answers(counter, key, expected):
    words = reference.threefry(tuple(torch.tensor(key)), *torch.tensor(counter), rounds=20)
    assert tuple(map(int, words)) == expected


@Kernel
def threefry_kernel(words, halves):
    mixed = threefry((words.load(0), words.load(1)), words.load(2), words.load(3))
    for row, half in enumerate(part for word in mixed for part in (word >> 16, word & 0xFFFF)):
        halves.store(row, half.to("float"))


def test_the_kernels_words_are_the_references(device):
    words = np.random.default_rng(0).integers(2**32, size=(4, 1000))
    words[:, :16] = np.transpose([*itertools.product([0, ONES], repeat=4)])
    halves = torch.empty(4, 1000, device=device)
    threefry_kernel(choose_backend(device), 1000, as_words(words, device), halves)
    halves, words = halves.cpu().long(), torch.from_numpy(words)
    expected = reference.threefry(tuple(words[:2]), *words[2:])
    assert torch.equal(halves[::2] << 16 | halves[1::2], torch.stack(expected))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("key", [(1, 0), (ONES, 7)])
def test_the_kernels_draws_are_the_references(device, shape, key):
    options = {"key": key, "number": 1003, "count": 2000}
    drawn, expected = draw(shape, device, **options), draw(shape, backend="reference", **options)
    np.testing.assert_allclose(drawn, expected, rtol=1e-4, atol=1e-4 / math.sqrt(shape))


@pytest.mark.parametrize("shape", SHAPES)
def test_draws_are_gamma_distributed_with_unbiased_gradients(device, shape):
    logs, slopes = draw(shape, device, key=(1, SHAPES.index(shape)))
    # The method's own distance is under 1e-3, and chance adds under 1.95 / sqrt(n) at p = 0.001.
    levels = special.gammainc(shape, shape * np.exp(logs))
    assert stats.kstest(levels, "uniform").statistic < 1e-3 + 1.95 / math.sqrt(DRAWS)
    # Slopes in log(shape) of E log v = digamma(a) - log a, E v = 1 and E (v - 1)^2 = 1 / a.
    values = np.exp(logs)
    for estimates, expected in [
        (slopes, shape * special.polygamma(1, shape) - 1),
        (values * slopes, 0.0),
        (2 * np.expm1(logs) * values * slopes, -1 / shape),
    ]:
        assert estimates.mean() == pytest.approx(expected, abs=4 * stats.sem(estimates))


def test_streams_are_independent_but_for_antithetic_pairs():
    first = draw(1e4)[0]
    others = [draw(1e4, key=(2, 0))[0], draw(1e4, key=(1, 2))[0], draw(1e4, number=1)[0]]
    for other in (*others, np.roll(first, 1)):
        for power in (1, 2):
            assert abs(np.corrcoef(first**power, other**power)[0, 1]) < 4 / math.sqrt(DRAWS)
    assert np.corrcoef(first, draw(1e4, key=(1, 1))[0])[0, 1] < -0.999


@Kernel
def chosen_words_kernel(words, log_shape, results):
    drawn = [words.load(i) for i in range(2 + BOOSTS)]
    noise, opposite = (gamma_noise(drawn, mirror) for mirror in (0, ONES))
    location, shape = Dual.input(0, log_shape.load() * 0.0), Dual.input(1, log_shape.load())
    gamma = GammaDraw(location, shape, noise)
    beta = beta_draw(location - 6.0, shape, [noise, opposite])
    outputs = [noise.normal, *noise.log_uniforms]
    for dual in (gamma.log_value, gamma.log_density, beta.logit, beta.log_density):
        outputs += [dual.value, *dual.partials.values()]
    for row, output in enumerate(outputs):
        results.store(row, output)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_generators_extreme_words_give_finite_draws(device, shape):
    words = as_words(np.transpose([*itertools.product([0, 1 << 31, ONES], repeat=6)]), device)
    count = words.shape[1]
    results = torch.full((17, count), math.nan, device=device)
    log_shape = torch.full((count,), math.log(shape), device=device)
    chosen_words_kernel(choose_backend(device), count, words, log_shape, results)
    assert results.isfinite().all()
    assert results[0].abs().max().item() == pytest.approx(math.sqrt(48 * math.log(2)), rel=1e-4)
    assert results[1:5].min().item() == pytest.approx(-24 * math.log(2), rel=1e-5)
    assert results[1:5].max() <= 0
