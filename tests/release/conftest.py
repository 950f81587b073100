import shutil

import pytest

from tests.release.support import RELEASE


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """Changes to a scratch folder that holds a copy of the release's files."""
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True)
    shutil.copy(RELEASE.parent / "program.format1.txt", tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path
