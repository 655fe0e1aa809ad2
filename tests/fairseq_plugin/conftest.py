import pytest

from commands import run_commands, write_corpus


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    write_corpus(folder)
    prefixes = [f"--{split}pref={folder / split}" for split in ("train", "valid", "test")]
    run_commands(["preprocess", "-s", "de", "-t", "en", *prefixes, "--destdir", folder / "bin"])
    return folder / "bin"
