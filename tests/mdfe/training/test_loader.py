"""Residency of images in GPU memory, on mocks. `python -m benchmarks.gpu` has the checks for a real GPU."""

import pytest
import torch

from mdfe.device.hardware import Hardware
from mdfe.training import loader
from tests.support.sessions import list_differing_tensors, make_demo_recipe, mock_cuda, train_session

GIB = 2**30
VERI_IMAGE_BYTES = 7.4e9
RECIPE = make_demo_recipe(epochs=2, steps_per_epoch=1)


@pytest.mark.parametrize(
    ("total_gib", "gpu_fraction", "fits"), [(24, 1, True), (12, 1, False), (24, 0.5, False), (80, 0.5, True)]
)
def test_veri_is_resident_if_it_fits_beside_the_step(monkeypatch, total_gib, gpu_fraction, fits):
    mock_cuda(monkeypatch, mem_get_info=((total_gib - 7) * GIB, total_gib * GIB), memory_reserved=6 * GIB)
    assert (loader.get_available_image_bytes("cuda", gpu_fraction, 0) > VERI_IMAGE_BYTES) == fits


def test_resident_images_give_equal_weights_and_are_retained_only_if_small(device_data, monkeypatch):
    streamed = train_session(RECIPE, device_data)
    monkeypatch.setattr(loader, "get_available_image_bytes", lambda *_: GIB)
    resident = train_session(RECIPE, device_data)
    assert resident.trainer.loader.resident_pixels is not None
    assert list_differing_tensors(resident.trainer, streamed.trainer) == []
    device_data.hardware = Hardware("cuda", "bfloat16")
    image_bytes = device_data.resident_bytes
    for total_bytes, expected_bytes in ((4 * image_bytes, image_bytes), (3 * image_bytes, 0)):
        mock_cuda(monkeypatch, mem_get_info=(0, total_bytes), empty_cache=None)
        device_data.release_memory(keep_small=True)
        assert device_data.resident_bytes == expected_bytes


@pytest.mark.parametrize(
    ("step_fits", "available_bytes", "is_retained"), [(True, GIB, True), (True, -1, False), (False, GIB, False)]
)
def test_images_are_evicted_if_a_step_needs_their_memory(
    device_data, monkeypatch, step_fits, available_bytes, is_retained
):
    def run_step():
        if device_data.resident_bytes and not step_fits:
            raise torch.OutOfMemoryError

    device_data.get_loader(device_data.data.train, RECIPE.input_size).upload_pixels_to_device()
    monkeypatch.setattr(loader, "get_available_image_bytes", lambda *_: available_bytes)
    device_data.reserve_step_memory(run_step)
    assert bool(device_data.resident_bytes) == is_retained
