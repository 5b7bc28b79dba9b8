import pytest

from mdfe.datasets.loading import open_dataset
from mdfe.datasets.split_data import prepare_split
from mdfe.inference.model_file import save_model
from tests.support import lookalikes
from tests.support.networks import SMALL_RECIPE, build_calibrated_network


@pytest.fixture(scope="session")
def veri(tmp_path_factory, cache):
    lookalikes.write_veri776(directory := tmp_path_factory.mktemp("VeRi"))
    return prepare_split(open_dataset(directory, cache), "test", cache)


@pytest.fixture(scope="session")
def model(tmp_path_factory, veri):
    """The path of a model file that lists `veri`'s training images."""
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    save_model(path, build_calibrated_network(SMALL_RECIPE), SMALL_RECIPE, veri)
    return path
