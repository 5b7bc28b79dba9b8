import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from mdfe.recipe import Recipe
from mdfe.training.lr_schedule import compute_learning_rates
from mdfe.training.sampler import IdentitySampler
from mdfe.training.transforms import apply_transforms, sample_transform_parameters


@given(st.lists(st.integers(1, 40), min_size=4, max_size=30), st.integers(1, 5), st.integers(0, 99))
def test_a_batch_has_distinct_identities_with_k_images_each(image_counts, instances, seed):
    labels = np.repeat(np.arange(len(image_counts)), image_counts)
    batches = IdentitySampler(labels, 4 * instances, instances).sample_epoch(np.random.default_rng(seed))
    assert len(batches) > 0
    for groups in batches.reshape(-1, 4, instances):
        assert (labels[groups] == labels[groups[:, :1]]).all()
        assert len(set(labels[groups[:, 0]])) == 4
        assert [len(set(group)) for group in groups] == [
            min(instances, image_counts[labels[group[0]]]) for group in groups
        ]


def test_an_epoch_is_about_one_pass_unless_its_steps_are_set():
    labels = np.repeat(np.arange(576), np.random.default_rng(0).integers(11, 120, 576))
    sampler = IdentitySampler(labels, 32, 4)
    batches = sampler.sample_epoch(np.random.default_rng(0))
    assert 0.96 * len(labels) < len(np.unique(batches)) == batches.size
    assert sampler.sample_epoch(np.random.default_rng(0), 3000).shape == (3000, 32)


def test_batched_augmentation_equals_flip_pad_crop_erase_per_image():
    images, fill = torch.randint(1, 256, (64, 16, 24, 3), dtype=torch.uint8), torch.tensor([0.5, 1.5, 2.5])
    parameters = sample_transform_parameters(np.random.default_rng(0), 64, (16, 24), 3, 0.5)
    for image, actual, image_parameters in zip(
        images, apply_transforms(images, torch.from_numpy(parameters), fill), parameters, strict=True
    ):
        flip, shift_y, shift_x, top, left, height, width = image_parameters
        padded = functional.pad(image.flip(1) if flip else image, (0, 0, 3, 3, 3, 3)).float()
        expected = padded[3 - shift_y : 19 - shift_y, 3 - shift_x : 27 - shift_x]
        expected[top : top + height, left : left + width] = fill
        assert torch.equal(actual, expected)


def test_transform_parameters_are_per_image_and_in_range():
    flip, shift_y, shift_x, top, left, height, width = sample_transform_parameters(
        np.random.default_rng(0), 20_000, (256, 256), 10, 0.3
    ).T
    assert flip.mean() == pytest.approx(0.5, abs=0.02)
    assert set(shift_y) == set(shift_x) == set(range(-10, 11))
    assert (height > 0).mean() == pytest.approx(0.3, abs=0.02)
    areas = (height * width)[height > 0] / 256**2
    assert 0.018 < areas.min() < areas.max() < 0.41
    assert max((top + height).max(), (left + width).max()) <= 256


def test_the_default_schedule_has_the_papers_learning_rates():
    actual = np.array(compute_learning_rates(Recipe())) / 3.5e-4
    np.testing.assert_allclose(actual[[0, 9, 10, 49, 50, 89]], [0.01, 0.901, 0.1, 0.1, 0.01, 0.01])


def test_cosine_peaks_after_the_warm_up_and_halves_midway():
    actual = compute_learning_rates(Recipe(schedule="cosine", lr=1))
    assert (actual[10], actual[50], actual[-1]) == pytest.approx((1, 0.5, 0), abs=1e-3)
