import copy
import itertools
import math

import pytest
import torch
from torch import nn

import frame_kernels as fk
from tests import oracle
from tests.jacobians import circular_matrix, random_layer, roomy_grid, smaller_gram

RIVALS = [
    fk.HypersphericalEnergy,
    fk.WeightOrthogonalization,
    fk.SRIP,
    fk.OrthogonalConvolutions,
    fk.FlattenedFrameRegularizer,
]
every_rival = pytest.mark.parametrize("rival", RIVALS)
seeds = pytest.mark.parametrize("seed", range(20))


def blocks(layer):
    return layer.weight.chunk(getattr(layer, "groups", 1))


def flattened_matrix(layer):
    matrix = torch.block_diag(*(block.flatten(1) for block in blocks(layer)))
    return matrix.T if getattr(layer, "transposed", False) else matrix


def excess(matrix):
    gram = smaller_gram(matrix)
    return gram - torch.eye(len(gram))


def assert_same(actual, wanted, layer, tolerance=1e-11):
    assert oracle.error(actual, wanted) < tolerance
    gradients = [torch.autograd.grad(value, layer.weight)[0] for value in (actual, wanted)]
    assert oracle.error(*gradients) < tolerance


def small_model():
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ConvTranspose2d(8, 4, 3), nn.Linear(5, 7))


@seeds
def test_energy_is_the_mean_inverse_distance(seed):
    layer = random_layer(seed)
    inverses = []
    for block in blocks(layer):
        filters = block.unbind(1 if getattr(layer, "transposed", False) else 0)
        for a, b in itertools.permutations(filters, 2):
            inverses.append(1 / (a / a.norm() - b / b.norm()).norm().clamp(min=1e-3))
    actual = fk.HypersphericalEnergy(layer)()
    if inverses and filters[0].numel() > 1:
        assert_same(actual, torch.stack(inverses).mean(), layer, 1e-9)
    else:  # a constant
        assert actual.item() == pytest.approx(
            sum(i.item() for i in inverses) / (len(inverses) or 1)
        )


@seeds
def test_weight_orthogonalization_is_the_frobenius_norm(seed):
    layer = random_layer(seed)
    wanted = 0.01 * excess(flattened_matrix(layer)).norm()
    assert_same(fk.WeightOrthogonalization(layer)(), wanted, layer)


@seeds
def test_srip_is_the_spectral_norm(seed):
    layer = random_layer(seed)
    nn.init.normal_(layer.weight)
    wanted = 0.01 * torch.linalg.matrix_norm(excess(flattened_matrix(layer)), 2)
    assert_same(fk.SRIP(layer, iterations=500)(), wanted, layer, 1e-8)


def test_srip_follows_a_changing_weight_through_bad_steps():
    layer = nn.Linear(6, 6)
    regularizer = fk.SRIP(layer, strength=1)
    nn.init.eye_(layer.weight)
    assert regularizer() == 0
    nn.init.constant_(layer.weight, math.nan)
    assert regularizer().isnan()
    nn.init.normal_(layer.weight)
    with torch.inference_mode():
        for _ in range(50):
            regularizer()
    assert_same(regularizer(), torch.linalg.matrix_norm(excess(layer.weight), 2), layer, 1e-5)


@seeds
@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_orthogonal_convolutions_is_the_norm_per_position(seed, backend):
    layer = random_layer(seed)
    grid = roomy_grid(layer)
    wanted = 0.01 * excess(circular_matrix(layer, grid)).norm() / math.sqrt(math.prod(grid))
    assert_same(fk.OrthogonalConvolutions(layer, backend=backend)(), wanted, layer)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("size", [1, 3])
def test_orthogonal_convolutions_is_the_self_convolution_over_several_tiles(backend, size):
    layer = nn.Conv2d(150, 101, size)
    weight = layer.weight.double()
    z = nn.functional.conv2d(weight, weight, padding=size - 1)
    z[:, :, size - 1, size - 1] -= torch.eye(101)
    actual = fk.OrthogonalConvolutions(layer, strength=1, backend=backend)()
    assert_same(actual, z.norm(), layer, 1e-5)


def test_orthogonal_convolutions_on_every_back_end(target):
    layer = nn.Conv2d(6, 8, 3, 2, groups=2)
    grid = roomy_grid(layer)
    exact = copy.deepcopy(layer).double()
    wanted = excess(circular_matrix(exact, grid)).norm() / math.sqrt(math.prod(grid))
    actual = fk.OrthogonalConvolutions(
        layer.to(target.device), strength=1, backend=target.backend
    )()
    (actual + wanted).backward()
    assert oracle.error(actual, wanted) < target.tolerance()
    assert oracle.error(layer.weight.grad, exact.weight.grad) < target.tolerance()


@seeds
def test_flattened_frame_penalty(seed):
    layer = random_layer(seed)
    gram = smaller_gram(flattened_matrix(layer))
    diagonal, radius = gram.diag(), (gram - gram.diag().diag()).abs().sum(1)
    wanted = ((0.7 - diagonal + radius).relu() ** 2 + (diagonal + radius - 0.8).relu() ** 2).mean()
    regularizer = fk.FlattenedFrameRegularizer(layer, (0.7, 0.8), strength=2)
    rows = len(gram) // getattr(layer, "groups", 1)
    assert regularizer().item() == pytest.approx(2 * wanted.item() / rows, rel=1e-11)
    assert_same(regularizer.per_layer()[0], wanted, layer)


@every_rival
def test_selection_strength_and_random_state(rival, device):
    model = small_model().to(device)
    state = torch.get_rng_state()
    everything = rival(model).per_layer()
    regularizer = rival(model, strength=3, layers=["0", nn.Linear], exclude="2")
    assert regularizer.names == ["0"]
    torch.testing.assert_close(regularizer.per_layer(), everything[:1])
    torch.testing.assert_close(rival(model, strength=3)(), 3 * rival(model, strength=1)())
    assert torch.equal(state, torch.get_rng_state())


@every_rival
@pytest.mark.parametrize("start", [nn.init.zeros_, nn.init.ones_, nn.init.dirac_])
def test_degenerate_weights_have_a_finite_gradient(rival, start):
    layer = nn.Conv2d(4, 4, 3)
    start(layer.weight)
    value, gradient = (penalty := rival(layer)()), torch.autograd.grad(penalty, layer.weight)[0]
    assert value.isfinite() and gradient.isfinite().all()


@every_rival
def test_half_weights_and_autocast_compute_in_float32(rival):
    model = small_model().bfloat16()
    with torch.autocast("cpu"):
        actual = rival(model).per_layer()
    torch.testing.assert_close(actual, rival(model.float()).per_layer())


@every_rival
def test_nan_shows_and_meta_weights_are_refused(rival):
    model = small_model()
    regularizer = rival(model)
    model[1].weight.data[0, 0, 0, 0] = math.nan
    assert regularizer.per_layer().isfinite().tolist() == [True, False, True]
    model.to("meta")
    with pytest.raises(ValueError, match="layer '0' is on the meta device"):
        regularizer()
