from itertools import islice

import torch

from lottery import Recipe
from lottery.training.batches import crop_batch, draw_batches, gather_batch

NO_AUGMENTATION = {"flip": False, "turns": False, "shift": 0}


def collect_augmentations(image, **recipe):
    """Return the distinct images that augmentation produces from `image`."""
    images = image.expand(50, *image.shape)[..., None].expand(-1, -1, -1, 3).contiguous()
    batches = islice(
        draw_batches(images, torch.arange(len(images)) % 2, Recipe(**NO_AUGMENTATION | recipe), 0),
        10,
    )
    return {str(view[..., 0].tolist()) for draws in batches for view in gather_batch(images, draws)}


def format_images(*images):
    return {str(image.tolist()) for image in images}


def test_each_epoch_shows_every_image_once_in_full_batches():
    images = torch.zeros(10, 2, 2, 3, dtype=torch.uint8)
    batches = list(
        islice(draw_batches(images, torch.arange(len(images)) % 2, Recipe(batch=3), 0), 10)
    )
    assert {len(batch) for batch in batches} == {3}
    for epoch in torch.cat(batches)[:, 0].split(10):
        assert sorted(epoch.tolist()) == list(range(10))


def test_flips_mirror_left_to_right_only():
    image = torch.arange(6).view(2, 3)
    assert collect_augmentations(image) == format_images(image)
    assert collect_augmentations(image, flip=True) == format_images(image, image.flip(1))


def test_turns_never_mirror():
    image = torch.arange(9).view(3, 3)
    assert collect_augmentations(image, turns=True) == format_images(
        *(image.rot90(k) for k in range(4))
    )
    assert len(collect_augmentations(image, turns=True, flip=True)) == 8


def test_shifts_repeat_the_edge():
    augmentations = collect_augmentations(torch.tensor([[1, 2, 3, 4]]), shift=0.25)
    assert augmentations == {"[[1, 1, 2, 3]]", "[[1, 2, 3, 4]]", "[[2, 3, 4, 4]]"}


def test_balance_draws_a_rare_class_as_often_as_a_common_one():
    images, labels = torch.zeros(102, 2, 2, 3, dtype=torch.uint8), torch.tensor([0] * 100 + [2, 2])
    for balance, rare_count in ((True, 51), (False, 2)):
        batches = draw_batches(images, labels, Recipe(batch=102, balance=balance), 0)
        epochs = torch.stack(list(islice(batches, 20)))[..., 0]
        assert (labels[epochs] == 2).sum(1).tolist() == [rare_count] * 20
        assert len(epochs.unique()) == 102


def test_crops_are_squares_within_the_image_from_the_minimum_area_to_the_whole():
    count, side = 200, 32
    coordinates = torch.stack(torch.meshgrid(*[torch.arange(float(side))] * 2, indexing="ij"))
    images, recipe = torch.zeros(count, side, side, 3), Recipe(batch=count, crop=0.25)
    draws = next(draw_batches(images, torch.arange(count) % 2, recipe, 0))
    crops = crop_batch(coordinates.expand(count, -1, -1, -1), draws, recipe.crop)

    # Between two inner pixels, each coordinate advances by the crop's fraction of the side.
    first_steps, last_steps = (crops[..., i + 1, i + 1] - crops[..., i, i] for i in (1, side - 3))
    torch.testing.assert_close(first_steps, last_steps, atol=1e-4, rtol=0)
    torch.testing.assert_close(*first_steps.unbind(1), atol=1e-4, rtol=0)
    areas = first_steps.prod(1)
    assert 0.25 <= areas.min() < 0.3
    assert 0.95 < areas.max() < 1.001
    assert (crops.mean((2, 3)).std(0) > 1).all()
