import pytest

from lottery import Recipe


def test_the_learning_rate_rises_then_follows_a_cosine():
    factors = [Recipe(warmup=0.34).get_lr_factor(step, 6) for step in range(6)]
    assert factors == pytest.approx([0.5, 1, 1, 0.85355, 0.5, 0.14645], abs=1e-5)


@pytest.mark.parametrize(
    ("epochs", "images", "steps"), [(2, 640, 10), (0.5, 1024, 4), (0.001, 640, 1), (3, 5, 3)]
)
def test_steps_follow_from_epochs(epochs, images, steps):
    assert Recipe(epochs=epochs, batch=128).get_step_count(images) == steps


def test_step_decay_holds_each_rate_for_a_quarter_of_the_steps():
    recipe = Recipe(decay="steps", warmup=0)
    rates = [0.01 * recipe.get_lr_factor(step, 8) for step in range(8)]
    assert rates == pytest.approx([1e-2, 1e-2, 5e-3, 5e-3, 1e-3, 1e-3, 1e-4, 1e-4])
