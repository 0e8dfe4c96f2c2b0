"""DDP and FSDP2 in two processes that talk over loopback, against one process."""

import copy
import itertools
import multiprocessing
import os
import pickle
import sys
import weakref
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import frame_kernels as fk
from frame_kernels.integrations.gradient import add_gradient
from frame_kernels.runtime.ranks import balanced
from tests import recipes
from tests.integrations import frameworks
from tests.networks import COMPUTED, Network, batch, gradients, gradients_of, task_loss
from tests.oracle import error


class Pair:
    """Two ranks that outlive a test, as starting them takes seconds."""

    def __init__(self, device, folder):
        self.device, self.folder, self.pools = device, folder, []
        self.nccl = device == "cuda" and torch.cuda.device_count() > 1
        self.starts = itertools.count()

    def run(self, function, *arguments):
        if not self.pools:
            context = multiprocessing.get_context("spawn")
            store = self.folder / f"store{next(self.starts)}"
            self.pools = [
                ProcessPoolExecutor(1, context, join, (rank, store, self.nccl)) for rank in (0, 1)
            ]
        futures = [pool.submit(function, self.device, *arguments) for pool in self.pools]
        try:
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
        except BaseException:
            self.stop()  # the other rank may be waiting for this one
            raise

    def stop(self):
        for pool in self.pools:
            for process in pool._processes.values():
                process.kill()
            pool.shutdown()
        self.pools = []


def join(rank, store, nccl):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    torch.set_num_threads(1)
    if nccl:
        torch.cuda.set_device(rank)
    dist.init_process_group("nccl" if nccl else "gloo", store.as_uri(), rank=rank, world_size=2)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def pair(request, tmp_path_factory):
    pair = Pair(request.param, tmp_path_factory.mktemp("ranks"))
    yield pair
    pair.stop()


@pytest.fixture
def sharding_pair(pair):
    if pair.device == "cuda" and not pair.nccl:
        pytest.skip("needs two GPUs")
    return pair


class Objective(Network):
    """Has a layer that forward does not use, and can add the penalty itself.

    That layer has absolute bounds and a pull, and the others' bounds follow them.
    """

    def __init__(self, device):
        super().__init__()
        self.unused = nn.Linear(5, 7, bias=False)
        self.norm = nn.BatchNorm1d(7, affine=False, track_running_stats=False)
        self.double().to(device)

    def forward(self, x, term=None):
        loss = super().forward(x).square().mean()
        return loss if term is None else loss + term()


def regularize(model, **options):
    return fk.FrameRegularizer(model, strength=0.5, **options)


def own_half(x):
    return x.chunk(2)[dist.get_rank()]


def whole_gradients(model):
    found = [
        p.grad.full_tensor() if p.grad is not None else p.new_zeros(p.shape).full_tensor()
        for p in model.parameters()
    ]
    return torch.cat([gradient.flatten() for gradient in found])


def check_ddp(device, split, place, options, selection):
    alone, x = Objective(device), batch(device).double()
    if selection:
        alone.unused.requires_grad_(False)
    wrapped = DistributedDataParallel(copy.deepcopy(alone), bucket_cap_mb=1e-4, **options)
    regularizer = regularize(wrapped, group=dist.group.WORLD if split else None, **selection)
    single = regularize(alone, **selection)
    assert regularizer.names == single.names
    term = regularizer
    if place == "compiled":
        term = torch.compile(regularizer, fullgraph=True, backend="aot_eager")
    wanted = gradients_of(alone, alone(x) + single())
    for _ in range(3):  # DDP rebuilds its buckets after the first step
        if place == "inside":
            loss = wrapped(own_half(x), term)
        elif place == "before":
            loss = term() + wrapped(own_half(x))
        else:
            loss = wrapped(own_half(x)) + term()
        assert error(gradients_of(wrapped, loss), wanted) < 1e-12
    with wrapped.no_sync():
        wrapped(own_half(x), term).backward()
    wrapped(own_half(x), term).backward()
    assert error(gradients(wrapped), 2 * wanted) < 1e-12
    assert error(term(), single()) < 1e-12


@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
@pytest.mark.parametrize(
    ("place", "options", "selection"),
    [
        ("after", {}, {}),
        ("before", {}, {}),
        ("compiled", {}, {}),
        ("after", {"gradient_as_bucket_view": True}, {}),
        ("inside", {"find_unused_parameters": True}, {}),
        ("inside", {"static_graph": True}, {}),
        ("after", {}, {"layers": "stem"}),  # one rank has no layer
        ("after", {}, {"layers": ["head", "unused"]}),  # one rank has a frozen layer alone
    ],
    ids=str,
)
def test_ddp(pair, split, place, options, selection):
    pair.run(check_ddp, split, place, options, selection)


