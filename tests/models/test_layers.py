import math

import pytest
import torch
from torch import nn

from ra_blocks import (
    BasicBlock,
    Bottleneck,
    ConvStem,
    PatchifyStem,
    PSiLU,
    PSSiLU,
    RobustResBlock,
    SqueezeExcite,
)
from ra_blocks.layers.activations import create_activation


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


FORMULAS = {
    "relu": lambda x: max(x, 0),
    "gelu": lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2,
    "silu": lambda x: x * sigmoid(x),
    "prelu": lambda x: x if x > 0 else x / 4,
    "psilu": lambda x: x * sigmoid(x),
    "pssilu": lambda x: x * (sigmoid(x) - 1e-4) / (1 - 1e-4),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_activation_matches_its_formula(name):
    x = torch.linspace(-4, 4, 17)
    assert create_activation(name)(x).tolist() == pytest.approx(
        list(map(FORMULAS[name], x.tolist())), abs=2e-6
    )


def test_learned_activations_use_their_parameters():
    plain, shifted, x = PSiLU(), PSSiLU(), torch.tensor([-1.5])
    for parameter, value in ((plain.alpha, 2), (shifted.alpha, 2), (shifted.beta, 0.3)):
        nn.init.constant_(parameter, value)
    assert plain(x).item() == pytest.approx(-1.5 * sigmoid(-3))
    assert shifted(x).item() == pytest.approx(-1.5 * (sigmoid(-3) - 0.3) / 0.7)


@pytest.mark.parametrize(("raw", "used"), [(-0.2, 0.2), (1.0, 0.99), (7.0, 0.99)])
def test_pssilu_keeps_beta_in_range(raw, used):
    activation = PSSiLU()
    nn.init.constant_(activation.beta, raw)
    assert activation(torch.ones(1)).item() == pytest.approx((sigmoid(1) - used) / (1 - used), rel=1e-4)


@pytest.mark.parametrize(
    ("stem", "shape"),
    [
        (ConvStem(), (96, 112)),
        (ConvStem(3, 64, pool=True), (64, 56)),
        (ConvStem(3, 32, kernel_size=3, stride=1), (32, 224)),
        (PatchifyStem(), (96, 56)),
        (PatchifyStem(stride=3), (96, 74)),
        (PatchifyStem(stride=2), (96, 111)),
        (PatchifyStem(stride=1), (96, 221)),
        (PatchifyStem(patch_size=2), (96, 112)),
    ],
)
def test_stem_output_size(stem, shape):
    assert stem(torch.rand(1, 3, 224, 224)).shape == (1, shape[0], shape[1], shape[1])


@pytest.mark.parametrize(("ratio", "hidden"), [(2, 12), (4, 6), (8, 3), (16, 2), (32, 1), (64, 1)])
def test_se_hidden_width(ratio, hidden):
    assert SqueezeExcite(24, ratio=ratio).fc1.out_channels == hidden


def test_se_follows_a_bottlenecks_input_and_a_basic_blocks_output():
    assert Bottleneck(96, 36).se.fc1.weight.shape[:2] == (24, 72)
    assert BasicBlock(96, 128).se.fc1.weight.shape[:2] == (32, 128)


def test_residual_se_adds_its_input():
    plain, residual, x = SqueezeExcite(8), SqueezeExcite(8, residual=True), torch.randn(2, 8, 3, 3)
    residual.load_state_dict(plain.state_dict())
    torch.testing.assert_close(residual(x), x + plain(x))


def test_strided_block_pads_right_and_bottom_only():
    block, x = BasicBlock(4, 4, stride=2), torch.randn(1, 4, 8, 8)
    expected = nn.functional.conv2d(nn.functional.pad(x, (0, 1, 0, 1)), block.conv1.weight, stride=2)
    torch.testing.assert_close(block.conv1(block.pad(x)), expected)


@pytest.mark.parametrize("size", [1, 7, 8])
def test_parts_work_in_another_network_at_any_size(size):
    network = nn.Sequential(
        ConvStem(3, 8, stride=1), BasicBlock(8, 8, stride=2), Bottleneck(8, 4, activation=PSiLU)
    )
    assert network(torch.rand(2, 3, size, size)).shape == (2, 32, math.ceil(size / 2), math.ceil(size / 2))


def test_omitted_activations_are_the_named_ones():
    block = Bottleneck(8, 4, omit_activations=[1, 3])
    assert [type(act) for act in (block.act1, block.act2, block.act3)] == [nn.Identity, nn.SiLU, nn.Identity]


def test_no_padded_average_pool_gets_the_layout_whose_gradient_cuda_gets_wrong():
    block, layouts = RobustResBlock(32, 16, stride=2).to(memory_format=torch.channels_last), []
    block.pool.register_forward_pre_hook(lambda _, inputs: layouts.append(inputs[0].is_contiguous()))
    block(torch.rand(2, 32, 8, 8).to(memory_format=torch.channels_last))
    assert layouts == [True]
