"""Bad input gets an error that names the culprit and the way out, and changes nothing."""

import math
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import frame_kernels as fk
from frame_kernels.runtime.parts import plan_of_shapes
from tests.networks import Network, gradients
from tests.oracle import error

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(quantiz|[Ss]parse|nested|zero-element|Lazy modules|torch.jit)"
)

BAD_BOUNDS = [(0, 0), (-1, 1), (2, 1), (1, math.inf), (math.nan, 1), (1, math.nan)]
BAD_WEIGHTS = {
    "integer": (lambda: torch.ones(3, 4, dtype=torch.int32), "has dtype torch.int32; use"),
    "boolean": (lambda: torch.ones(3, 4, dtype=torch.bool), "has dtype torch.bool; use"),
    "complex": (lambda: torch.ones(3, 4, dtype=torch.cfloat), "has dtype torch.complex64; use"),
    "float8": (lambda: torch.ones(3, 4).to(torch.float8_e5m2), "has dtype torch.float8_e5m2; use"),
    "sparse": (lambda: torch.ones(3, 4).to_sparse(), "has layout .*to_dense"),
    "csr": (lambda: torch.ones(3, 4).to_sparse_csr(), "has layout .*to_dense"),
    "quantized": (
        lambda: torch.quantize_per_tensor(torch.ones(3, 4), 0.1, 0, torch.qint8),
        "is quantized; regularize the model before",
    ),
    "nested": (lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]), "is a nested"),
    "meta": (lambda: torch.ones(3, 4, device="meta"), "is on the meta device.*load"),
    "lazy": (nn.UninitializedParameter, "is lazy.*run one forward pass"),
    "empty": (lambda: torch.ones(0, 4), "is empty.*leave it out"),
    "vector": (lambda: torch.ones(4), "must have 2 dimensions"),
    "six_axes": (lambda: torch.ones([1] * 6), "must have 2 dimensions"),
    "missing": (lambda: None, "must be a tensor"),
    "huge": (lambda: torch.ones(()).expand(2**17, 2**17), "needs .* GiB.*limit.*leave it out"),
}


@pytest.mark.parametrize("bounds", BAD_BOUNDS, ids=str)
def test_bounds_out_of_range(bounds):
    with pytest.raises(ValueError, match="bounds must be finite with 0 <= A <= B and B > 0"):
        fk.frame_penalty(torch.ones(2, 2), bounds)
    with pytest.raises(ValueError, match="bounds must be finite with 0 <= A <= B and B > 0"):
        fk.FrameRegularizer(Network(), bounds)
    with pytest.raises(ValueError, match=r"bounds\['head'\] must be finite"):
        fk.FrameRegularizer(Network(), {"head": bounds})


@pytest.mark.parametrize("bounds", [1, (1,), (1, 2, 3), "12", ("1", "2")], ids=repr)
def test_bounds_that_are_no_pair(bounds):
    with pytest.raises(TypeError, match="bounds must be a pair"):
        fk.FrameRegularizer(Network(), bounds)


@pytest.mark.parametrize("function", [fk.frame_penalty, fk.gram_row_sums])
@pytest.mark.parametrize("kind", BAD_WEIGHTS)
def test_bad_weight(function, kind):
    make, message = BAD_WEIGHTS[kind]
    with pytest.raises((TypeError, ValueError), match=f"weight {message}"):
        function(make())


