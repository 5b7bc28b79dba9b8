"""Print one JSON line for each recipe in argv[1]: its keys, and its state and scores after two epochs and a resume.

It runs against 0.2.0 and against the working tree, whichever is on PYTHONPATH; $API_MODULE names its API.
"""

import hashlib
import importlib
import json
import os
import sys
from pathlib import Path

from mdfe.recipe import Recipe

api = importlib.import_module(os.environ.get("API_MODULE", "current_api"))
HARDWARE = (api.Hardware("cpu", "bfloat16"), api.Hardware("cuda", "bfloat16"), api.Hardware("cuda", "float32"))

cache = Path(os.environ["MDFE_CACHE"])
data = api.prepare_split(api.open_dataset(None, cache), "validation", cache)
device_data = api.DeviceData(data, api.detect_hardware("cpu"), cache, 1)
for values in json.loads(sys.argv[1]):
    recipe = Recipe(**values | ({"parts": api.PartsFile.read(Path(values["parts"]))} if "parts" in values else {}))
    session = api.TrainingSession(recipe, device_data, api.fetch_weights(recipe) if recipe.pretrained else None)
    session.train_epoch()
    session = api.TrainingSession(recipe, device_data, None, session.serialize_checkpoint())
    session.train_epoch()
    state_hash = hashlib.sha256()
    for name, tensor in sorted(session.trainer.get_state().items()):
        state_hash.update(name.encode() + tensor.contiguous().numpy().tobytes())
    is_scored = recipe.backbone == "resnet50"  # The scorer is the same for all backbones, and the others are slow.
    evaluation = session.evaluate_model() if is_scored else None
    fingerprints = [api.compute_fingerprint(recipe, data.train_key, hardware) for hardware in HARDWARE]
    result = {
        "state": state_hash.hexdigest(),
        "losses": [epoch["losses"] for epoch in session.history],
        "scores": evaluation and evaluation["scores"],
        "components": [fingerprint.code for fingerprint in fingerprints],
        "keys": [fingerprint.key for fingerprint in fingerprints],
        "scorer_key": api.compute_scorer_key(recipe, data.scored_key),
    }
    print(json.dumps(result))
