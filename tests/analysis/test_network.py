import copy
import math
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
from timm.layers import StdConv2d
from torch import nn

import frame_kernels as fk
from frame_kernels.analysis import rules


class Net(nn.Module):
    """`function(x, *modules)`."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


def trained_norm(channels, kind=nn.BatchNorm2d):
    norm = kind(channels)
    norm.weight.data.normal_()
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.05, 2)
    return norm


def slope_at(model, x):
    jacobian = torch.autograd.functional.jacobian(model, x, vectorize=True)
    return torch.linalg.matrix_norm(jacobian.reshape(-1, x.numel()), 2).item()


def steepest(model, shape, steps=25):
    """The largest Jacobian that random points and gradient ascent on a secant find."""
    model = copy.deepcopy(model).eval()
    x, direction = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for _ in range(2))
    optimizer, found = torch.optim.Adam([x, direction], 0.3, maximize=True), 0.0
    for step in range(steps):
        if step % 6 == 0:
            found = max(found, slope_at(model, x.detach()))
        secant = (model(x + 0.05 * direction / direction.norm()) - model(x)).norm() / 0.05
        optimizer.zero_grad()
        secant.backward()
        optimizer.step()
        found = max(found, secant.item())
    return found


def in_place(x, first, second):
    y = first(x)
    y[:, :2] *= 3
    y += x
    return second(F.relu(y, inplace=True))


def hooked():
    layer = nn.Conv2d(4, 4, 1)
    layer.register_forward_hook(lambda module, args, y: 10 * y)
    return layer


class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)
        self.register_buffer("last", torch.zeros(1, 4, 6, 6))

    def forward(self, x):
        self.last = super().forward(x)
        return self.last


class Switching(nn.Linear):
    """Merges something into its weight when it leaves training, as some adapters do."""

    def train(self, mode=True):
        self.weight.data *= 10 ** (self.training - mode)
        return super().train(mode)


MEAN, DEVIATION = torch.tensor([[0.5, 0.4, 0.3, 0.2], [0.2, 0.3, 0.4, 0.5]])[..., None, None]
# Each with the least share of its bound that a Jacobian must reach: near 1 where it is linear.
MODELS = {
    "folded norm": (0.9, lambda: nn.Sequential(nn.Conv2d(4, 6, 3, 2, 1), trained_norm(6))),
    "folded, transposed": (
        0.9,
        lambda: nn.Sequential(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), trained_norm(6)),
    ),
    "norm across a Linear's positions": (
        0.99,
        lambda: nn.Sequential(nn.Flatten(1, 2), nn.Linear(6, 24), trained_norm(24, nn.BatchNorm1d)),
    ),
    "a layer used with its norm and without": (
        0.5,
        lambda: Net(lambda x, a, b: b(y := a(x)) + y, nn.Conv2d(4, 4, 1), trained_norm(4)),
    ),
    "circular": (0.99, lambda: nn.Conv2d(4, 3, 3, padding=1, padding_mode="circular")),
    "reflect": (0.45, lambda: nn.Conv2d(4, 3, 3, padding=1, padding_mode="reflect")),
    "own forward": (0.85, lambda: StdConv2d(4, 8, 3, padding=1)),
    "hook": (0.99, hooked),
    "output kept in a buffer": (0.99, Remembering),
    "its own switch to eval mode": (0.99, lambda: Switching(6, 6)),
    "MaxMin of a weight": (
        0.99,
        lambda: Net(lambda x, a, b: F.linear(x, b(a.weight)), nn.Linear(6, 4), fk.MaxMin()),
    ),
    "an axis gained": (0.99, lambda: Net(lambda x: (x[0] + MEAN[None]).mean(1))),
    "affine": (0.99, lambda: Net(lambda x: torch.addcmul(MEAN.type_as(x), DEVIATION, x, value=-3))),
    "norm": (0.99, lambda: Net(lambda x: x.norm(dim=1))),
    "old spectral norm": (0.99, lambda: nn.utils.spectral_norm(nn.Linear(6, 5))),
    "input normalisation": (0.99, lambda: Net(lambda x: (x - MEAN) / DEVIATION)),
    "broadcasts": (0.99, lambda: Net(lambda x: 2 - x[:, :1] * MEAN + MEAN[:, None, None])),
    "mean added back": (0.99, lambda: Net(lambda x: torch.add(x, x.mean((2, 3), True), alpha=2))),
    "concatenation": (0.99, lambda: Net(lambda x: torch.cat([x, 2 * x, x.flip(1)], 1))),
    "matrix on the left": (0.99, lambda: Net(lambda x, a: a.weight @ x, nn.Linear(6, 3))),
    "average pools": (
        0.9,
        lambda: nn.Sequential(nn.AvgPool2d(3, 1, 1, count_include_pad=False), nn.Dropout()),
    ),
    "adaptive pool": (0.99, lambda: nn.AdaptiveAvgPool2d((4, 1))),
    "pads": (0.99, lambda: nn.Sequential(nn.ReplicationPad2d(2), nn.ConstantPad2d(1, 5.0))),
    "upsampling": (0.9, lambda: nn.Upsample(scale_factor=2, mode="bilinear")),
    "max pool": (0.99, lambda: nn.MaxPool2d(3, 2, 1)),
    "dilated max pool": (0.65, lambda: nn.MaxPool2d(3, 2, 1, dilation=2)),
    "adaptive max pool": (0.99, lambda: nn.AdaptiveMaxPool2d((5, 3))),
    "in place": (0.15, lambda: Net(in_place, nn.Conv2d(4, 4, 3, padding="same"), nn.Linear(6, 2))),
    "classifier": (
        0.03,
        lambda: nn.Sequential(
            *(nn.Conv2d(4, 8, 3, padding=1), trained_norm(8), nn.GELU(), nn.PixelUnshuffle(2)),
            *(nn.Conv2d(32, 6, 1), fk.MaxMin(), nn.Flatten(), nn.Linear(54, 5), nn.LogSoftmax(1)),
        ),
    ),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.oldest
def test_no_jacobian_exceeds_the_bound_and_one_comes_near(name):
    share, build = MODELS[name]
    model, shape = build().double(), (1, 4, 6, 6)
    bound = float(fk.lipschitz_bound(model, torch.zeros(shape, dtype=torch.float64)))
    with torch.no_grad():
        model.eval()(torch.zeros(shape, dtype=torch.float64))  # leaves a weight that can be copied
    assert share * bound <= steepest(model, shape) <= bound * (1 + 1e-12)


def test_each_activations_constant_is_its_largest_slope():
    activations = [nn.ReLU(), nn.ReLU6(), nn.Tanh(), nn.Sigmoid(), nn.Hardsigmoid(), nn.Hardswish()]
    activations += [nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.SELU(), nn.ELU(2.0)]
    activations += [
        nn.CELU(2.0),
        nn.LeakyReLU(-3),
        nn.PReLU(init=2),
        nn.Softplus(2),
        nn.LogSigmoid(),
    ]
    model = Net(lambda x, *parts: [part(x) for part in parts], *activations).double()
    x = torch.linspace(-12, 12, 240_000, dtype=torch.float64, requires_grad=True)
    factors = fk.lipschitz_bound(model, x.detach()[:4]).factors
    for factor, y in zip(factors, model(x), strict=True):
        slope = torch.autograd.grad(y.sum(), x)[0].abs().max().item()
        assert 0.999 * factor.factor <= slope <= factor.factor * (1 + 1e-7), factor


def test_softmax_and_normalisations_at_their_steepest():
    for module, x in [(nn.Softmax(0), [9.0, 9, -9]), (nn.LayerNorm(3), [0.0, 0, 0])]:
        x = torch.tensor(x)
        assert float(fk.lipschitz_bound(module, x)) == pytest.approx(slope_at(module, x), rel=1e-5)


def test_orthogonal_layers_give_one_and_each_factor_is_printed():
    layers = [nn.Conv2d(3, 16, 4, 2, 1), fk.MaxMin()]
    for _ in range(6):
        layers += [nn.Conv2d(16, 16, 3, padding=1, padding_mode="circular"), fk.MaxMin()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 10))
    fk.init_tight_frame_(model, (1, 1))
    bound = fk.lipschitz_bound(model, torch.zeros(2, 3, 8, 8))
    assert 1 <= float(bound) < 1.0001 and f"{bound:.2f}" == "1.00"
    assert math.prod(x.factor for x in bound.factors) == pytest.approx(float(bound))
    lines = [line.split() for line in str(bound).splitlines()]
    assert [line[:2] for line in lines[1:3]] == [["0", "conv2d"], ["1", "MaxMin"]]
    assert len(lines) == len(model) + 1


def test_a_batch_norm_is_one_factor_with_its_layer_and_the_model_is_left_alone():
    model = nn.Sequential(nn.Conv2d(2, 3, 1), trained_norm(3), nn.Dropout(), fk.MaxMin(2))
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    bound = fk.lipschitz_bound(torch.compile(model), torch.zeros(1, 2, 4, 4))
    assert [x[:2] for x in bound.factors] == [("0", "conv2d + batch_norm"), ("3", "MaxMin")]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())
    assert all(module.training and "forward" not in vars(module) for module in model.modules())


class Gate(nn.Module):
    def forward(self, x):
        return x.mul_(3) if x.sum() >= 0 else x


def test_constants_stand_for_modules_even_if_they_branch_or_write_their_input():
    model = Net(lambda x, a, b: b(y := a(x)) + y, nn.Identity(), Gate())
    x = torch.ones(1, 3)
    with pytest.raises(ValueError, match=r"cannot trace.*constants"):
        fk.lipschitz_bound(model, x)
    for key in (Gate, "parts.1", model.parts[1]):
        assert float(fk.lipschitz_bound(model, x, constants={key: 3})) == pytest.approx(6)
    assert x.eq(1).all()
    for constants, message in [({nn.GELU: 1}, "matches no module"), ({Gate: -1}, "at least 0")]:
        with pytest.raises(ValueError, match=message):
            fk.lipschitz_bound(model, x, constants=constants)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x * x.sigmoid(), "mul in module '1' .Net. is a product of two branches"),
        (lambda x: x @ x.mT, "matmul .* product of two branches"),
        (lambda x: F.scaled_dot_product_attention(x, x, x), "is attention"),
        (lambda x: F.conv1d(torch.ones(4, 4), x), "another argument"),
        (lambda x: 1 / x, "reciprocal .* has no rule"),
        (lambda x: MEAN / x, "divides by a branch"),
        (lambda x: x.half().view(torch.bfloat16), "jumps"),
        (lambda x: x.to(torch.float8_e4m3fn).float(), "jumps"),
        (lambda x: x.long().float(), "integers"),
        (lambda x: x.max(1).indices.float(), "integers"),
        (lambda x: x * torch.randn(4), "is random"),
        (lambda x: F.dropout(x, 0.5), "dropout"),
        (lambda x: F.softplus(x, threshold=1), "jumps"),
        (lambda x: x * math.nan, "NaN"),
    ],
)
def test_what_has_no_constant_is_refused_by_name(function, message):
    with pytest.raises(ValueError, match=message):
        fk.lipschitz_bound(nn.Sequential(nn.Identity(), Net(function)), torch.ones(1, 4, 4))


def test_a_model_that_writes_its_input_and_its_own_state():
    class Rude(nn.Linear):
        def forward(self, x):
            self.weight.data *= 2
            self.seen.append(x)
            x += super().forward(x.relu_())
            return x

    model, x = nn.Sequential(Rude(4, 4), fk.MaxMin()), -torch.ones(1, 4)
    model[0].seen, before = [], model[0].weight.clone()
    fk.frame_report(model, x)
    assert x.eq(-1).all() and not model[0].seen and torch.equal(model[0].weight, before)
    model = Net(lambda x, a: x.add_(a(x.relu_())), nn.Linear(4, 4))
    wanted = 1 + torch.linalg.matrix_norm(model.parts[0].weight, 2).item()
    assert float(fk.lipschitz_bound(model, x)) == pytest.approx(wanted) and x.eq(-1).all()


def keeps_a_skip(x, module):
    module.function = lambda x: setattr(module, "skip", 10 * x) or x + 0
    return module(x) + module.skip


@pytest.mark.parametrize(
    ("outer", "inner", "message"),
    [
        (
            lambda x, m: m(x).x,
            lambda x: types.SimpleNamespace(x=x + 0),
            "returns a SimpleNamespace",
        ),
        (keeps_a_skip, None, "holds a tensor"),
        (lambda x, m: (m(x).mul_(10), x)[1], lambda x: x[:], "a view"),
        (lambda x, m: m(x) + x, lambda x: x.mul_(10) / 10, "changes its input"),
    ],
)
def test_a_constant_does_not_hide_what_its_module_does_on_the_side(outer, inner, message):
    with pytest.raises(ValueError, match=message):
        fk.lipschitz_bound(Net(outer, Net(inner)), torch.ones(3), constants={"parts.0": 1})


def test_a_hook_on_a_wrapper_is_refused():
    model = nn.DataParallel(nn.Linear(2, 2))
    model.register_forward_hook(lambda module, args, y: 10 * y)
    with pytest.raises(ValueError, match="around the model has a forward hook"):
        fk.lipschitz_bound(model, torch.ones(2))


def test_attention_modules_and_token_inputs_are_refused():
    with pytest.raises(ValueError, match=r"'self_attn'.* no finite constant"):
        fk.lipschitz_bound(nn.TransformerEncoderLayer(4, 2, 8), torch.ones(3, 1, 4))
    with pytest.raises(ValueError, match="no floating-point tensor"):
        fk.lipschitz_bound(nn.Embedding(3, 2), torch.zeros(2, dtype=torch.int64))


def test_every_rule_names_an_operation():
    assert {name for name in rules.RULES if not hasattr(torch.ops.aten, name)} == {"stated"}


def test_the_radius_is_reached_and_never_crossed():
    model = nn.Linear(2, 2, bias=False).double()
    model.weight.data = 3 * torch.eye(2, dtype=torch.float64)
    x, labels = torch.tensor([[2.0, 1], [2, 1], [1, 1], [math.nan, 0]]).double(), [0, 1, 0, 0]
    radius = fk.certified_radius(model(x), torch.tensor(labels), fk.lipschitz_bound(model, x[0]))
    assert radius.tolist() == pytest.approx([math.sqrt(0.5), 0, 0, 0])
    away = torch.tensor([-1, 1]).double() / math.sqrt(2) * radius[0]
    assert [model(x[0] + share * away).argmax() for share in (0.999, 1.001)] == [0, 1]


@pytest.mark.parametrize(
    ("shape", "labels", "lipschitz"),
    [
        ((2, 3), [0, 3], 1),
        ((2, 3), [0], 1),
        ((2, 1), [0, 0], 1),
        ((2, 3), [0.0, 1], 1),
        ((1, 3), [0], -1),
    ],
)
def test_bad_arguments_of_the_radius(shape, labels, lipschitz):
    with pytest.raises(ValueError, match="must"):
        fk.certified_radius(torch.ones(shape), torch.tensor(labels), lipschitz)


def test_maxmin_permutes_even_at_a_tie_and_pickles_by_its_public_name():
    x = torch.tensor([[1.0, 5, 2, 3, 4, 2]], requires_grad=True)
    assert fk.MaxMin()(x).tolist() == [[3, 5, 2, 1, 4, 2]]
    (gradient,) = torch.autograd.grad(fk.MaxMin()(x), x, torch.arange(6.0)[None])
    assert gradient.sort().values.tolist() == [list(range(6))]
    assert b"maxmin" not in pickle.dumps(fk.MaxMin())
    with pytest.raises(ValueError, match="even size"):
        fk.MaxMin()(x[:, :3])
