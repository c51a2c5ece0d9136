"""Durable file operations, and the staging directories under `incoming`.

All names are random, so no UID, file name or archive entry can influence a path.
"""

import fcntl
import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_NAME_LENGTH = 24


class StagingDirectory:
    """One process's directory of unacknowledged files. It is stale once its `lock` file is no longer locked."""

    def __init__(self, data_dir: Path) -> None:
        staging_root = data_dir / "incoming"
        create_directory(staging_root)
        with (data_dir / "incoming.lock").open("w") as root_lock_file:
            fcntl.flock(root_lock_file, fcntl.LOCK_EX)
            # Match only generated names: the data directory may contain unrelated files.
            for directory in staging_root.glob("[0-9a-f]" * _NAME_LENGTH):
                _remove_stale_directory(directory)
            self.path = staging_root / generate_file_name()
            create_directory(self.path)
            self._lock_file = (self.path / "lock").open("w")
            fcntl.flock(self._lock_file, fcntl.LOCK_EX)

    def generate_path(self) -> Path:
        return self.path / generate_file_name()

    def close(self) -> None:
        remove_path(self.path)
        self._lock_file.close()


def _remove_stale_directory(directory: Path) -> None:
    with suppress(OSError), (directory / "lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        remove_path(directory)


def generate_file_name() -> str:
    return secrets.token_hex(_NAME_LENGTH // 2)


def get_free_bytes(directory: Path) -> int:
    return shutil.disk_usage(directory).free


def fsync_path(path: Path | str) -> None:
    """Block until a file's content, or a directory's entries, are on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def start_writeback(file: BinaryIO) -> None:
    """Start writeback, which shortens a later fsync. Linux starts writeback on `POSIX_FADV_DONTNEED`."""
    file.flush()
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def create_directory(directory: Path) -> None:
    """Durably create `directory` and its parents, with mode 0700."""
    if not directory.is_dir():
        create_directory(directory.parent)
        directory.mkdir(mode=0o700, exist_ok=True)
        fsync_path(directory.parent)


def remove_path(path: Path) -> None:
    """Remove a file or a directory tree, if it exists."""
    with suppress(FileNotFoundError):
        if path.is_dir():
            shutil.rmtree(path, onerror=_ignore_missing_file)
        else:
            path.unlink()


def _ignore_missing_file(_function: object, _path: str, exc_info: tuple[object, BaseException, object]) -> None:
    """Ignore files that a concurrent process has removed, so that `rmtree` runs to completion."""
    if not isinstance(exc_info[1], FileNotFoundError):
        raise exc_info[1]
