"""Reading, checking, splitting and decoding datasets. Nothing here imports torch."""

# Defined here so that space files and study records can use it without importing NumPy.
DEFAULT_VALIDATION_FRACTION = 0.15
