"""The training configuration of each recipe."""

from importlib import import_module

from prostate_cad.training.recipes.config import TrainingConfig


def get_training_config(recipe_name: str) -> TrainingConfig:
    config: TrainingConfig = import_module(f"{__name__}.{recipe_name}").TRAINING_CONFIG
    return config
