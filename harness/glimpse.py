"""Write a movie as Glimpse does."""

import numpy as np
from scipy.io import savemat

TIME1 = 3665723235.2186747


def write_glimpse(folder, movie, per_file=4, **changes):
    folder.mkdir()
    count, (height, width) = len(movie), movie[0].shape
    for index, frame in enumerate(movie):
        with open(folder / f"{index // per_file}.glimpse", "ab") as file:
            file.write((frame.astype(np.int32) - 32768).astype(">i2").tobytes())
    header = {
        "width": np.uint16(width),
        "height": np.uint16(height),
        "nframes": np.uint16(count),
        "filenumber": (np.arange(count) // per_file).astype(np.uint8),
        "offset": (np.arange(count) % per_file * 2 * width * height).astype(np.int32),
        "ttb": (1274657158 + 250 * np.arange(count)).astype(np.int32),
        "time1": TIME1,
    } | changes
    savemat(folder / "header.mat", {"vid": {k: v for k, v in header.items() if v is not None}})
    return folder
