from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from spotfuse import Dataset, InputError, Offset, load, simulate
from spotfuse.data import camera_offset, check_offset, screen, screening

REAL = Path(__file__).parents[4] / "shared/data/real/data.tpqr"
CAMERAS = pytest.mark.parametrize(
    ("gain", "background"), [(7, 150), (1, 10), (5, 10), (1, 5000), (200, 400), (200, 5000)]
)
OFFSETS = pytest.mark.parametrize("offset", [90, camera_offset()], ids=["constant", "camera"])


def left_out(images, offset):
    """Which pixels the screen sank, and which images it found blank."""
    tensor = torch.from_numpy(images.copy())
    result = screen(tensor, offset)
    np.testing.assert_array_equal(tensor.numpy(), images)
    after = result.images.numpy()
    changed = after != images
    assert (after[changed] <= offset.lowest).all()
    assert (result.images is tensor) == (not changed.any())
    usable = result.usable.numpy()
    changed &= usable[..., None, None]
    counted = sum(result.counts[name] for name in ("stuck", "saturated", "extreme"))
    np.testing.assert_array_equal(counted, changed.sum((1, 2, 3, 4)))
    return changed, ~usable


def assert_finds(images, offset, where, value):
    images, expected = images.copy(), np.zeros(images.shape, bool)
    images[where], expected[where] = value, True
    pixels, blank = left_out(images, offset)
    np.testing.assert_array_equal(np.argwhere(pixels), np.argwhere(expected))
    assert not blank.any()


@CAMERAS
@OFFSETS
@pytest.mark.parametrize(("aois", "frames"), [(1, 600), (600, 1), (60, 10)])
def test_clean_data_is_left_alone(gain, background, offset, aois, frames):
    rng = np.random.default_rng(0)
    data = simulate(
        *(aois, 0, frames),
        height=rng.choice([500, 3000, 20000, 100000], (aois, frames, 1)),
        width=rng.choice([0.75, 0.75, 1.4, 2.25], (aois, frames, 1)),
        **{"gain": gain, "background": background, "offset": offset, "pi": 0.6, "lamda": 1},
    )
    pixels, blank = left_out(data.images.numpy(), data.offset)
    assert not pixels.any() and not blank.any()


@pytest.mark.parametrize("side", [5, 14, 31])
@pytest.mark.parametrize("width", [0.75, 2.25])
@pytest.mark.parametrize("rounded", [False, True])
def test_noise_free_spots_are_left_alone_wherever_they_lie(side, width, rounded):
    x, y = np.random.default_rng(0).uniform(-1.5, side + 0.5, (2, 200, 1, 1, 1, 1))
    grid = np.arange(side)
    spots = 30000 * np.exp(-((grid - x) ** 2 + (grid[:, None] - y) ** 2) / (2 * width**2))
    images = (100 + spots).repeat(20, 1).astype(np.float32)
    pixels, _ = left_out(images.round() if rounded else images, Offset([90]))
    assert not pixels.any()


@CAMERAS
@OFFSETS
def test_each_kind_of_bad_pixel_is_found(gain, background, offset):
    data = simulate(2, 1, 40, 2, gain=gain, background=background, offset=offset)
    images, sd = data.images.numpy(), np.sqrt(gain * background)
    for row, column in ((6, 7), (0, 4), (13, 13)):
        for value in (65535, data.offset.lowest + 1, data.offset.mean + background + 3 * sd):
            assert_finds(images, data.offset, np.s_[1, :, 1, row, column], value)
        assert_finds(images, data.offset, np.s_[0, 7, 0, row, column], 65535)
    for ray in (np.s_[6, 7], np.s_[0, 4], np.s_[3, 2:7], ([2, 3, 4], [5, 6, 7])):
        assert_finds(images, data.offset, (0, 7, 0, *ray), 50000)
    # A 2 x 2 ray differs from the narrowest spot only in dark neighbours, so it must be brighter.
    assert_finds(images.astype("int32"), data.offset, np.s_[0, 7, 0, 9:11, 9:11], 50000 + 200 * sd)


