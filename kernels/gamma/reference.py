"""The kernels' noise and Gamma draws."""

import math

import torch
from torch import Tensor

WORD = 0xFFFFFFFF


def threefry(
    key: tuple[Tensor, Tensor], first: Tensor, second: Tensor, rounds: int = 13
) -> tuple[Tensor, Tensor]:
    """Threefry-2x32 on words held in int64."""
    schedule = [key[0], key[1], key[0] ^ key[1] ^ 0x1BD11BDA]
    first, second = (first + key[0]) & WORD, (second + key[1]) & WORD
    for turn in range(rounds):
        bits = (13, 15, 26, 6, 17, 29, 16, 24)[turn % 8]
        first = (first + second) & WORD
        second = ((second << bits | second >> 32 - bits) & WORD) ^ first
        if turn % 4 == 3:
            injection = turn // 4 + 1
            first = (first + schedule[injection % 3]) & WORD
            second = (second + schedule[(injection + 1) % 3] + injection) & WORD
    return first, second


def log_unit_gamma(shape: Tensor, key: Tensor, index: Tensor, draw: Tensor | int) -> Tensor:
    """The log of a Gamma draw of mean 1, for images `index` under `key` = (seed, step)."""
    seed, step = key[0] & WORD, key[1] & WORD
    counters = (torch.zeros_like(index) + 3 * draw)[..., None] + torch.arange(3, device=key.device)
    words = torch.stack(threefry((seed, step >> 1), index[..., None] & WORD, counters), -1)
    uniforms = ((words.flatten(-2) >> 9).to(shape.dtype) + 0.5) / 2**23
    angle, *boosts = torch.where(step % 2 == 1, 1 - uniforms, uniforms)[..., 1:].unbind(-1)
    normal = torch.sqrt(-2 * uniforms[..., 0].log()) * torch.sin(math.pi * (angle - 0.5))
    raised = shape + len(boosts)
    cube_root = (1 - 1 / (9 * raised) + normal / torch.sqrt(9 * raised)).clamp(min=1e-3)
    lowered = sum(boost.log() / (shape + i) for i, boost in enumerate(boosts))
    return 3 * cube_root.log() + torch.log(raised / shape) + lowered
