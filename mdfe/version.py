"""The release number. It is separate from `mdfe/__init__.py`, whose `load` imports torch."""

__version__ = "0.3.0"
