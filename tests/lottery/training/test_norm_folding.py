import copy

import pytest
import torch

from lottery.models.architecture import Architecture
from lottery.training.norm_folding import FoldedConv2d, fold_batch_norms
from tests.support.samples import sparsify_model


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("name", ["mobilenetv3_small_050", "mobilenetv4_conv_small_035"])
def test_folding_changes_no_output_gradient_or_state_dict_key(name, is_training):
    plain = sparsify_model(Architecture(name).build_model(3), (32, 32), 1).double()
    folded = copy.deepcopy(plain)
    fold_batch_norms(folded)
    images = torch.rand(4, 3, 32, 32, dtype=torch.float64)
    logits = [model.train(is_training)(images) for model in (plain, folded)]
    sum(each.square().sum() for each in logits).backward()

    assert any(isinstance(module, FoldedConv2d) for module in folded.modules())
    assert folded.state_dict().keys() == plain.state_dict().keys()
    torch.testing.assert_close(*logits)
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (plain, folded)))
