"""Where a fit runs."""

import torch

from spotfuse.errors import InputError
from spotfuse.kernels import choose_backend


def choose_device(requested: str | torch.device | None) -> torch.device:
    """The device that the kernels will run on: by default a GPU, if Triton can use it."""
    try:
        device = torch.device(requested or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise InputError(f"device must be 'cpu' or 'cuda': {requested!r}") from error
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"device must be 'cpu' or 'cuda': {requested!r}")
    if device.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError("no CUDA GPU is available to this build of torch; fit on the CPU instead")
    index = torch.cuda.current_device() if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise InputError(f"there is no GPU {index}: torch sees {torch.cuda.device_count()}")
    device = torch.device("cuda", index)
    # Without Triton the CPU's fused kernels are far faster than plain PyTorch on the card.
    return device if choose_backend(device) == "triton" else torch.device("cpu")


def describe_backend(device: torch.device, ranks: int) -> str:
    threads, where = torch.get_num_threads(), f" in each of {ranks} ranks" * (ranks > 1)
    if device.type == "cuda":
        return f"triton on {torch.cuda.get_device_name(device)}{where}"
    return f"numba on {threads} CPU thread{'s' * (threads > 1)}{where}"
