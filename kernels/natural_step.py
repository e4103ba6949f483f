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
# Of a spot's height and width. It is 0.7 where the background's noise rules, and 0 with none.
CORRELATION = 0.5


@Kernel
def natural_step_kernel(
    guide: Buffer, gradient: Buffer, rate: Buffer, *, side: int, spots: int
) -> None:
    now = [guide.load(column) for column in range(column_count(spots))]

    def move(column: int, step: Lanes, limits: Limits) -> None:
        longest, lowest, highest = limits
        step = minimum(maximum(step, -longest), longest)
        guide.store(column, minimum(maximum(now[column] + step, lowest), highest))

    def information(mean: int, size: int) -> Lanes:
        """In a Beta's logit. It is about the shape for a log mean, and 1/2 for a log shape."""
        odds = Odds(Dual(now[mean]))
        return (exp(now[size]) + 2.0) * odds.p * odds.q + 1.0

    def move_concentration(column: int, scale: Lanes) -> None:
        move(column, gradient.load(column) * scale * (2 * CAUTION), LOG_CONCENTRATION)

    mean, shape = BACKGROUND
    move(mean, gradient.load(mean) * rate.at(0) / (exp(now[shape]) + 1.0), LOG_MEAN)
    move_concentration(shape, rate.at(0))
    position = (4 * LONGEST_MOVE / (side + 1), -6.0, 6.0)
    for spot in map(spot_columns, range(spots)):
        # Dividing by q(m) keeps an unlikely spot improving, so that it can come back.
        presence = Odds(Dual(now[spot.presence]))
        scale = rate.at(0) / presence.p
        move(spot.presence, gradient.load(spot.presence) * scale / presence.q * CAUTION, PRESENCE)
        for mean in (spot.x, spot.y):
            move(
                mean, gradient.load(mean) * scale / information(mean, spot.position_size), position
            )

        height_sd = 1.0 / (exp(now[spot.height_shape]) + 1.0).sqrt()
        width_sd = 1.0 / information(spot.width, spot.width_size).sqrt()
        up, out = gradient.load(spot.height) * height_sd, gradient.load(spot.width) * width_sd
        joint = scale * (1 / (1 - CORRELATION**2))
        move(spot.height, (up + out * CORRELATION) * height_sd * joint, LOG_MEAN)
        move(spot.width, (out + up * CORRELATION) * width_sd * joint, WIDTH)

        move_concentration(spot.height_shape, scale)
        for column, draws in ((spot.width_size, 1), (spot.position_size, 2)):
            move_concentration(column, scale * (2.0 / exp(now[column]) + 1.0) * (1 / draws))


def natural_step(
    guide: Tensor, gradient: Tensor, rate: Tensor, side: int, backend: str = "auto"
) -> None:
    """Move `guide` (..., 2 + 8K) up the ELBO's `gradient`, in place.

    The Fisher information is taken as diagonal, but for each spot's height and width, and steps are
    limited in length. A `rate` of 1 would be Newton's step if that were exact; 1/3 is stable.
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
