import digits
import outliers
import pytest


@pytest.mark.parametrize("recipe", digits.RECIPES, ids=lambda recipe: recipe.name)
def test_digits_are_learned(recipe):
    assert digits.train(recipe, epochs=6) >= 0.97


def test_smooth_l1_ignores_the_outliers():
    errors = {name: outliers.held_out_error(loss) for name, loss in outliers.LOSSES.items()}
    assert errors["smooth L1"] < 1.1 * outliers.NOISE
    assert errors["squared error"] > 10 * outliers.NOISE