@pytest.mark.parametrize(
    ("where", "value"),
    [
        (np.s_[0, 3, 0, 6, 6], 2500),
        (np.s_[0, 3, 0, 0, 0], 20000),
        (np.s_[0, 3, 0, 6, 6], 91),
        (np.s_[0, :, 0, :, 9], 100),
        (np.s_[0, :, 0, 2, 2], np.random.default_rng(0).normal(600, 40, 80).round()),
        (np.s_[0, np.arange(80), 0, 2, np.arange(80) // 40], 400),
    ],
    ids=["weak ray", "corner ray", "dropout", "dead column", "noisy hot", "stuck under drift"],
)
@pytest.mark.parametrize("dtype", ["uint16", "int16", "int32", "float32"])
def test_milder_faults_are_found(where, value, dtype):
    data = simulate(1, 1, 80)
    assert_finds(data.images.numpy().astype(dtype), data.offset, where, value)


def test_a_single_image_is_screened():
    data = simulate(1, 0, 1, pi=1)
    assert_finds(data.images.numpy(), data.offset, np.s_[0, 0, 0, 2, 3], 9000)


def test_a_dead_pixel_is_counted_and_spares_the_bright_spot_around_it():
    data = simulate(1, 0, 30, pi=1, height=100000, width=0.75)
    data.images.numpy()[..., 6, 6] = 0
    result = screen(data.images, data.offset)
    assert result.images is data.images and result.usable.all()
    assert result.counts["below_offset"].tolist() == [30]


def test_a_dead_pixel_is_sunk_below_the_extra_bin_that_tapqir_gives_it():
    images = simulate(1, 0, 30).images.numpy()
    assert_finds(images, Offset([-1, 90], [1e-6, 1]), np.s_[..., 6, 6], 0)


def test_a_12_bit_camera_saturates_at_4095():
    data = simulate(1, 0, 30, pi=0.5, height=80000)
    images = data.images.numpy()
    assert_finds(images, data.offset, images >= 4095, 4095)


@pytest.mark.parametrize(("bits", "shift"), [(12, 16), (14, 4), (10, 64)])
def test_bits_at_the_upper_end_saturate_even_once(bits, shift):
    images = simulate(1, 0, 30, pi=0.5, gain=2, height=20 * 2**bits).images.numpy()
    top, offset = 2**bits - 1, Offset([90 * shift])
    assert_finds(images.clip(0, top) * np.uint16(shift), offset, images >= top, top * shift)
    once = images.clip(0, top) if images.max() < top else (images * (top / images.max())).round()
    found = screen(torch.from_numpy(once.astype("uint16") * np.uint16(shift)), Offset([0])).counts
    assert found["saturated"].sum() == (once == top).sum() > 0


@pytest.mark.parametrize(("top", "dtype"), [(3995, "uint16"), (4095, "float32"), (32760, "int16")])
def test_a_pile_at_any_level_is_saturation(top, dtype):
    data = simulate(2, 0, 30, pi=0.5, height=14 * top)
    images = data.images.numpy().clip(0, top).astype(dtype)
    assert_finds(images, data.offset, images == top, top)
    assert screen(torch.from_numpy(images), data.offset).counts["extreme"].sum() == 0


def test_a_repeated_frame_is_no_pile():
    data = simulate(4, 0, 10, pi=1, height=50000)
    assert (
        not screen(data.images.float().repeat(1, 8, 1, 1, 1), data.offset).counts["saturated"].any()
    )


@CAMERAS
@pytest.mark.parametrize("width", [0.5, 0.6])
def test_narrow_spots_keep_their_peaks(gain, background, width):
    height = np.random.default_rng(0).choice([1000, 3000, 20000, 60000], (4, 200, 1))
    camera = {"gain": gain, "background": background}
    data = simulate(4, 0, 200, height=height, width=width, pi=0.6, lamda=0.5, **camera)
    assert not left_out(data.images.numpy(), data.offset)[0].any()


@pytest.mark.parametrize("factor", [1 / 65535, 1 / 4095, 0.013, 0.5, 16, 60])
@OFFSETS
def test_scaled_pixels_get_the_same_answer(factor, offset):
    height = np.where(np.arange(4) == 3, 80000, 3000)[:, None, None]
    data = simulate(4, 0, 40, offset=offset, height=height, pi=0.5)
    images, offset = data.images.numpy().clip(0, 4095).astype("float32"), data.offset
    images[0, :, 0, 2, 2], images[1, 3, 0, 5, 5], images[2, 0] = 300, 3500, 0
    images[1, 4, 0, 5, 5] = offset.lowest + 1
    images[2, 1] = np.random.default_rng(0).normal(offset.mean, 2, (14, 14)).round()
    scaled = Offset(offset.values * factor, offset.weights)
    pixels, blank = left_out(images, offset)
    assert pixels.sum((1, 2, 3, 4)).tolist() == [40, 2, 0, (images[3] == 4095).sum()]
    assert np.argwhere(blank).tolist() == [[2, 0, 0], [2, 1, 0]]
    found = left_out((images * np.float64(factor)).astype("float32"), scaled)
    np.testing.assert_equal(found, (pixels, blank))


@CAMERAS
@pytest.mark.parametrize("offset", [Offset([90]), camera_offset()], ids=["constant", "camera"])
def test_blank_frames_are_found_and_do_not_blame_the_offset(gain, background, offset):
    images = simulate(2, 1, 30, gain=gain, background=background, offset=offset).images.numpy()
    rng = np.random.default_rng(0)
    images[:, 0:4], images[:, 9], images[:, 11] = 0, 1234, 65535
    images[:, 20:23] = rng.choice(offset.values, images[:, 20:23].shape, p=offset.weights)
    images[:, 25] = rng.normal(offset.mean, 4, images[:, 25].shape).round()
    images[0, :, 0, 3, 3] = 30000  # a hot pixel shows in blank frames too
    pixels, blank = left_out(images, offset)
    expected = np.isin(np.arange(30), [0, 1, 2, 3, 9, 11, 20, 21, 22, 25])
    np.testing.assert_array_equal(blank[..., 0], np.tile(expected, (3, 1)))
    assert pixels.sum() == pixels[0, :, 0, 3, 3].sum() == 20
    check_offset(screen(torch.from_numpy(images), offset).counts)


def test_a_wrong_offset_is_refused_at_five_percent():
    images = simulate(2, 2, 30).images
    for share in (0.06, 0.3, 0.6, 1):
        counts = screen(images, Offset([np.quantile(images.numpy(), share)])).counts
        with pytest.raises(InputError, match="offset is too high"):
            check_offset(counts)
    check_offset(screen(images, Offset([np.quantile(images.numpy(), 0.04)])).counts)
    with pytest.raises(InputError, match="every image is blank"):
        check_offset(screen(torch.zeros_like(images), Offset([90])).counts)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 40), st.integers(1, 2), st.integers(5, 18), st.integers(0, 99))
