"""The internal API that train_components.py uses, from the working tree."""
# ruff: noqa: F401

from mdfe.components.plugins import PartsFile
from mdfe.datasets.loading import open_dataset
from mdfe.datasets.split_data import prepare_split
from mdfe.device.detection import detect_hardware
from mdfe.device.hardware import Hardware
from mdfe.fingerprint.keys import compute_fingerprint, compute_scorer_key
from mdfe.training.loader import DeviceData
from mdfe.training.pretrained import fetch_weights
from mdfe.training.session import TrainingSession
