"""All knowledge of the models. Names load on first use: reading `variables` imports no Pyro."""

from spotfuse.lazy import lazy_names

_HOMES = {
    **dict.fromkeys(("AffineBeta", "Gamma", "SpotImage"), "distributions"),
    **dict.fromkeys(("model", "guide", "fused_model", "fused_guide"), "cosmos.program"),
    **dict.fromkeys(("parent_model", "parent_guide", "Plates"), "cosmos.program"),
    "with_priors": "cosmos.own_programs",
    "Camera": "camera",
    "Inputs": "inputs",
    "Priors": "settings",
}
__all__ = [*_HOMES]
__getattr__ = lazy_names(__name__, _HOMES)
