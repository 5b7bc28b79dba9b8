"""For `benchmarks.training --release`: time the checkout on PYTHONPATH with its own copy of that benchmark."""

import importlib
import json
import sys
from pathlib import Path

if __name__ == "__main__":
    benchmark = vars(importlib.import_module("benchmarks.training"))
    directory, repeat_count, recipe_values = json.loads(sys.argv[1])
    # Releases up to 0.2.0 have the names `REPEATS` and `measure`.
    benchmark["REPEAT_COUNT" if "REPEAT_COUNT" in benchmark else "REPEATS"] = repeat_count
    measure_throughput = benchmark.get("measure_implementation_throughput") or benchmark["measure"]
    print(json.dumps(measure_throughput("ours", Path(directory), benchmark["Recipe"](**recipe_values))))
