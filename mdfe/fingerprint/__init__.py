"""Cache keys and code hashes that identify identical trainings. This package does not import torch."""
