"""Small files in the formats that microscopes and imscroll write."""

import json
import struct

import numpy as np
from scipy.io import savemat


def noise_movie(frames=6, height=40, width=56, seed=0):
    """Every crop of it is unique. The first 8 columns are dark."""
    rng = np.random.default_rng(seed)
    movie = rng.integers(200, 60000, (frames, height, width)).astype(np.uint16)
    movie[:, :, :8] = rng.normal(90, 4, (frames, height, 8)).round()
    return movie


def write_mat(path, **variables):
    savemat(path, variables, appendmat=False)
    return path


def aoiinfo(xy, axes, picked_at=1, numbers=None):
    """imscroll's table for positions given as (column, row) from 0."""
    table = np.ones((len(xy), 6))
    table[:, 0] = picked_at
    table[:, 2:4] = np.array(xy)[:, :: -1 if axes == "glimpse" else 1] + 1
    table[:, 5] = np.arange(len(xy)) + 1 if numbers is None else numbers
    return table


def write_micro_manager(path, planes, **summary):
    """One file of a stack. `planes` maps (channel, slice, frame, position) to an image."""
    summary = json.dumps({"MicroManagerVersion": "2.0", "Slices": 1} | summary).encode()
    summary += b" " * (len(summary) % 2)
    body, index, position = b"", b"", 40 + len(summary)
    for number, (key, image) in enumerate(planes.items()):
        text = json.dumps({"ElapsedTime-ms": 100 * key[2] + 7 * key[0]}).encode().ljust(64)
        pixels, after = position + 162, position + 162 + image.nbytes
        tags = [
            *[(256, 4, 1, image.shape[1]), (257, 4, 1, image.shape[0]), (258, 3, 1, 16)],
            *[(259, 3, 1, 1), (262, 3, 1, 1), (273, 4, 1, pixels), (277, 3, 1, 1)],
            *[(278, 4, 1, image.shape[0]), (279, 4, 1, image.nbytes), (282, 5, 1, after)],
            *[(283, 5, 1, after), (296, 3, 1, 3), (51123, 2, len(text), after + 8)],
        ]
        index += struct.pack("<5I", *key, position)
        position = after + 8 + len(text)
        body += struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHII", *t) for t in tags)
        body += struct.pack("<I", position if number + 1 < len(planes) else 0)
        body += image.astype("<u2").tobytes() + struct.pack("<II", 1, 1) + text
    marks = (54773648, position, 483765892, 0, 99384722, 0, 2355492, len(summary))
    header = b"II*\0" + struct.pack("<9I", 40 + len(summary), *marks) + summary
    path.write_bytes(header + body + struct.pack("<II", 3453623, len(planes)) + index)
    return path
