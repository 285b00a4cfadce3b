import time

from lottery.training.compilation import BackgroundCompilation


def test_only_a_call_that_returns_has_succeeded(tmp_path):
    returning = BackgroundCompilation(lambda: (tmp_path / "called").touch())
    raising = BackgroundCompilation(lambda: 1 / 0)
    for compilation in (returning, raising):
        compilation._process.wait(60)
    assert returning.has_succeeded and (tmp_path / "called").exists()
    assert not raising.has_succeeded


def test_the_process_ends_with_its_owner():
    process = BackgroundCompilation(lambda: time.sleep(600))._process
    assert process.returncode is not None
