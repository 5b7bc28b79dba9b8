"""Formatting of counts, durations and sizes in messages."""


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def format_size(byte_count: float) -> str:
    return f"{byte_count / 1e9:.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.0f} MB"


def describe_unmatched_queries(count: int) -> str:
    return f"Excluded from the scores: {format_count(count, 'query', 'queries')} without a true match."


def describe_duplicate_images(count: int) -> str:
    subject = format_count(count, "test image is a copy", "test images are copies")
    return f"{subject} of training images, as in the benchmark."
