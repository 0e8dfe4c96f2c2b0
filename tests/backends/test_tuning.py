"""Choosing by time, with a clock that each launch moves on by what the test says it costs."""

import functools
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import frame_kernels as fk
from frame_kernels.backends import choice
from frame_kernels.backends.gpu import cuda, triton_launch, tuning
from frame_kernels.backends.gpu.items import Tiles
from frame_kernels.backends.native import Unavailable
from frame_kernels.core import timing
from tests.conftest import INTERPRETING
from tests.oracle import Case, error, expected

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(not INTERPRETING, reason="needs Triton's interpreter")

CASE = Case((5, 7))
TABLE = ("triton", tuning.INTERPRETED)
CANDIDATES = [TABLE, *(("triton", tiles) for tiles in tuning.TRITON_TILES)]
CANDIDATES += [("cuda", tiles) for tiles in tuning.CUDA_TILES[torch.float16]]


class Device:
    """Launches are logged, and are run only once `computes` is set."""

    def __init__(self):
        self.now, self.launched, self.costs, self.faulty, self.computes = 0.0, [], {}, set(), False

    def run(self, name, run, call):
        self.launched.append((name, call.tiles))
        cost = self.costs.get((name, call.tiles), 1e-3)
        self.now += cost() if callable(cost) else cost
        if self.computes:
            run(call)

    def self_check(self, candidate, *_):
        self.now += 60  # compiling
        if candidate.tiles in self.faulty:
            raise Unavailable("it is off")


@pytest.fixture
def simulated(emulated_cuda, monkeypatch):
    device = Device()
    for name, module in (("triton", triton_launch), ("cuda", cuda)):
        monkeypatch.setitem(
            choice.BACKENDS, name, choice.BACKENDS[name]._replace(device_type="cpu")
        )
        monkeypatch.setattr(module, "run", functools.partial(device.run, name, module.run))
    monkeypatch.setattr(choice, "_obstacle", lambda *_: None)
    monkeypatch.setattr(choice, "_winners", {})
    monkeypatch.setattr(tuning, "self_check", device.self_check)
    monkeypatch.setattr(tuning, "_works", functools.cache(tuning._works.__wrapped__))
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: device.now))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    return device


def layer():
    linear = nn.Linear(*CASE.shape[::-1], bias=False)
    linear.weight.data = CASE.integers()
    return linear


def chosen(**options):
    regularizer = fk.FrameRegularizer(layer(), **options)
    (name,), (tiles,) = regularizer.backends, regularizer.tiles
    assert type(name) is str  # so that it can go into any checkpoint or log
    return name, tiles and Tiles(**tiles)


@pytest.mark.parametrize("winner", CANDIDATES, ids=str)
def test_the_first_call_keeps_the_fastest(simulated, winner):
    simulated.costs[winner] = 5e-4
    model = layer()
    regularizer = fk.FrameRegularizer(model, strength=1, weighting="sum")
    regularizer()
    assert set(simulated.launched) == set(CANDIDATES)
    assert regularizer.backends == [winner[0]]
    assert regularizer.tiles == [winner[1]._asdict()]
    simulated.launched, simulated.computes = [], True
    (2 * regularizer()).backward()
    assert simulated.launched == [winner]
    assert error(model.weight.grad, 2 * expected(model.weight.detach(), CASE)[1]) < 2e-3


def test_turning_it_off_goes_back_to_the_table(simulated, monkeypatch):
    simulated.costs[CANDIDATES[-1]] = 5e-4
    assert chosen() == CANDIDATES[-1]
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    simulated.launched.clear()
    assert chosen() == ("triton", None)
    fk.FrameRegularizer(layer())()
    assert simulated.launched == [TABLE]


def test_a_named_back_end_is_kept(simulated):
    simulated.costs = {CANDIDATES[-1]: 1e-4, CANDIDATES[1]: 5e-4}
    assert chosen(backend="triton") == CANDIDATES[1]
    assert chosen(backend="cpu") == ("cpu", None)


def test_neither_a_slow_start_nor_noise_decides(simulated):
    times = iter([1.0, 1e-2, 5e-4, *[1e-2] * 99])
    simulated.costs[CANDIDATES[2]] = lambda: next(times)
    assert chosen() == CANDIDATES[2]
    simulated.costs = {CANDIDATES[2]: 0.99e-3}
    choice._winners.clear()
    assert chosen(weighting="sum") == TABLE


def test_other_bounds_on_the_same_shapes_are_not_timed_again(simulated):
    simulated.costs[CANDIDATES[-1]] = 5e-4
    assert chosen() == CANDIDATES[-1]
    simulated.launched.clear()
    assert (chosen(bounds=(1, 2)), simulated.launched) == (CANDIDATES[-1], [])


@pytest.mark.parametrize("cost", [0.2, 0.9, 2.0, 6.0])
def test_it_takes_ten_seconds_at_most_beyond_compiling(simulated, cost):
    simulated.costs = dict.fromkeys(CANDIDATES, cost)
    assert chosen() == (TABLE if cost <= 2 else ("triton", None))
    assert cost <= simulated.now - 60 * (len(CANDIDATES) - 2) <= 10


def test_slow_tables_leave_every_candidate_its_turns(simulated):
    for candidate, tables in zip(CANDIDATES, [0.7, 0.7, 2.8, 0.7, 0.7], strict=True):
        launch = 5e-4 if candidate == CANDIDATES[-1] else 1e-3
        simulated.costs[candidate] = iter([tables, *[launch] * 99]).__next__
    assert chosen() == CANDIDATES[-1]
    assert Counter(simulated.launched) == dict.fromkeys(CANDIDATES, 1 + tuning.ROUNDS)


def test_tiles_that_are_faulty_or_do_not_fit_are_passed_over(simulated):
    def too_large():
        raise torch.OutOfMemoryError

    simulated.faulty = {tuning.LARGE}
    simulated.costs = {CANDIDATES[1]: 1e-4, CANDIDATES[2]: too_large, CANDIDATES[3]: 5e-4}
    assert chosen() == CANDIDATES[3]


def test_nothing_is_timed_in_a_graph(simulated, monkeypatch):
    monkeypatch.setattr(tuning, "is_capturing", lambda device: True)
    assert (chosen(), simulated.launched) == (("triton", None), [])


def test_nothing_is_timed_among_ranks(simulated, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    assert (chosen(), simulated.launched) == (("triton", None), [])


def test_the_constraint_takes_the_table(simulated):
    simulated.costs[CANDIDATES[-1]] = 5e-4
    model = layer()
    fk.init_tight_frame_(model, (1, 1))
    simulated.computes = True
    constraint = fk.FrameConstraint(model, (0.99, 1.01), passes=1)
    simulated.launched.clear()  # of its proof, which this fixture sends to the same kernels
    constraint.step()
    assert simulated.launched == [TABLE]
