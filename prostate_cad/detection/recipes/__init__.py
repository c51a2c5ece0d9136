"""Recipe registry. Recipes are imported lazily, because the papers' recipes have slow imports."""

from importlib import import_module

from prostate_cad.detection.recipes.recipe import Recipe

RECIPE_NAMES = ("default", "litjens", "viswanath")


def get_recipe(name: str) -> Recipe:
    recipe: Recipe = import_module(f"{__name__}.{name}").RECIPE
    return recipe
