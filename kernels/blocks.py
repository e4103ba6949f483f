"""How much to work on at once, outside the kernels."""

import torch


def block_pixels(device: torch.device) -> int:
    """What stays in a CPU's cache, or keeps a GPU busy."""
    return 1 << 26 if device.type == "cuda" else 1 << 19
