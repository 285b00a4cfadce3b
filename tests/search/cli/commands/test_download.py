import pytest

from search.spec.backbone_space import DEFAULT_NETWORKS
from tests.support.commands import invoke_lottery
from tests.support.samples import patch_pretrained_weights


@pytest.mark.parametrize(
    ("arguments", "expected"), [([], DEFAULT_NETWORKS), (["spec.toml"], ["test_resnet"])]
)
def test_each_network_is_downloaded_and_printed_with_its_license(arguments, expected, tmp_path):
    (tmp_path / "spec.toml").write_text('model.name = "test_resnet"')
    with patch_pretrained_weights() as download:
        lines = invoke_lottery("download", *arguments, cwd=tmp_path).stdout.splitlines()
    assert [call.args[0].name for call in download.call_args_list] == expected
    assert [line.partition(".")[0] for line in lines] == expected
    assert all(line.endswith("\tlicense apache-2.0") for line in lines)


def test_a_preset_without_pretrained_weights_downloads_nothing():
    assert "nothing to download" in invoke_lottery("download", "demo").stdout


def test_unavailable_weights_are_an_input_error(tmp_path):
    (tmp_path / "spec.toml").write_text('model.name = "resnet_tiny"')
    process = invoke_lottery("download", tmp_path / "spec.toml", status=2)
    assert "resnet_tiny has no ImageNet weights" in process.stderr
