"""A model that changes after the regularizer is built: it is followed, or the layer is named."""

import copy
import gc
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import frame_kernels as fk
from tests.networks import Network
from tests.oracle import error


def network():
    model = Network()
    model.twin = nn.Linear(4, 3)
    model.twin.weight = model.head.weight
    return model


def replace_after_renumbering(model):
    del model.body[2]  # which gives the container a new dict
    model.body[1] = nn.Conv2d(5, 4, 2)


CHANGES = {
    "layer": (lambda m: setattr(m, "stem", nn.Conv2d(2, 5, 3)), "'stem' has been replaced"),
    "inner": (lambda m: m.body.__setitem__(1, nn.Conv2d(5, 4, 2)), "'body.1' has been replaced"),
    "block": (lambda m: setattr(m, "body", copy.deepcopy(m.body)), "'body.1' has been replaced"),
    "deleted": (lambda m: delattr(m, "stem"), "'stem' has been replaced"),
    "renumbered": (replace_after_renumbering, "'body.1' has been replaced"),
    "twin": (lambda m: setattr(m, "twin", nn.Linear(4, 3)), "'twin' has been replaced"),
    "untied": (lambda m: setattr(m.twin, "weight", copy.deepcopy(m.head.weight)), "'twin' is no"),
    "stride": (lambda m: setattr(m.stem, "stride", (1, 1)), "'stem' has a new stride"),
    "dilation": (lambda m: setattr(m.stem, "dilation", 2), "'stem' has a new stride"),
    "groups": (lambda m: setattr(m.body[1], "groups", 2), "'body.1' has a new stride"),
}


@pytest.mark.parametrize("kind", [fk.FrameRegularizer, fk.SRIP])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_named(change, kind):
    apply, message = CHANGES[change]
    model = network()
    regularizer = kind(model)
    regularizer()
    apply(model)
    for call in (regularizer, regularizer.per_layer, lambda: regularizer.parameter_groups(model)):
        with pytest.raises(RuntimeError, match=f"layer {message}.*build the regularizer"):
            call()


@pytest.mark.oldest
@pytest.mark.parametrize("change", ["layer", "inner", "untied", "stride"])
def test_a_change_is_named_under_compile(change):
    torch.compiler.reset()
    apply, message = CHANGES[change]
    model = network()
    regularizer = fk.FrameRegularizer(model)
    model.body = checkpoint_wrapper(model.body)
    compiled = torch.compile(lambda: regularizer(), fullgraph=True, backend="eager")
    assert torch.equal(compiled(), regularizer())
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled()
    if change == "inner":
        model.body._checkpoint_wrapped_module[1] = nn.Conv2d(5, 4, 2)
    else:
        apply(model)
    with pytest.raises(RuntimeError, match=message):
        compiled()


def test_harmless_changes_pass():
    model = network()
    regularizer = fk.FrameRegularizer(model, exclude="head")
    wanted, body = regularizer(), model.body
    model.stem.stride, body[0], model.head = 2, nn.ReLU(), nn.Linear(4, 9)
    model.stem, model.body = torch.compile(model.stem), nn.Sequential(checkpoint_wrapper(body))
    assert torch.equal(regularizer(), wanted)
    model.body[0] = nn.Identity()
    with pytest.raises(RuntimeError, match=r"'body\.1' has been replaced"):
        regularizer()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_watches_its_own_model(duplicate):
    model = network()
    model.regularizer = fk.FrameRegularizer(nn.DataParallel(model))
    wanted = model.regularizer()
    first, second = duplicate(model), duplicate(model)
    model.stem = first.stem = nn.Identity()
    assert torch.equal(second.regularizer(), wanted)
    with pytest.raises(RuntimeError, match="'stem' has been replaced"):
        first.regularizer()


def test_the_regularizer_does_not_keep_its_model_alive():
    model = Network()
    regularizer = model.regularizer = fk.FrameRegularizer(model)
    wanted, alive = regularizer(), weakref.ref(model)
    gc.disable()
    try:
        del model
        assert alive() is None
    finally:
        gc.enable()
    assert torch.equal(regularizer(), wanted)
    assert torch.equal(pickle.loads(pickle.dumps(regularizer))(), wanted)


def test_a_pickle_of_format_2_opens_and_notices_a_new_stride():
    model = torch.load(Path(__file__).with_name("format2.pt"), weights_only=False)
    assert error(model.regularizer(), torch.tensor(0.002937062269739533, dtype=float)) < 1e-12
    model[0].stride = (1, 1)
    with pytest.raises(RuntimeError, match="'0' has a new stride"):
        model.regularizer()
