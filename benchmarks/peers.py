"""Warm timing of a baseline. The script runs in the `.peers` environment and prints seconds."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BIN_DIRECTORY = Path(__file__).parents[1] / ".peers/bin"


def measure_median_s(baseline_name: str, repeat_count: int, *arguments: object) -> float:
    command = [BIN_DIRECTORY / "python", "-P", __file__, baseline_name, repeat_count, *arguments]
    return float(subprocess.check_output(list(map(str, command))).split()[-1])


def _create_unet_workload():
    """Return a function that runs the PI-CAI baseline's ten forward passes. Untrained weights take the same time."""
    import torch
    from monai.networks.nets import UNet

    strides = [(2, 2, 2), (1, 2, 2), (1, 2, 2), (1, 2, 2), (2, 2, 2)]
    network = UNet(3, 3, 2, channels=(32, 64, 128, 256, 512, 1024), strides=strides).eval()
    input_tensor = torch.rand(1, 3, 20, 256, 256)

    def run_forward_passes():
        with torch.inference_mode():
            for _ in range(10):
                network(input_tensor)

    return run_forward_passes


def _create_taps_workload(t2_path):
    from taps import segment

    def segment_gland():
        with tempfile.TemporaryDirectory() as directory:
            segment(t2_path, f"{directory}/gland.nii.gz", checkpoint=None)

    return segment_gland


def main(baseline_name, repeat_count, *arguments):
    run_workload = {"unet": _create_unet_workload, "taps": _create_taps_workload}[baseline_name](*arguments)
    run_workload()
    durations_s = []
    for _ in range(int(repeat_count)):
        start_s = time.perf_counter()
        run_workload()
        durations_s.append(time.perf_counter() - start_s)
    print(statistics.median(durations_s))


if __name__ == "__main__":
    main(*sys.argv[1:])
