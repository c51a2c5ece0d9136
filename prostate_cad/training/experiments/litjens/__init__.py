"""The experiments of Litjens 2014, sections II-I to III."""

from prostate_cad.training.experiments.litjens.sections import run_experiments

__all__ = ["run_experiments"]
