import io
import subprocess
import tarfile

import pytest

from support import ROOT

RELEASES = {"0.1": "754dff7", "0.2": "e1392ad"}


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    """The files of a release."""
    archive = subprocess.run(["git", "archive", RELEASES[request.param]], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the git history")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder
