"""The internal API of version 0.2.0, under the names of current_api.py."""
# ruff: noqa: F401

from mdfe.datasets.layouts import open_dataset
from mdfe.hardware.device import detect as detect_hardware
from mdfe.hardware.kind import Hardware
from mdfe.parts.file import PartsFile
from mdfe.training.device_data import DeviceData
from mdfe.training.initial_weights import fetch_weights
from mdfe.training.training import Training

from mdfe.datasets.split_data import prepare as prepare_split
from mdfe.fingerprint.keys import origin_of as compute_fingerprint
from mdfe.fingerprint.keys import scorer_key as compute_scorer_key
from mdfe.training.trainer import Trainer

Trainer.get_state = Trainer.state


class TrainingSession(Training):
    train_epoch, serialize_checkpoint, evaluate_model = Training.advance, Training.checkpoint, Training.evaluation
