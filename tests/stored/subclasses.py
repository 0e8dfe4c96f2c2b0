"""Users' subclasses, each of which changes how its attributes are stored."""

from torch import nn

import frame_kernels as fk


class Plain(fk.FrameRegularizer):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.own = self._layers = "the user's"

    def value(self):
        return fk.FrameRegularizer.__call__(self).item()


class OwnState(Plain):
    def __getstate__(self):
        return dict(vars(self))

    def __setstate__(self, state):
        vars(self).update(state)


class Slots(Plain):
    __slots__ = ("own",)


class Doubling(Plain):
    @Plain.strength.setter
    def strength(self, strength):
        Plain.strength.fset(self, 2 * strength)


class Module(nn.Module, Plain):
    def __init__(self, *arguments, **options):
        nn.Module.__init__(self)
        Plain.__init__(self, *arguments, **options)


KINDS = {kind.__name__: kind for kind in (Plain, OwnState, Slots, Doubling, Module)}
