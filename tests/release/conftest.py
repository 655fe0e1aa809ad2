import io
import subprocess
import tarfile

import pytest

from support import ROOT

RELEASE = "754dff7"


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The files of release 0.1."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the git history")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder
