"""Models as they come, the choice of layers, and the regularizer as an object."""

import copy
import fnmatch
import io
import pickle
from collections import UserDict, UserList
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import frame_kernels as fk
from frame_kernels.model import rules
from tests import oracle
from tests.networks import (
    COMPUTED,
    HOOK_WARNING,
    Network,
    dense_penalties,
    gradients_of,
    layers_of,
)
from tests.oracle import Case, error

NAMES = ["stem", "body.1", "head"]


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, NAMES),
        ({"layers": "body.*"}, ["body.1"]),
        ({"layers": nn.Conv2d}, ["stem", "body.1"]),
        ({"layers": (nn.Conv1d, nn.Linear)}, ["head"]),
        ({"layers": lambda name, module: module.weight.shape[0] > 3}, ["stem", "body.1"]),
        ({"layers": ["head", "stem"]}, ["stem", "head"]),
        ({"layers": nn.Conv2d, "exclude": "stem"}, ["body.1"]),
        ({"exclude": nn.Sequential}, ["stem", "head"]),
        ({"layers": nn.Sequential}, ["body.1"]),
        ({"layers": UserList(["h[e]ad", "*m"]), "exclude": UserList()}, ["stem", "head"]),
    ],
)
def test_selection(options, names):
    model = Network()
    regularizer = fk.FrameRegularizer(model, **options)
    assert regularizer.names == names
    wanted = dense_penalties(model, None)[[NAMES.index(name) for name in names]]
    assert error(regularizer.per_layer(), wanted) < 1e-5


def test_bounds_per_layer():
    model = Network()
    regularizer = fk.FrameRegularizer(model, {"stem": (1, 1), nn.Conv2d: (0.1, 0.2)})
    bounds = [(1, 1), (0.1, 0.2), None]
    assert regularizer.bounds == dict(zip(NAMES, bounds, strict=True))
    for value, layer, own in zip(regularizer.per_layer(), layers_of(model), bounds, strict=True):
        case = Case(layer.weight.shape, getattr(layer, "stride", 1))
        assert error(value, oracle.penalty(layer.weight, case, own)) < 1e-5


def test_bounds_by_container_and_from_a_configuration_library():
    pair = UserList([1, 2])  # as Hydra's, neither a list nor a dict
    assert set(fk.FrameRegularizer(Network(), pair).bounds.values()) == {(1, 2)}
    bounds = fk.FrameRegularizer(Network(), UserDict({nn.Sequential: pair})).bounds
    assert bounds == {"stem": None, "body.1": (1, 2), "head": None}


def test_the_type_of_a_layer_does_not_reach_the_layers_inside_it():
    model = nn.MultiheadAttention(4, 2)
    assert fk.FrameRegularizer(model, exclude=nn.MultiheadAttention).names == ["out_proj"]


@pytest.mark.parametrize("rule", ["{}.0", "{}.*"])
def test_a_rule_for_each_layer_takes_linear_work(rule, monkeypatch):
    tried = []
    monkeypatch.setattr(rules, "fnmatchcase", lambda *a: tried.append(a) or fnmatch.fnmatchcase(*a))
    model = nn.Sequential(*(nn.Sequential(nn.Linear(1, 1)) for _ in range(100)))
    bounds = {rule.format(i): (i, 100) for i in range(100)}
    found = fk.FrameRegularizer(model, bounds, layers=list(bounds)).bounds
    assert list(found.values()) == list(bounds.values())
    assert len(tried) <= 200


def test_excluding_one_name_of_a_tied_weight_excludes_it():
    shared = nn.Linear(2, 2)
    model = nn.ModuleDict({"a": shared, "b": shared, "c": nn.Linear(2, 2)})
    assert fk.FrameRegularizer(model, exclude="a").names == ["c"]
    assert fk.FrameRegularizer(model, layers="b").names == ["b"]


def test_repr():
    model = Network()
    model.twin, model.words = nn.Conv2d(2, 5, 3), nn.Embedding(3, 2)
    model.twin.weight = model.stem.weight
    regularizer = fk.FrameRegularizer(model, strength=2, layers=nn.Conv2d, exclude="body.1")
    assert repr(regularizer).splitlines() == [
        "FrameRegularizer(strength=2.0, weighting='log', backend='auto')",
        "  covers 1:",
        "    stem    Conv2d, bounds follow its scale, 0.3 x strength",
        "  passes over 4:",
        "    body.1  excluded",
        "    head    not selected",
        "    twin    tied to 'stem'",
        "    words   unsupported, in Embedding",
    ]


def test_wrappers_leave_names_alone():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = Network()
    wanted = fk.FrameRegularizer(model)()
    model.head = torch.compile(model.head)
    model.body = checkpoint_wrapper(model.body)
    regularizer = fk.FrameRegularizer(torch.compile(nn.DataParallel(model)))
    assert regularizer.names == NAMES
    assert error(regularizer(), wanted) < 1e-3
    assert fk.FrameRegularizer(nn.ModuleDict({"module": nn.Linear(2, 2)})).names == ["module"]


@pytest.mark.parametrize("options", [{}, {"kdim": 3, "vdim": 5}], ids=["packed", "separate"])
def test_attention_projections(device, options):
    model = nn.ModuleDict({"mix": nn.MultiheadAttention(4, 2, **options)}).double().to(device)
    mix = model["mix"]
    separate = [mix.q_proj_weight, mix.k_proj_weight, mix.v_proj_weight]
    weights = [*(separate if options else mix.in_proj_weight.split(4)), mix.out_proj.weight]
    wanted = torch.stack([oracle.penalty(w.cpu(), Case(w.shape), None) for w in weights])
    regularizer = fk.FrameRegularizer(model)
    found = regularizer.per_layer()
    assert regularizer.names == ["mix.q_proj", "mix.k_proj", "mix.v_proj", "mix.out_proj"]
    assert not regularizer.passed_over
    assert error(found, wanted) < 1e-12
    assert error(gradients_of(model, found.sum()), gradients_of(model, wanted.sum())) < 1e-12


