"""Device detection, precision, compilation and resource limits."""
