"""Labelled cases: discovery, loading, and splitting by patient."""

from prostate_cad.training.cases.case import SIGNIFICANT_ISUP, LabelledCase, Mark
from prostate_cad.training.cases.discovery import find_cases
from prostate_cad.training.cases.folds import Fold, assign_folds, split_by_patient

__all__ = ["SIGNIFICANT_ISUP", "Fold", "LabelledCase", "Mark", "assign_folds", "find_cases", "split_by_patient"]