def test_gpt2(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=11, n_positions=4)
    model = transformers.GPT2LMHeadModel(config).double().to(device)
    regularizer = fk.FrameRegularizer(model)
    inner = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
    assert regularizer.names == [*(f"transformer.h.0.{name}" for name in inner), "lm_head"]
    assert list(regularizer.passed_over) == ["transformer.wpe"]
    for name, value in zip(regularizer.names, regularizer.per_layer(), strict=True):
        layer = model.get_submodule(name)
        basis = torch.eye(getattr(layer, "nx", 8), dtype=torch.float64, device=device)
        matrix = (layer(basis) - layer(0 * basis)).T.cpu()  # the map that the layer applies
        assert error(value, oracle.penalty(matrix, Case(matrix.shape), None)) < 1e-12


@pytest.mark.parametrize("name", ["test_efficientnet", "test_convnext", "test_vit"])
def test_timm(device, name):
    model = pytest.importorskip("timm").create_model(name).double().to(device)
    regularizer = fk.FrameRegularizer(model, (0.25, 0.5))
    assert [model.get_submodule(name) for name in regularizer.names] == layers_of(model)
    values = regularizer.per_layer()
    for layer, value in zip(layers_of(model), values, strict=True):
        options = {key: getattr(layer, key, 1) for key in ("stride", "dilation", "groups")}
        assert error(value, fk.frame_penalty(layer.weight, backend="torch", **options)) < 1e-10
    values.sum().backward()
    assert all(layer.weight.grad.any() for layer in layers_of(model))


@pytest.mark.filterwarnings(HOOK_WARNING)
def test_pruning_after_the_regularizer_is_built_and_under_another_hook():
    layer = nn.Linear(4, 3)
    regularizer = fk.FrameRegularizer(layer)
    regularizer()
    prune.l1_unstructured(nn.utils.weight_norm(layer), "weight_v", 0.3)
    layer.weight_v_orig.data.add_(0.1)
    direction = layer.weight_v_orig * layer.weight_v_mask
    weight = layer.weight_g * direction / direction.norm(dim=1, keepdim=True)
    assert error(regularizer.per_layer()[0], oracle.penalty(weight, Case((3, 4)), None)) < 1e-5


def test_parametrization_keeps_its_state_and_draws_no_random_numbers():
    class Counting(nn.Dropout):
        def forward(self, weight):
            self.calls += 1
            return super().forward(weight)

    model, counting = Network(), Counting()
    wanted = fk.FrameRegularizer(model)()
    counting.register_buffer("calls", torch.zeros(()))
    nn.utils.parametrize.register_parametrization(model.head, "weight", counting)
    calls = counting.calls.item()
    assert torch.equal(fk.FrameRegularizer(model)(), wanted)
    assert counting.calls == calls


@pytest.mark.filterwarnings(HOOK_WARNING)
@pytest.mark.parametrize("kind", COMPUTED)
@pytest.mark.parametrize("form", ["model", "parameters", "named", "groups"])
def test_parameter_groups_spare_covered_weights(form, kind):
    model = Network()
    COMPUTED[kind](model.stem)
    given = {
        "model": model,
        "parameters": model.parameters(),
        "named": model.named_parameters(),
        "groups": [{"params": child.parameters(), "lr": 0.5} for child in model.children()],
    }[form]
    groups = fk.FrameRegularizer(model, exclude="head").parameter_groups(given)
    optimizer = torch.optim.SGD(groups, lr=9 if form == "groups" else 0.5, weight_decay=1)
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    for name, parameter in model.named_parameters():
        decays = name.endswith("bias") or name == "head.weight"
        assert torch.equal(parameter, before[name] * (0.5 if decays else 1)), name


def test_parameter_groups_of_another_model():
    with pytest.raises(ValueError, match="holds no covered weight"):
        fk.FrameRegularizer(Network()).parameter_groups(Network().parameters())


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
def test_attribute_of_a_model_follows_its_copy(device, duplicate):
    model = Network().to(device)
    keys = list(model.state_dict())
    model.regularizer = fk.FrameRegularizer(
        model, {lambda name, _: name == "head": (1, 2)}, layers=lambda name, _: name != "stem"
    )
    wanted = model.regularizer()
    assert list(model.state_dict()) == keys
    twin = duplicate(model)
    model.head.weight.data.zero_()
    value = twin.regularizer()
    value.backward()
    assert torch.equal(value, wanted)
    assert twin.head.weight.grad.any()
    assert model.head.weight.grad is None


def test_threads(target):
    models = [Network(seed).to(target.device) for seed in range(2)]
    COMPUTED["spectral_norm"](models[0].stem)
    regularizers = [fk.FrameRegularizer(model, backend=target.backend) for model in models]

    def work(index):
        value = regularizers[index % 2]()
        weights = [p for p in models[index % 2].parameters() if p.ndim > 1]
        return value, torch.autograd.grad(value, weights)

    if target.simulated:
        pytest.skip("interpreters and emulators keep global state")
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(work, range(200)))
    torch.testing.assert_close(found, [work(0), work(1)] * 100, rtol=0, atol=0)