@pytest.mark.parametrize("kind", BAD_WEIGHTS)
def test_bad_layer_is_named_and_nothing_changes(kind):
    make, message = BAD_WEIGHTS[kind]
    model = Network()
    regularizer = fk.FrameRegularizer(model)
    regularizer().backward()
    before = model.stem.weight.clone(), gradients(model.stem)
    model.head._parameters["weight"] = make()
    for call in (regularizer, regularizer.per_layer, lambda: fk.FrameRegularizer(model)()):
        with pytest.raises((TypeError, ValueError), match=f"layer 'head' {message}"):
            call()
    torch.testing.assert_close((model.stem.weight, gradients(model.stem)), before, rtol=0, atol=0)
    assert fk.FrameRegularizer(model, exclude="head")().isfinite()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.LazyLinear(3), "is lazy"),
        (lambda: nn.LazyConv2d(3, 3), "is lazy"),
        (lambda: nn.LazyConvTranspose1d(3, 3), "is lazy"),
        (lambda: torch.ao.nn.quantized.Conv2d(3, 3, 3), "is quantized"),
        (lambda: torch.ao.nn.quantized.dynamic.Linear(3, 3), "is quantized"),
        (lambda: nn.Linear(0, 3), "is empty"),
    ],
)
def test_bad_module_is_refused_unless_excluded(make, message):
    model = nn.ModuleDict({"good": nn.Linear(2, 2), "bad": make()})
    with pytest.raises((TypeError, ValueError), match=f"layer 'bad' {message}"):
        fk.FrameRegularizer(model)
    assert fk.FrameRegularizer(model, exclude="bad").names == ["good"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": 3}, "groups=3 does not divide .*pass the layer's own"),
        ({"groups": 0}, "groups must be an integer of at least 1"),
        ({"groups": 2.0}, "groups must be an integer"),
        ({"stride": (1, 1, 1)}, "stride .* one integer per axis"),
        ({"stride": ()}, "stride .* one integer per axis"),
        ({"stride": 0}, "stride .* at least 1"),
        ({"stride": (2, -1)}, "stride .* at least 1"),
        ({"stride": 1.5}, "stride .* integers"),
        ({"dilation": 0}, "dilation .* at least 1"),
        ({"side": "left"}, "side must be one of"),
        ({"backend": "fast"}, "backend must be one of"),
    ],
    ids=str,
)
@pytest.mark.parametrize("function", [fk.frame_penalty, fk.gram_row_sums])
def test_bad_geometry(function, options, message):
    with pytest.raises(ValueError, match=message):
        function(torch.ones(4, 2, 3, 3), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": "haed"}, "'haed' in layers names no layer; choose among 'stem'"),
        ({"layers": ["stem", "haed"]}, "'haed' in layers names no layer"),
        ({"exclude": "haed"}, "'haed' in exclude names no layer"),
        ({"exclude": "body"}, r"'body' in exclude names no layer; use 'body\.\*'"),
        ({"layers": nn.Conv3d}, "leave no layer; choose among"),
        ({"layers": []}, "leave no layer"),
        ({"layers": lambda name, module: False}, "leave no layer"),
        ({"exclude": "*"}, "leave no layer"),
        ({"layers": 3}, "layers must be a name pattern"),
        ({"exclude": [nn.Linear(1, 1)]}, "exclude must be a name pattern"),
        ({"bounds": {"haed": (1, 2)}}, "'haed' in bounds names no layer"),
        ({"bounds": {"*": (1, 2), "head": (1, 3)}}, "applies to no layer.*narrower rules first"),
        ({"strength": -1}, "strength must be finite and at least 0"),
        ({"strength": math.nan}, "strength must be finite"),
        ({"strength": torch.ones(())}, "strength must be a number.*multiply"),
        ({"weighting": "mean"}, "weighting must be"),
        ({"group": "world"}, "group must be a process group"),
    ],
)
def test_bad_regularizer_argument(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fk.FrameRegularizer(Network(), **options)


def test_model_without_layers():
    with pytest.raises(TypeError, match=r"model must be an nn\.Module"):
        fk.FrameRegularizer(Network().parameters())
    with pytest.raises(ValueError, match="has no Linear"):
        fk.FrameRegularizer(nn.LSTM(2, 2))


def test_weight_made_by_an_unknown_hook():
    model = Network()
    model.head.raw = model.head._parameters.pop("weight")
    model.head.weight = model.head.raw.tanh()
    model.head.register_forward_pre_hook(lambda m, _: setattr(m, "weight", m.raw.tanh()))
    with pytest.raises(TypeError, match=r"layer 'head'.*stale.*parametrize"):
        fk.FrameRegularizer(model)


def test_workspace_limit():
    layer = nn.Linear(16384, 16384, device="meta")
    plan_of_shapes(fk.FrameRegularizer(layer)._job, [layer.weight])
    narrow = torch.ones(()).expand(2, 2**17)
    with pytest.raises(ValueError, match="smaller side"):
        fk.frame_penalty(narrow, side="input")
    with pytest.raises(ValueError, match="smaller side"):
        torch.func.grad(lambda w: fk.frame_penalty(w, side="input"))(narrow)


@pytest.mark.parametrize("kept", [0, 16])
def test_weight_whose_memory_was_freed(target, kept):
    layer = nn.Conv2d(3, 4, 3).to(target.device)
    regularizer = fk.FrameRegularizer(layer, backend=target.backend)
    regularizer()
    layer.weight.untyped_storage().resize_(kept)
    with pytest.raises((ValueError, RuntimeError), match=r"freed|storage"):
        regularizer()


def test_only_the_reference_reads_a_subclass(target):
    weight = torch.randn(3, 4, dtype=torch.float64, device=target.device)
    radius = (weight @ weight.T).fill_diagonal_(0).abs().sum(1)
    negated = torch.complex(weight, -weight).conj().imag
    assert negated.is_neg()
    for unreadable in (TwoTensor(weight, weight.clone()), negated):
        found = fk.gram_row_sums(unreadable)[1]
        assert error(getattr(found, "a", found), radius) < 1e-12
        if target.backend != "torch":
            with pytest.raises(TypeError, match=r"cannot read the memory of weight.*'auto'"):
                fk.frame_penalty(unreadable, backend=target.backend)


OUT_OF_MEMORY = """
import resource, torch, frame_kernels as fk
small, large = torch.ones(4, 4), torch.ones(()).expand(16384, 16384).requires_grad_()
before = fk.frame_penalty(small)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20), resource.RLIM_INFINITY))
for backend in fk.available_backends("cpu"):
    for weight in (large, large.detach()):
        try:
            fk.frame_penalty(weight, backend=backend)
        except RuntimeError as error:
            assert "allocate" in str(error), error
        else:
            raise SystemExit("it fitted")
assert large.grad is None and fk.frame_penalty(small) == before
"""


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space as Linux does")
def test_failed_allocation_is_an_exception():
    subprocess.run([sys.executable, "-c", OUT_OF_MEMORY], check=True)