def check_turns(wrapped, alone, regularizer, objective, gradients_in, done=0):
    """Two pieces to a step, so that turns fall on the one that is averaged and on the other."""
    x = batch(next(alone.parameters()).device).double()
    task, penalty = gradients_of(alone, alone(x)), gradients_of(alone, regularize(alone)())
    regularizer.resume(done)
    # With static_graph, DDP's first step cannot be under no_sync.
    for pieces in (1, 2, 2, 2):
        for piece in range(pieces):
            skips = piece < pieces - 1 and hasattr(wrapped, "no_sync")
            with wrapped.no_sync() if skips else nullcontext():
                loss = objective(own_half(x))
                loss.backward()
        turns = sum(call % 3 == 0 for call in range(done, done + pieces))
        done += pieces
        assert error(gradients_in(wrapped), pieces * task + 3 * turns * penalty) < 1e-12
        assert error(loss, alone(own_half(x)) + regularize(alone)()) < 1e-12
        wrapped.zero_grad()


def check_ddp_with_every(device, split, place, options, done):
    alone = Objective(device)
    wrapped = DistributedDataParallel(copy.deepcopy(alone), bucket_cap_mb=1e-4, **options)
    regularizer = regularize(wrapped, every=3, group=dist.group.WORLD if split else None)
    term = regularizer
    if place == "compiled":
        torch.compiler.reset()
        term = torch.compile(regularizer, fullgraph=True, backend="aot_eager")

    def objective(x):
        if split or dist.get_rank() == 0:
            term().item()
        return wrapped(x, term) if place == "inside" else wrapped(x) + term()

    check_turns(wrapped, alone, regularizer, objective, gradients, done)


@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
@pytest.mark.parametrize(
    ("place", "options", "done"),
    [
        ("after", {}, 0),
        ("compiled", {}, 0),
        ("after", {"gradient_as_bucket_view": True}, 0),
        ("inside", {"find_unused_parameters": True}, 0),
        ("inside", {"static_graph": True}, 0),
        ("inside", {"static_graph": True}, 1),
    ],
    ids=str,
)
def test_ddp_with_every(pair, split, place, options, done):
    pair.run(check_ddp_with_every, split, place, options, done)


def check_split(device):
    model = Objective(device)
    model.regularizer = regularize(model, group=dist.group.WORLD)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.regularizer().backward()
        computed = [p.grad is not None for p in twin.parameters() if p.ndim > 1]
        counts = torch.tensor(computed, dtype=torch.int32, device=device)
        dist.all_reduce(counts)
        assert any(computed)
        assert counts.tolist() == [1, 1, 1, 1]
    model.regularizer = regularize(model, group=dist.new_group([0, 1]))
    assert error(copy.deepcopy(model).regularizer(), regularize(model)()) < 1e-12
    assert torch.equal(model.regularizer.per_layer(), regularize(model).per_layer())


def test_split_computes_each_layer_on_one_rank(pair):
    pair.run(check_split)


def test_split_is_balanced_by_cost():
    assert balanced([1, 9, 2, 3, 4], 2) == [[0, 1], [2, 3, 4]]
    assert balanced([5], 3) == [[0], [], []]


def shard(model, **options):
    mesh = init_device_mesh(next(model.parameters()).device.type, (2,))
    for module in (model.stem, model.body[1], model):
        fully_shard(module, mesh=mesh, **options)
    return model


def check_fsdp(device, order, reshard, kind):
    def build():
        model = Objective(device)
        model.head.bias.requires_grad_(False)
        model.mix = nn.MultiheadAttention(3, 1).double().to(device)
        if kind:
            COMPUTED[kind](model.stem)
            COMPUTED[kind](model.head)
        return model

    alone, model, x = build(), build(), batch(device).double()
    single, regularizer = regularize(alone), regularize(model)
    shard(model, reshard_after_forward=reshard)
    if order == "before":
        regularizer = regularize(model)

    def step(model, x, regularizer):
        if order == "before":
            with torch.no_grad():
                model(x)  # which can leave gathered weights in place
            (regularizer() + model(x)).backward()
        elif order == "after":
            (model(x) + regularizer()).backward()
        elif order == "inside":
            model(x, regularizer).backward()
        else:
            loss, term = model(x), regularizer()
            loss.backward()
            term.backward()

    for _ in range(2):
        step(alone, x, single)
        step(model, own_half(x), regularizer)
        assert error(whole_gradients(model), gradients(alone)) < 1e-12
        for each in (alone, model):
            torch.optim.SGD(each.parameters(), lr=0.1).step()
            each.zero_grad()
    assert error(regularizer(), single()) < 1e-12
    assert regularizer.backends == single.backends


