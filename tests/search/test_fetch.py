from pathlib import Path

import pytest

from mdfe.models import weights
from tests.support.commands import write_file

TWO_BACKBONES = "base: {attention: none}\nvary: {backbone: [mobilenet_v2, shufflenet_v2]}\n"


@pytest.mark.parametrize(
    ("space", "expected_backbones"),
    [
        (TWO_BACKBONES, ["mobilenet_v2", "shufflenet_v2"]),
        (TWO_BACKBONES + "design: optimize\nbudget: {trials: 30}", ["mobilenet_v2", "shufflenet_v2"]),
        ("base: {pretrained: false}", []),
    ],
)
def test_each_backbone_of_a_space_is_fetched_once(monkeypatch, command, space, expected_backbones):
    fetched = []
    monkeypatch.setattr(weights, "resolve_weights_path", lambda recipe: fetched.append(recipe.backbone) or Path("w"))
    document, _ = command("search.fetch", *[write_file("a.yaml", space)] * 2)
    assert [entry["backbone"] for entry in document["weights"]] == fetched
    assert sorted(set(fetched) - {"resnet50"}) == expected_backbones
    assert len(fetched) == len(set(fetched))
