import pytest
import torch
from torch.nn import functional

from mdfe.losses import wrt_loss
from mdfe.losses.centre import CentreLoss
from mdfe.losses.objective import Objective
from mdfe.losses.triplet import triplet_loss
from mdfe.recipe import Recipe

LABELS = torch.arange(12) // 3


def make_features(distance, dtype=torch.float64):
    values = torch.randn(12, 32, generator=torch.Generator().manual_seed(0), dtype=dtype)
    return (values * distance / 8).requires_grad_()


def compute_loss_per_anchor(features, term):
    losses = []
    for anchor, label in enumerate(LABELS):
        other_indices = [index for index in range(12) if index != anchor]
        distances = (features[other_indices] - features[anchor]).norm(dim=1)
        losses.append(term(distances[LABELS[other_indices] == label], distances[LABELS[other_indices] != label]))
    return torch.stack(losses).mean()


def compute_wrt_term(positives, negatives):
    return torch.log(
        1
        + torch.exp(
            (positives.exp() / positives.exp().sum()) @ positives
            - ((-negatives).exp() / (-negatives).exp().sum()) @ negatives
        )
    )


def assert_same_loss_and_gradient(actual, expected, features):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-11)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, features)[0] for loss in (actual, expected)), rtol=1e-8, atol=1e-11
    )


@pytest.mark.parametrize("distance", [0.5, 5, 50])
def test_metric_losses_and_gradients_equal_their_equations(distance):
    features = make_features(distance)
    assert_same_loss_and_gradient(
        wrt_loss(features, LABELS), compute_loss_per_anchor(features, compute_wrt_term), features
    )
    hardest = compute_loss_per_anchor(
        features, lambda positives, negatives: (positives.max() - negatives.min() + 0.3).clamp(min=0)
    )
    assert_same_loss_and_gradient(triplet_loss(features, LABELS, margin=0.3), hardest, features)


def test_wrt_stays_float32_and_finite_with_equal_features():
    features = torch.ones(12, 8, dtype=torch.bfloat16, requires_grad=True)
    with torch.autocast("cpu"):
        loss = wrt_loss(features, LABELS)
    loss.backward()
    assert loss.dtype == torch.float32
    assert features.grad.isfinite().all()


def test_centres_move_by_sgd_on_the_unweighted_loss():
    features, loss = make_features(50), CentreLoss(6, 32).double()
    centres = loss.centres.clone().requires_grad_()
    expected = sum((features[i] - centres[LABELS[i]]).square().sum() for i in range(12)) / 12
    expected_centres = centres - 0.5 * torch.autograd.grad(expected, centres, retain_graph=True)[0]
    assert_same_loss_and_gradient(loss(features, LABELS), expected, features)
    loss.update_centres(features, LABELS)
    torch.testing.assert_close(loss.centres, expected_centres)


def test_the_total_is_the_weighted_sum():
    objective, features = Objective(Recipe(alpha=2, beta=0.25, gamma=3), 4, 32).double(), make_features(50)
    log_probabilities = functional.log_softmax(2 * features @ objective.classifier.weight.T, 1)
    cross_entropy = -((0.9 * functional.one_hot(LABELS).double() + 0.1 / 4) * log_probabilities).sum(1).mean()
    expected = (
        2 * cross_entropy
        + 0.25 * objective.centre(features, LABELS)
        + 3 * compute_loss_per_anchor(features, compute_wrt_term)
    )
    assert_same_loss_and_gradient(objective(features, 2 * features, LABELS)[0], expected, features)
