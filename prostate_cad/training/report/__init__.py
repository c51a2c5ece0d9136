"""Evaluation reports: one self-contained HTML file, and a JSON file with its tables."""

from prostate_cad.training.report.blocks import Block, Cell, Plot, Section, Table
from prostate_cad.training.report.document import write_report
from prostate_cad.training.report.plots import froc_plot, plot_calibration, plot_roc
from prostate_cad.training.report.tables import build_comparison_table, detection_table

__all__ = [
    "Block",
    "Cell",
    "Plot",
    "Section",
    "Table",
    "build_comparison_table",
    "detection_table",
    "froc_plot",
    "plot_calibration",
    "plot_roc",
    "write_report",
]
