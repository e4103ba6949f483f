"""Time the summaries of a fit: python bench/summaries.py [--cuda] [--aois N] [--frames N]"""

import argparse
import time

import torch

from spotfuse import simulate
from spotfuse.model import Camera
from spotfuse.results import summarise_images

TARGET_MICROSECONDS = {"cpu": 3.0, "cuda": 0.125}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", action="store_true")
    parser.add_argument("--aois", type=int, default=200)
    parser.add_argument("--frames", type=int, default=1000)
    options = parser.parse_args()
    device = "cuda" if options.cuda else "cpu"
    data = simulate(aois=options.aois, controls=0, frames=options.frames, device=device)
    # The time does not depend on the guide's values.
    guide = (3 + torch.randn(18, *data.shape, device=device)).movedim(0, -1)
    theta = torch.randn(*data.shape, 3, device=device).log_softmax(-1)
    usable = torch.ones(data.shape, dtype=torch.bool, device=device)
    camera, seconds = Camera(data.offset, 7.0), []
    for _ in range(4):
        start = time.perf_counter()
        summary = summarise_images(data.images, data.xy, usable, guide, theta, camera, (0.75, 2.25))
        summary["chi2"].sum().item()  # waits for the device
        seconds.append(time.perf_counter() - start)
    each = 1e6 * min(seconds) / usable.numel()
    print(f"{device}: {each:.3f} microseconds per image (target {TARGET_MICROSECONDS[device]})")


if __name__ == "__main__":
    main()
