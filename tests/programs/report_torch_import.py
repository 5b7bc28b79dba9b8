"""Run `search.run` with the given arguments, then print whether it imported torch."""

import atexit
import runpy
import sys

if __name__ == "__main__":
    atexit.register(lambda: print("torch" in sys.modules))
    runpy.run_module("search.run", run_name="__main__")
