"""The explanations of an image that `image_evidence` weighs, and the numbers that define them."""

from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

# The share of the exposure for which the target is bound: none, under half, over half, or all.
NONE, BRIEF, MOSTLY, FULL = SHARES = range(4)
PARTIAL = {BRIEF: (0.25, 1 / 3), MOSTLY: (0.75, 1 / 27)}  # a uniform share's mean, and squared cv
# A nonspecific spot lies in one of GRID x GRID cells about the target, row by row, or is absent.
GRID = 9
CELLS = GRID * GRID
CELL_BLUR = 0.4  # in cells: Gaussians this wide add up to a flat density within 9%
# In the nine cells about the target it takes the specific spot's height prior, or at this cost in
# nats its own. Otherwise a molecule of unusual brightness would seem nonspecific in every frame.
UNLIKE = 2.0
FLOOR = 1e-20  # of an explanation's likelihood, relative to the best
# No real spot is Gaussian to better than its amplitude over this, however many photons it has.
HIGHEST_SNR = 25.0
FREEDOM = 0.3  # sd of the nearest other spot about its fit: in its height's log, and in widths
# The variance at the target takes in a spot's shot noise: at least this share of a usual spot's,
# and this share of the light that is there. They match each likelihood's ratio to third order.
GAMMA_SHOT, POISSON_SHOT = (2 / 3, 1.0), (5 / 9, 5 / 9)
HEAVIEST = 1.3  # a pixel's weight over that at the target, where pixels differ in their noise
NEAR = 4.0  # jitters within which a fitted spot moves the point that positions are expanded about


class Parameters(NamedTuple, Generic[T]):
    """Of one image. Heights and the background are in counts, and lengths in pixels."""

    gain: T
    background_mean: T
    background_sd: T
    x: T  # the target's true column and row
    y: T
    jitter: T  # sd of a specific spot about that
    width: T
    cell: T  # a cell's side
    height_mean: T  # of the specific spot's Gamma, for a whole exposure
    height_shape: T
    nonspecific_mean: T
    nonspecific_shape: T


class Measurement(NamedTuple, Generic[T]):
    """What the image says of a spot that is alone near the target, before any prior."""

    height: T
    height_variance: T
    x: T  # less the target's
    y: T
    position_variance: T
    log_width: T  # less the log of the width that was given
    log_width_variance: T
    nonspecific_height: T  # the mean over the cells, by their likelihoods
    nonspecific_square: T  # likewise, less the measurement's variance
