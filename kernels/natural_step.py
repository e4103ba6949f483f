"""`natural_step`: one natural-gradient step on every image's guide parameters."""

from torch import Tensor

from spotfuse.kernels import arguments
from spotfuse.kernels.compiler import Buffer, Dual, Kernel, Lanes, exp, maximum, minimum
from spotfuse.kernels.guide import BACKGROUND, column_count, spot_columns, spot_count
from spotfuse.kernels.special import Odds

Limits = tuple[float, float, float]  # the longest step, and the lowest and highest value
LOG_MEAN = (0.3, -15.0, 25.0)
LOG_CONCENTRATION = (0.4, -2.5, 18.5)
PRESENCE = (3.0, -30.0, 30.0)
WIDTH = (0.5, -10.0, 10.0)
LONGEST_MOVE = 0.4  # pixels
# Presences and concentrations take half steps, since antithetic pairs do not cancel their noise.
CAUTION = 0.5


@Kernel
def natural_step_kernel(
    guide: Buffer, gradient: Buffer, rate: Buffer, *, side: int, spots: int
) -> None:
    now = [guide.load(column) for column in range(column_count(spots))]

    def move(column: int, scale: Lanes, limits: Limits) -> None:
        longest, lowest, highest = limits
        step = minimum(maximum(gradient.load(column) * scale, -longest), longest)
        guide.store(column, minimum(maximum(now[column] + step, lowest), highest))

    # The Fisher information is about the shape for a log mean, and 1/2 for a log shape.
    def move_gamma(mean: int, shape: int, scale: Lanes) -> None:
        move(mean, scale / (exp(now[shape]) + 1.0), LOG_MEAN)
        move(shape, scale * (2 * CAUTION), LOG_CONCENTRATION)

    def move_betas(means: list[int], column: int, scale: Lanes, limits: Limits) -> None:
        spare = exp(now[column])
        for mean in means:
            odds = Odds(Dual(now[mean]))
            move(mean, scale / ((spare + 2.0) * odds.p * odds.q + 1.0), limits)
        move(column, scale * (spare + 2.0) / spare * (2 * CAUTION / len(means)), LOG_CONCENTRATION)

    move_gamma(*BACKGROUND, rate.at(0))
    position = (4 * LONGEST_MOVE / (side + 1), -6.0, 6.0)
    for spot in map(spot_columns, range(spots)):
        # Dividing by q(m) keeps an unlikely spot improving, so that it can come back.
        presence = Odds(Dual(now[spot.presence]))
        scale = rate.at(0) / presence.p
        move(spot.presence, scale / presence.q * CAUTION, PRESENCE)
        move_gamma(spot.height, spot.height_shape, scale)
        move_betas([spot.width], spot.width_size, scale, WIDTH)
        move_betas([spot.x, spot.y], spot.position_size, scale, position)


def natural_step(
    guide: Tensor, gradient: Tensor, rate: Tensor, side: int, backend: str = "auto"
) -> None:
    """Move `guide` (..., 2 + 8K) up the ELBO's `gradient`, in place.

    The Fisher information is taken as diagonal, and steps are limited in length. A `rate` of 1
    would be Newton's step if the parameters were independent; 1/3 is stable.
    """
    batch = guide.shape[:-1]
    natural_step_kernel(
        arguments.kernel_backend(backend, guide),
        batch.numel(),
        arguments.writable_columns(guide),
        arguments.columns(gradient, batch),
        arguments.on_device("rate", rate, guide).float(),
        side=side,
        spots=spot_count(guide),
    )
