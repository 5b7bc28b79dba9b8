"""With this directory on PYTHONPATH, Ray's worker processes exit before they connect, and all others run."""

import os
import sys

if any(argument.endswith("default_worker.py") for argument in sys.orig_argv[:3]):
    print("libexample.so: cannot open shared object file", file=sys.stderr, flush=True)
    os._exit(3)
