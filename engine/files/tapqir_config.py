"""Tapqir's `.tapqir/config.yaml`."""

import math
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import yaml

from spotfuse.errors import InputError
from spotfuse.files.atomic import PathLike
from spotfuse.model.settings import Priors

MAX_BYTES = 1 << 20
_PRIORS = sorted(Priors.__dataclass_fields__)  # which are named as in config.yaml


class _Loader(yaml.SafeLoader):
    """Also reads the tags that Tapqir writes for paths and tuples, as text and lists."""


def _path(loader: _Loader, name: str, node: Any) -> str:
    flavour = PureWindowsPath if "Windows" in name else PurePosixPath
    return flavour(*loader.construct_sequence(node)).as_posix()


_Loader.add_multi_constructor("tag:yaml.org,2002:python/object/apply:pathlib.", _path)
_Loader.add_constructor("tag:yaml.org,2002:python/tuple", _Loader.construct_yaml_seq)


def read_config(folder: PathLike) -> dict[str, Any] | None:
    """The settings in a Tapqir folder, or None if it has none.

    Keys are spelled as in Tapqir 1.1 (`offset-x`) and paths are text. `priors` is always a dict of
    floats and `channels` always a list of dicts; either may be empty.
    """
    path = Path(folder) / ".tapqir" / "config.yaml"
    if not path.is_file():
        return None
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: past the limit of {MAX_BYTES:,} bytes")
    try:
        stored = yaml.load(path.read_bytes(), _Loader) or {}
    except (yaml.YAMLError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid YAML ({' '.join(str(error).split())[:160]})") from None
    if not isinstance(stored, dict):
        raise InputError(f"{path}: not a mapping of settings")
    priors, channels = stored.get("priors") or {}, stored.get("channels") or []
    if not isinstance(priors, dict):
        raise InputError(f"{path}: priors must be a mapping")
    if not (isinstance(channels, list) and all(isinstance(entry, dict) for entry in channels)):
        raise InputError(f"{path}: channels must be a list of mappings")
    config = {str(k).replace("_", "-"): v for k, v in stored.items() if k not in _PRIORS}
    priors = stored | priors  # up to Tapqir 1.0.4 they were top-level keys
    config["priors"] = {n: _prior(path, n, priors[n]) for n in _PRIORS if priors.get(n) is not None}
    config["channels"] = channels
    return config


def _prior(path: Path, name: str, value: Any) -> float:
    try:
        number = float(value)  # YAML takes 1e4 for text
    except (TypeError, ValueError):
        number = math.nan
    if not 0 < number < math.inf:
        raise InputError(f"{path}: the prior {name} must be a positive number")
    return number
