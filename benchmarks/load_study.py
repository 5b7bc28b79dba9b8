"""The program that `benchmarks.study_commands` times: load the study `large` and compute one of its parts."""

import sys

import search

if __name__ == "__main__":
    workspace, attribute_name = sys.argv[1:]
    value = getattr(search.load_study("large", output=workspace), attribute_name)
    if callable(value):
        value()
