import pytest

from commands import preprocessed_corpus


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return preprocessed_corpus(tmp_path_factory.mktemp("corpus"))
