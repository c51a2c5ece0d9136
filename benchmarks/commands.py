"""Cold-start times of CLI commands, and the warm time of gland segmentation."""

from collections.abc import Iterator

from benchmarks import peers
from benchmarks.harness import BenchmarkContext, Measurement, measure_seconds, run_command
from prostate_cad.analysis import load_scan
from prostate_cad.detection.model.bundle import Bundle
from prostate_cad.imaging.scan import MrSequence
from tests.support.programs import CLI_EXECUTABLE


def run_benchmark(context: BenchmarkContext) -> Iterator[Measurement]:
    study_directory, output_directory = context.study_directories[1], context.make_directory("commands")
    t2, t2_file = load_scan(study_directory, frozenset({MrSequence.T2})).t2, output_directory / "t2.nii.gz"
    t2.write(t2_file)

    def measure_cold_s(*arguments: object) -> float:
        return context.measure_median_s(lambda: run_command(CLI_EXECUTABLE, *arguments))

    network = Bundle.load().network
    network.segment(t2.to_canonical())
    segmentation_s = context.measure_median_s(lambda: network.segment(t2.to_canonical()))
    taps_s = peers.measure_median_s("taps", 1, t2_file)
    yield Measurement(
        "Gland and zone segmentation of a T2, warm", segmentation_s, "s", "TAPS, gland only", taps_s, 1 / 50
    )

    taps_cold_s = measure_seconds(
        lambda: run_command(peers.BIN_DIRECTORY / "taps", "segment", t2_file, output_directory / "taps.nii.gz")
    )
    detect_s = measure_cold_s("detect", study_directory, "--out", output_directory / "detect")
    yield Measurement("`detect`, cold", detect_s, "s", "TAPS command line", taps_cold_s, 0.25)
    yield Measurement("`--help`", measure_cold_s("--help"), limit=0.3)
    yield Measurement(
        "`kinetics`, cold", measure_cold_s("kinetics", study_directory, "--out", output_directory / "kinetics")
    )
    segment_arguments = ("segment", t2_file, "--out", output_directory / "gland.nii.gz")
    yield Measurement("`segment`, cold", measure_cold_s(*segment_arguments))
    yield Measurement(
        "`segment --method atlas`, cold", measure_cold_s(*segment_arguments, "--method", "atlas"), limit=20
    )
    yield Measurement(
        "`segment --method mantra`, cold", measure_cold_s(*segment_arguments, "--method", "mantra"), limit=10
    )
