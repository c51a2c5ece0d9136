"""SVG plots, rendered without pyplot so that no display is required."""

import io
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from prostate_cad.imaging.volume import Array
from prostate_cad.training import metrics
from prostate_cad.training.report.blocks import Plot

BAND_RESAMPLE_COUNT = 500
_BAND_NOTE = "Bands are pointwise 95% intervals, from resampling the patients."
_FIGURE_SIZE_INCHES = (5.2, 4.6)
_AXIS_COLOUR = "#9aa5b1"
# The Okabe-Ito palette, which is colour-blind safe.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333")
_STYLE = {
    "axes.axisbelow": True,
    "axes.edgecolor": _AXIS_COLOUR,
    "axes.grid": True,
    "axes.prop_cycle": f"cycler(color={_COLOURS})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "grid.color": "#e8ecf0",
    "legend.frameon": False,
    "svg.hashsalt": "report",  # Makes the SVG output deterministic.
    "text.parse_math": False,  # Dollar signs in labels are literal.
}


def plot_roc(title: str, detectors: Mapping[str, Sequence[metrics.Outcome] | metrics.RocCurve]) -> Plot:
    """Plot each detector's patient ROC with a confidence band. A precomputed `RocCurve` has no band."""

    def draw_curves(axes: Axes) -> None:
        _draw_diagonal(axes, "1 - specificity", "Sensitivity")
        for name, results in detectors.items():
            curve = results if isinstance(results, metrics.RocCurve) else metrics.compute_patient_roc(results)
            label = f"{name} (AUC {curve.auc:.2f})"
            (line,) = axes.plot(curve.false_positive_rates, curve.sensitivities, label=label)
            if not isinstance(results, metrics.RocCurve):
                _draw_band(axes, line, results, np.linspace(0, 1, 201), metrics.compute_patient_roc)
        _draw_legend(axes)

    has_bands = not all(isinstance(results, metrics.RocCurve) for results in detectors.values())
    return _render_plot(title, draw_curves, note=_BAND_NOTE if has_bands else "")


def froc_plot(title: str, detectors: Mapping[str, Sequence[metrics.Outcome]]) -> Plot:  # Public API name.
    def draw_curves(axes: Axes) -> None:
        rates, ticks = np.geomspace(0.03, 10, 400), [0.03, 0.1, 0.3, 1, 3, 10]
        axes.set(xscale="log", xlim=(0.03, 10), ylim=(-0.01, 1.01))
        axes.set(xlabel="False positives per normal case", ylabel="Lesion sensitivity")
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.minorticks_off()
        for name, outcomes in detectors.items():
            (line,) = axes.plot(rates, metrics.compute_froc(outcomes).get_sensitivities(rates), label=name)
            _draw_band(axes, line, outcomes, rates, metrics.compute_froc)
        _draw_legend(axes)

    return _render_plot(title, draw_curves, note=_BAND_NOTE)


def plot_calibration(title: str, detectors: Mapping[str, Sequence[metrics.CalibrationBin]]) -> Plot:
    def draw_curves(axes: Axes) -> None:
        _draw_diagonal(axes, "Mean likelihood", "Fraction with significant cancer")
        for name, bins in detectors.items():
            points = [(calibration_bin.mean_likelihood, calibration_bin.positive_fraction) for calibration_bin in bins]
            (line,) = axes.plot(*np.transpose(points), marker="o", label=name, clip_on=False)
            for point, calibration_bin in zip(points, bins, strict=True):
                count_label, colour = str(calibration_bin.count), line.get_color()
                axes.annotate(count_label, point, (5, 5), textcoords="offset points", color=colour)
        _draw_legend(axes)

    return _render_plot(title, draw_curves, note="Each point is labelled with its number of cases.")


def _draw_diagonal(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set(xlim=(-0.01, 1.01), ylim=(-0.01, 1.01), xlabel=x_label, ylabel=y_label)
    axes.plot((0, 1), (0, 1), color=_AXIS_COLOUR, linestyle=":", linewidth=1, gid="guide")


def _draw_band(
    axes: Axes,
    line: Line2D,
    outcomes: Sequence[metrics.Outcome],
    rates: Array,
    compute_curve: Callable[[Sequence[metrics.Outcome]], metrics.RocCurve | metrics.FrocCurve],
) -> None:
    band = metrics.compute_confidence_band(
        outcomes, lambda resample: compute_curve(resample).get_sensitivities(rates), resample_count=BAND_RESAMPLE_COUNT
    )
    axes.fill_between(rates, band.lower_bounds, band.upper_bounds, color=line.get_color(), alpha=0.12, linewidth=0)


def _draw_legend(axes: Axes) -> None:
    curves = [line for line in axes.lines if line.get_gid() != "guide"]
    labels = [str(curve.get_label()) for curve in curves]
    axes.figure.legend(curves, labels, loc="outside lower center")


def _render_plot(title: str, draw_curves: Callable[[Axes], None], *, note: str = "") -> Plot:
    svg = io.BytesIO()
    with style.context(_STYLE):
        figure = Figure(_FIGURE_SIZE_INCHES, layout="constrained")
        draw_curves(figure.add_subplot())
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return Plot(title, svg.getvalue(), note)
