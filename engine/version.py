"""Apart from the package's `__init__`, so that any layer can import it."""

__version__ = "0.2.0"