@pytest.mark.parametrize("reshard", [True, False], ids=["reshard", "keep"])
@pytest.mark.parametrize("order", ["before", "after", "inside", "separately"])
def test_fsdp(sharding_pair, order, reshard):
    sharding_pair.run(check_fsdp, order, reshard, None)


@pytest.mark.parametrize("kind", COMPUTED)
def test_fsdp_with_computed_weights(sharding_pair, kind):
    sharding_pair.run(check_fsdp, "before", True, kind)


def check_fsdp_with_every(device, place):
    alone, model = Objective(device), Objective(device)
    for each in (alone, model):
        COMPUTED["tanh"](each.head)
    regularizer = regularize(shard(model), every=3)

    def objective(x):
        regularizer().item()
        return model(x, regularizer) if place == "inside" else model(x) + regularizer()

    check_turns(model, alone, regularizer, objective, whole_gradients)


@pytest.mark.parametrize("place", ["after", "inside"])
def test_fsdp_with_every(sharding_pair, place):
    sharding_pair.run(check_fsdp_with_every, place)


def check_fsdp_mixed_precision(device):
    alone = Network().to(device)
    model = shard(copy.deepcopy(alone), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    regularizer = regularize(model)
    upstream = torch.tensor([0.0, 2, -3], device=device)
    wanted = gradients_of(alone, (regularize(alone).per_layer() * upstream).sum())
    for per_layer in (regularizer.per_layer, torch.compile(regularizer.per_layer, backend="eager")):
        loss = 0 * task_loss(model, batch(device))
        (loss + (per_layer() * upstream).sum()).backward()
        assert error(whole_gradients(model), wanted) < 1e-6
        model.zero_grad()
    torch.compile(regularizer, backend="aot_eager")().backward()
    assert error(whole_gradients(model), gradients_of(alone, regularize(alone)())) < 1e-6
    with pytest.raises(ValueError, match="layer 'stem' is sharded"):
        regularize(model, group=dist.group.WORLD)


@pytest.mark.oldest
def test_fsdp_penalises_the_unrounded_weights(sharding_pair):
    sharding_pair.run(check_fsdp_mixed_precision)


def check_fsdp_gathers(device, kind):
    model = Objective(device)
    if kind:
        COMPUTED[kind](model.stem)
        COMPUTED[kind](model.head)
    regularizer = regularize(shard(model))
    gathered, alive, full_tensor = [], [], DTensor.full_tensor

    def watched(sharded):
        whole = full_tensor(sharded).clone()  # gloo's thread lets go of the first in its own time
        gathered.append(weakref.ref(whole.untyped_storage()))
        alive.append(sum(storage() is not None for storage in gathered))
        return whole

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DTensor, "full_tensor", watched)
        value = regularizer()
        assert not any(storage() is not None for storage in gathered)
        for piece in value.grad_fn.shards:
            assert piece.to_local().untyped_storage().nbytes() < piece.numel() * piece.itemsize
        value.backward()
    assert len(alive) >= 4
    assert max(alive) <= (2 if kind else 1)  # a computed weight's gradient, and its original


@pytest.mark.parametrize("kind", [None, "tanh"])
def test_fsdp_holds_one_whole_layer_at_a_time(sharding_pair, kind):
    sharding_pair.run(check_fsdp_gathers, kind)


def check_dtensor(device, axis):
    torch.manual_seed(0)
    whole = torch.randn(5, 3, 2, 2, dtype=torch.float64).to(device).requires_grad_()
    sharded = distribute_tensor(whole.detach(), init_device_mesh(device, (2,)), [Shard(axis)])
    sharded.requires_grad_()

    def derivatives(function, weight):
        value = function(weight)
        (plain,) = torch.autograd.grad(value, weight, retain_graph=True)
        (first,) = torch.autograd.grad(value, weight, create_graph=True)
        return value, plain, torch.autograd.grad(first, weight, weight.detach())[0]

    for function in (fk.frame_penalty, lambda weight: torch.dot(*fk.gram_row_sums(weight))):
        value, *found = derivatives(function, sharded)
        found = [value, *(derivative.full_tensor() for derivative in found)]
        for own, wanted in zip(found, derivatives(function, whole), strict=True):
            assert error(own, wanted) < 1e-12


@pytest.mark.parametrize("axis", [0, 1])
def test_dtensor_with_second_derivatives(sharding_pair, axis):
    sharding_pair.run(check_dtensor, axis)


def check_recipe(device, snippet):
    recipes.run(snippet)


