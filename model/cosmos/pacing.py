"""How long cosmos steps, and how hard it tries proposals."""

import math

from torch import Tensor

from spotfuse.model.cosmos.updates import lengthening
from spotfuse.model.interface import Pacing
from spotfuse.model.settings import Settings

USUAL = Pacing(at_full_rate=70, cool_down=110, window=20, elbo_rise=0.02, closing=12)
DIM = USUAL._replace(at_full_rate=140, cool_down=220)
SPARSE = USUAL._replace(at_full_rate=40, cool_down=60, window=10, closing=2)
WHOLE = 6  # passes over every image, before `visits` takes over
# The steps' noise costs the ELBO about 0.07 nats a spot at the sparse pace.
MOST_SPARSE_LAMDA = 0.4
FEWEST_PLACES = 30  # of specific spots; with fewer, the proximity drifts for longer
# The proximity's step is lengthened only once the spots' guides have settled, or it chases their
# start.
SETTLED, MOST_LENGTHENING = 20, 7.0
DIM_LENGTHENING = 3.0  # spots that lengthen it this much are dim
# The gain and the backgrounds move in whole passes alone, so at the start they take longer steps.
WHOLE_RATE = 0.7
# Where spots are sparse, proposals come at these passes alone, and a stray spot's needs these nats.
SPARSE_BARS = {10: 0.5, 30: 3.0}


def skips_images(settings: Settings) -> bool:
    return (settings.model, settings.program, settings.passes) == ("cosmos", "fused", None)


def choose(settings: Settings, held: Tensor, q_lamda: Tensor) -> Pacing:
    """`held` is what `updates.follow` counts."""
    pacing = DIM if lengthening(held, MOST_LENGTHENING) > DIM_LENGTHENING else USUAL
    if not skips_images(settings):
        return pacing
    few = q_lamda[:, 0].max() < math.log(MOST_SPARSE_LAMDA)
    sparse = pacing is USUAL and few and held[1] > FEWEST_PLACES
    return (SPARSE if sparse else pacing)._replace(whole=WHOLE)


def camera_rate(done: int, whole: int) -> float:
    """Of the gain and the backgrounds. After the start it averages the estimates of the
    `whole` passes in a row, so that their noise cancels."""
    if done < WHOLE:
        return WHOLE_RATE
    return 1 / whole if whole else 0.0


def proposal_bar(pacing: Pacing, done: int) -> float | None:
    return SPARSE_BARS.get(done) if pacing.window == SPARSE.window else 0.0
