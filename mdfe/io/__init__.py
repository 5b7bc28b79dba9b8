"""File formats, atomic writes, locks and storage."""
