import os

import pytest

from prostate_cad.service.storage.files import remove_path


def test_remove_path_completes_when_files_are_removed_concurrently(tmp_path, monkeypatch):
    directory, original_unlink = tmp_path / "study", os.unlink
    directory.mkdir()
    for name in "abc":
        (directory / name).touch()

    def unlink_and_raise_not_found(*arguments, **options):
        original_unlink(*arguments, **options)
        raise FileNotFoundError

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", unlink_and_raise_not_found)
        remove_path(directory)

    assert not directory.exists()


def test_remove_path_propagates_other_errors(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    with pytest.raises(OSError, match="symbolic link"):
        remove_path(tmp_path / "link")
