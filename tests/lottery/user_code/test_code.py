import gc
import importlib
import pickle
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

from lottery import InputError
from lottery.user_code import UserCode, UserCodeError, create_reference, is_reference, use_user_code
from lottery.user_code.modules import import_from_directories

FILES = {
    "methods.py": '''
import enum
from dataclasses import dataclass
from random import random

import numpy as np
import scales
from package.offsets import get_offset

TABLE = np.arange(3)


class Mode(enum.Enum):
    ADD = 1


@dataclass
class Options:
    mode: Mode = Mode.ADD

    @property
    def is_additive(self):
        return self.mode in {Mode.ADD, "a", "b"}


def compute(value):
    """A docstring."""
    from package import deferred

    class Local(Options): ...

    assert Local().is_additive and random() < 1
    return scales.scale(value) + get_offset() + deferred.ONE + int(TABLE.sum())


def fail(value):
    return value / 0
''',
    "scales.py": """
from functools import cache

import methods

@cache
def scale(value):
    return 100 * value

def unused():
    return 5
""",
    "package/__init__.py": "",
    "package/offsets.py": "def get_offset():\n    from .deferred import TEN\n    return TEN\n",
    "package/deferred.py": "ONE = 1\nTEN = 10\n",
}


def capture_code(directory, reference="methods:compute", old="", new=""):
    for name, text in FILES.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text.replace(old, new))
    return UserCode.from_reference(reference, [directory])


def test_code_runs_in_a_process_that_cannot_import_it_and_has_the_same_digest_there(tmp_path):
    codes = [capture_code(tmp_path / "first", f"methods:{name}") for name in ("compute", "fail")]
    assert not {"methods", "scales", "package"} & sys.modules.keys()
    (tmp_path / "first").rename(tmp_path / "second")
    script = f"""
import pickle, sys
from lottery.user_code import UserCode
from lottery.user_code.modules import import_from_directories
compute, fail = pickle.load(sys.stdin.buffer)
print(compute.call(2), UserCode.from_reference("methods:compute", [{str(tmp_path / "second")!r}]).digest)
fail.call(1)
"""  # noqa: E501
    command = [sys.executable, "-c", script]
    process = subprocess.run(command, input=pickle.dumps(codes), capture_output=True)
    assert process.stdout.decode().split() == ["214", codes[0].digest], process.stderr
    assert b"return value / 0" in process.stderr


@pytest.mark.parametrize(
    ("old", "new", "is_changed"),
    [
        ("100 * value", "101 * value", True),
        ("ONE = 1", "ONE = 2", True),
        ("TEN = 10", "TEN = 11", True),
        ("arange(3)", "arange(4)", True),
        ('"a", "b"', '"a", "c"', True),
        ("random() < 1", "random() <= 1", True),
        ("value / 0", "value / 1", False),
        ("return 5", "return 6", False),
        ('"""A docstring."""', "# A comment.\n", False),
        ("import enum", "\n\nimport enum", False),
    ],
)
def test_the_digest_changes_only_with_what_the_object_uses(tmp_path, old, new, is_changed):
    before, after = capture_code(tmp_path), capture_code(tmp_path, old=old, new=new)
    assert (before.digest != after.digest) == is_changed


def test_the_digest_covers_closures_arguments_and_tensors():
    def create_function(tensor):
        return lambda value, power=1: (tensor * value) ** power

    functions = [create_function(torch.full((2,), value)) for value in (1.0, 1.0, 2.0)]
    functions += [partial(functions[0], power=power) for power in (2, 3)]
    digests = [UserCode.from_object(function).digest for function in functions]
    assert digests[0] == digests[1]
    assert len(set(digests)) == 4


def test_every_kind_of_object_gets_a_reference():
    def score(value, power): ...

    values = score, lambda: 0, partial(score, power=1e-5), torch.nn.ReLU, torch.nn.ReLU(), abs
    references = [create_reference(value) for value in values]
    names = [reference.partition(":")[2] for reference in references]
    assert names == ["score", "<lambda>", "score(power=1e-05)", "ReLU", "ReLU()", "abs"]
    assert all(map(is_reference, references))
    assert not any(map(is_reference, ["magnitude", "hf_hub:timm/resnet18", "a:b c", 1]))


def test_an_exception_has_only_the_frames_of_the_users_code(tmp_path):
    code = capture_code(tmp_path, "methods:fail")
    with pytest.raises(UserCodeError) as error:
        code.call(1)
    lines = str(error.value).splitlines()
    assert lines[0] == "methods:fail raised ZeroDivisionError."
    assert [line.split()[-1] for line in lines if "File" in line] == ["fail"]
    with pytest.raises(UserCodeError, match="methods:fail raised"), use_user_code([code]):
        code.load()(1)
    with pytest.raises(KeyError), use_user_code([code]):
        raise KeyError


@pytest.mark.parametrize(
    ("reference", "edit", "message"),
    [
        ("absent.module:compute", (), "there is no module absent.module in /"),
        ("methods:absent", (), "methods.py has no attribute absent"),
        ("methods.py:compute", (), "write methods:compute, without .py"),
        ("__main__:compute", (), "Pass the object itself"),
        ("methods:compute", ("import enum", "import absent"), "No module named 'absent'"),
        ("methods:compute", ("TABLE =", "TABLE = ="), "importing methods raised SyntaxError"),
        ("methods:compute", ("import enum", "raise SystemExit"), "raised SystemExit"),
    ],
)
def test_a_reference_that_cannot_be_imported_names_the_cause(tmp_path, reference, edit, message):
    with pytest.raises(InputError, match=message):
        capture_code(tmp_path, reference, *edit)


def test_an_object_that_cannot_be_pickled_is_refused():
    generator = (number for number in range(3))
    with pytest.raises(InputError, match=r"<lambda> cannot be sent to workers.*generator"):
        UserCode.from_object(lambda: generator)


def test_the_digest_covers_a_generators_seed_and_not_the_state_of_an_unseeded_one():
    seeds = None, None, 0, 1
    digests = [UserCode.from_object(partial(abs, np.random.default_rng(s))).digest for s in seeds]
    assert digests[0] == digests[1]
    assert len(set(digests)) == 3


def test_an_instance_has_the_same_digest_after_its_class_is_unpickled(tmp_path):
    (tmp_path / "offsets.py").write_text("OFFSET = 1")
    source = "import offsets\nclass Scale:\n    z = a = 1\n    def get(self): return offsets.OFFSET"
    (tmp_path / "instances.py").write_text(source)
    with import_from_directories([tmp_path]):
        code = UserCode.from_object(importlib.import_module("instances").Scale)
        expected = code.with_result(None, code.call()).digest
    code = pickle.loads(pickle.dumps(code))
    gc.collect()  # cloudpickle reuses the original class for as long as that exists.
    assert code.with_result(None, code.call()).digest == expected
