"""The control loop, the adapter to Ray Tune, and the worker."""