@pytest.mark.parametrize("snippet", recipes.DISTRIBUTED, ids=range(len(recipes.DISTRIBUTED)))
def test_recipe(sharding_pair, snippet):
    if sharding_pair.device == "cpu" and torch.cuda.is_available():
        pytest.skip("the recipes choose the GPU")
    sharding_pair.run(check_recipe, snippet)


def check_reentrant_checkpointing(device):
    alone, x = frameworks.Model(reentrant=True).to(device), torch.randn(4, 4).to(device)
    wrapped = DistributedDataParallel(copy.deepcopy(alone))
    wanted = gradients_of(alone, alone(x)["loss"] + regularize(alone)())
    for _ in range(3):
        regularize(wrapped)().backward()
        wrapped(own_half(x))["loss"].backward()
        assert error(gradients(wrapped), wanted) < 1e-5
        wrapped.zero_grad()


def test_ddp_with_reentrant_checkpointing(pair):
    pair.run(check_reentrant_checkpointing)


def check_framework(_, train):
    for reentrant in (False, True):
        frameworks.check_step(train, reentrant, clip=0.1)
    frameworks.check_constraint(train)
    frameworks.check_every(train)
    if train is frameworks.with_lightning:
        with pytest.raises(ValueError, match="group= needs DDP"):
            frameworks.check_step(train, regularizer=partial(regularize, group=dist.group.WORLD))


@pytest.mark.parametrize("train", [frameworks.with_lightning, frameworks.with_trainer])
def test_frameworks(pair, train):
    if pair.device != "cpu":
        pytest.skip("they train on the CPU")
    pair.run(check_framework, train)


def check_constraint(device, kind, bounds):
    def build():
        model = Network()
        model.mix = nn.MultiheadAttention(4, 1)
        return model.double().to(device)

    def trained(model, x, make=torch.optim.SGD):
        optimizer = make(model.parameters(), lr=0.05)
        fk.FrameConstraint(model, bounds, optimizer=optimizer)
        for _ in range(4):
            optimizer.zero_grad()
            (-task_loss(model, x)).backward()
            with torch.no_grad():
                model(x)  # under FSDP2, the root's weights stay gathered
            optimizer.step()
        fk.project_(model, bounds)
        whole = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
        return nn.utils.parameters_to_vector(whole).detach()

    x, make = batch(device).double(), torch.optim.SGD
    if kind == "zero":
        make = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.SGD)
    model = (
        shard(build())
        if kind == "fsdp"
        else DistributedDataParallel(build(), find_unused_parameters=True)
    )
    weights = trained(model, own_half(x), make)
    frameworks.assert_equal_on_all_ranks(weights)
    assert error(weights, trained(build(), x)) < 1e-6


@pytest.mark.parametrize("bounds", [(1, 1), (0.25, 0.5)], ids=str)
@pytest.mark.parametrize("kind", ["ddp", "zero", "fsdp"])
def test_the_constraint_keeps_ranks_equal_and_as_one_process(sharding_pair, kind, bounds):
    sharding_pair.run(check_constraint, kind, bounds)


def check_fsdp_with_altered_weights(device):
    import peft
    from timm.layers import ScaledStdConv2d

    def build():
        model = Network()
        model.stem = ScaledStdConv2d(2, 5, 3)
        config = peft.LoraConfig(target_modules=["head"], use_dora=True, init_lora_weights=False)
        return peft.inject_adapter_in_model(config, model).requires_grad_().double().to(device)

    alone, model = build(), shard(build())
    model(batch(device).double())  # which leaves the root's weights gathered
    regularizer = regularize(model, merge_adapters=True)
    model.reshard()
    optimizer = torch.optim.SGD(model.parameters())
    model.head.base_layer.bias.grad = torch.zeros_like(model.head.base_layer.bias)
    add_gradient(regularizer, optimizer, None)
    wanted = gradients_of(alone, regularize(alone, merge_adapters=True)())
    assert error(whole_gradients(model), wanted) < 1e-10


def test_fsdp_with_adapters_and_standardised_weights(sharding_pair):
    sharding_pair.run(check_fsdp_with_altered_weights)


def check_ddp_that_cannot_see_the_penalty(device):
    wrapped = DistributedDataParallel(Objective(device), find_unused_parameters=True)
    loss = wrapped(batch(device).double()) + regularize(wrapped)()
    with pytest.raises(RuntimeError, match="ready only once"):
        loss.backward()


def test_unused_layer_outside_the_search_for_unused_parameters_is_an_error(pair):
    pair.run(check_ddp_that_cannot_see_the_penalty)
    pair.stop()  # DDP has given up halfway through a step
