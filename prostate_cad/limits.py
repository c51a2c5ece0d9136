"""Input size limits. Messages omit a count that may be a partial total, because reading stops at the limit."""

from dataclasses import dataclass

from prostate_cad.errors import LimitExceededError

MIB = 1024**2
GIB = 1024**3


@dataclass(frozen=True)
class Limits:
    max_instance_bytes: int = GIB
    max_upload_bytes: int = 8 * GIB
    """The limit on the uncompressed size."""
    max_study_instances: int = 50_000
    max_series_voxels: int = 512_000_000

    def check_instance_bytes(self, byte_count: int) -> None:
        if byte_count > self.max_instance_bytes:
            raise LimitExceededError(
                f"The instance size exceeds the limit of {_format_bytes(self.max_instance_bytes)}."
            )

    def check_upload_bytes(self, byte_count: int) -> None:
        if byte_count > self.max_upload_bytes:
            raise LimitExceededError(
                f"The uncompressed upload size exceeds the limit of {_format_bytes(self.max_upload_bytes)}."
            )

    def check_study_instances(self, instance_count: int) -> None:
        if instance_count > self.max_study_instances:
            raise LimitExceededError(
                f"The number of images exceeds the limit of {self.max_study_instances:,} per study."
            )

    def check_series_voxels(self, voxel_count: int) -> None:
        if voxel_count > self.max_series_voxels:
            raise LimitExceededError(
                f"The images declare {voxel_count:,} voxels, above the limit of {self.max_series_voxels:,} per series."
            )


DEFAULT_LIMITS = Limits()


def _format_bytes(byte_count: int) -> str:
    for unit, unit_bytes in (("GiB", GIB), ("MiB", MIB)):
        if byte_count % unit_bytes == 0:
            return f"{byte_count // unit_bytes} {unit}"
    return f"{byte_count:,} bytes"
