"""What is on the slide and how it is filmed."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Scene:
    size: int = 256
    frames: int = 400
    targets: int = 70
    controls: int = 20
    spacing: float = 9.0  # least distance between targets, in pixels
    photons: float = 450.0  # of one dye in one frame, at the field's centre
    background: float = 40.0  # photons per pixel there
    corner_light: float = 0.4  # the illumination at a corner, over the centre's
    width: float = 1.25  # sd of the point spread function, which each pixel integrates
    molecule_cv: float = 0.2  # brightness, from one binding to the next
    flicker_cv: float = 0.15  # and from one frame to the next
    kon: tuple[float, ...] = (0.02,)  # for each dye
    koff: tuple[float, ...] = (0.1,)
    recruitment: float = 1.0  # multiplies the second dye's kon while the first is bound
    bleed: tuple[tuple[float, ...], ...] = ((1.0,),)  # [dye][channel]: the share of its light
    labelled: float = 1.0  # share of the binders that carry a dye
    bleaching: float = 0.0  # rate at which a bound dye goes dark; its binder stays
    start: int = 0  # the frame at which the binder flows in; 0 is at equilibrium
    target_loss: float = 0.0  # rate at which a target leaves, with whatever it holds
    nonspecific: float = 0.3  # spots in 15 x 15 pixels
    nonspecific_dwell: float = 3.0
    mapping_error: float = 0.4  # sd of the listed position's error, constant for each target
    jitter: float = 0.1  # sd of a bound spot about its target
    drift: float = 0.0  # pixels over the whole movie, with a random walk on top
    view: tuple[float, ...] = (0.0, 0.0, 0.0, 1.0)  # the target channel's x, y, degrees and scale
    camera: str = "emccd"  # or "scmos"
    gain: float = 25.0  # counts per photoelectron
    dark_rows: int = 24  # unlit rows below the field

    @property
    def margin(self) -> float:
        """Between the AOIs and the field's edge."""
        return 12 + 1.5 * self.drift


TWO_DYES: dict[str, Any] = {"kon": (0.02, 0.005), "koff": (0.05, 0.1), "recruitment": 10.0}
SCENES = {
    "bright": Scene(),
    "dim": Scene(photons=170),
    "faint": Scene(photons=110, kon=(0.01,), koff=(0.04,)),
    "sticky": Scene(nonspecific=0.8, nonspecific_dwell=15, mapping_error=0.6),
    "nothing": Scene(photons=170, kon=(0.0,), nonspecific_dwell=15),
    "brief": Scene(kon=(0.03,), koff=(0.6,)),
    "narrow": Scene(width=0.6, photons=600, background=15),
    "wide": Scene(width=2.6, photons=1200, spacing=16),
    "neighbours": Scene(size=128, targets=110, controls=10, spacing=3, kon=(0.01,), koff=(0.005,)),
    "scmos": Scene(camera="scmos", gain=2.1, photons=45, background=3, dark_rows=0),
    "drifting": Scene(drift=6.0, mapping_error=0.0, dark_rows=0),
    "misaligned": Scene(drift=6.0, mapping_error=0.0, dark_rows=0, view=(4.2, -2.7, 0.6, 1.006)),
    "flow": Scene(start=50, target_loss=0.002, kon=(0.01,), koff=(0.005,)),
    "two-dyes": Scene(**TWO_DYES, bleed=((1.0, 0.0), (0.0, 1.0))),
    "crosstalk": Scene(**TWO_DYES, bleed=((0.75, 0.25), (0.08, 0.92))),
}