def test_an_aoi_depends_on_neither_neighbours_nor_blocks_nor_threads(frames, channels, side, seed):
    data = simulate(3, 1, frames, channels, side, offset=camera_offset(), seed=seed)
    images, rng = data.images.numpy(), np.random.default_rng(seed)
    images.flat[rng.integers(images.size, size=30)] = rng.choice([0, 89, 900, 9000, 65535], 30)
    images[1, :, 0, 2, 2], images[2, 0] = 500, 0
    whole = screen(data.images, data.offset)
    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(screening, "block_pixels", lambda device: 700)
        torch.set_num_threads(threads % 2 + 1)
        try:
            parts = [screen(data.images[rows], data.offset) for rows in (slice(1), slice(1, 4))]
        finally:
            torch.set_num_threads(threads)
    np.testing.assert_array_equal(whole.images, np.concatenate([part.images for part in parts]))
    assert torch.equal(whole.usable, torch.cat([part.usable for part in parts]))
    for name, count in whole.counts.items():
        assert torch.equal(count, torch.cat([part.counts[name] for part in parts]))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_simulates_and_screens_like_a_cpu():
    data = simulate(3, 1, 40, offset=camera_offset(), kon=0.1, koff=0.2, device="cuda")
    images = data.images.cpu().numpy().copy()
    assert images.mean() == pytest.approx(258, abs=4)
    images[0, :, 0, 2, 2], images[1, 3, 0, 5, 5], images[2, 0] = 500, 65535, 0
    images[3, 3, 0, 5, 5], images[3, 4, 0, 5, 5] = 9000, 89
    cpu, gpu = (screen(torch.from_numpy(images).to(to), data.offset) for to in ("cpu", "cuda"))
    np.testing.assert_array_equal(cpu.images, gpu.images.cpu())
    assert torch.equal(cpu.usable, gpu.usable.cpu())
    moved = Dataset(data.images.cpu(), data.xy, data.on_target, data.offset)
    assert data.fingerprint() == moved.fingerprint()


@pytest.mark.skipif(not REAL.exists(), reason="needs the real data")
def test_real_emccd_data_is_left_alone_and_its_faults_are_found():
    data = load(REAL)
    result = screen(data.images, data.offset)
    assert result.images is data.images and result.usable.all()
    assert result.counts["below_offset"].sum() == 5
    images = data.images.numpy().astype(np.uint16)
    assert_finds(images, data.offset, np.s_[0, :, 0, 3, 3], 2500)
    assert_finds(images, data.offset, np.s_[:, 5, 0, 3, 3], 30000)
