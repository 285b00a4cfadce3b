import shutil

import pytest

from lottery.stages.code_version import PACKAGE_DIRECTORY, get_code_version, hash_training_code

SOURCE = '''"""A module."""
LIMIT = 1
"""A constant."""
def scale_value(value):
    """A function."""
    if value:
        value *= 2  # A comment.
        value += LIMIT
    return "label", value
'''


def hash_source(directory, source):
    (directory / "chain.py").write_text(source)
    return hash_training_code(directory)


@pytest.mark.parametrize(
    ("old", "new", "is_invalidated"),
    [
        ("A module.", "A\nlonger module.", False),
        ("A constant.", "Another constant.", False),
        ('    """A function."""\n', "", False),
        ("# A comment.", "\n\n        # Another comment.", False),
        ("*= 2", "*= 3", True),
        ("*= 2", "/= 2", True),
        ('"label"', '"name"', True),
        ("        value +=", "    value +=", True),
    ],
)
def test_only_an_edit_to_code_changes_the_version(tmp_path, old, new, is_invalidated):
    edited = SOURCE.replace(old, new)
    assert edited != SOURCE
    assert (hash_source(tmp_path, SOURCE) != hash_source(tmp_path, edited)) == is_invalidated


def test_the_version_covers_the_modules_that_compute_a_stage_and_no_others(tmp_path):
    package = shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "lottery")
    assert hash_training_code(package) == get_code_version()

    def is_covered(name):
        before = hash_training_code(package)
        (package / name).write_text((package / name).read_text() + "CHANGED = True\n")
        return hash_training_code(package) != before

    assert is_covered("chain.py")
    assert is_covered("metrics/scores.py")
    assert is_covered("models/weights.py")
    assert is_covered("pruning/criteria.py")
    assert is_covered("stages/cache.py")
    assert is_covered("training/sparse/kernels.py")
    assert not is_covered("export/exporter.py")
