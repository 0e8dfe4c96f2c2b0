"""Copies a ``torch.save`` file with nothing in it but its tensors.

PyTorch's restricted loader reads neither pickle protocol 4 nor 5, and cannot fill a stand-in for a
subclass of dict or list. So Python's unpickler reads the file first, with a stand-in for *every*
name, PyTorch's included: nothing is imported, and nothing real can be called. Only the restricted
loader, given the copy, builds a tensor.
"""

import pickle
import shutil
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any, NamedTuple

_PROTOCOL = 2  # the one that the restricted loader reads
_TENSORS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_qtensor")
_PARAMETERS = ("_rebuild_parameter", "_rebuild_parameter_with_state")
_BUILTINS = ("builtins", "__builtin__")
_TENSOR_MODULES = ("torch", "torch._utils", "torch.storage")  # dtypes, builders and storages

Select = Callable[[Any, type], Any]
"""What to keep of a file's content, given the type that its tensors have."""


def copy_tensors(source: IO[bytes], target: IO[bytes], select: Select) -> None:
    """Writes a file that loads as a pair, of what `select` keeps and every storage."""
    is_zip = source.read(2) == b"PK"
    source.seek(0)
    (_copy_zip if is_zip else _copy_legacy)(source, target, select)


def _copy_zip(source: IO[bytes], target: IO[bytes], select: Select) -> None:
    with zipfile.ZipFile(source) as archive, zipfile.ZipFile(target, "w") as copy:
        for name in archive.namelist():
            with archive.open(name) as record, copy.open(name, "w", force_zip64=True) as new:
                if name.endswith("/data.pkl"):
                    _copy_pickle(record, new, select)
                else:
                    shutil.copyfileobj(record, new)


def _copy_legacy(source: IO[bytes], target: IO[bytes], select: Select) -> None:
    for _ in ("magic number", "version", "platform"):
        pickle.dump(_Reader(source).load(), target, _PROTOCOL)
    _copy_pickle(source, target, select)
    pickle.dump(_Reader(source).load(), target, _PROTOCOL)  # the order of the storages
    shutil.copyfileobj(source, target)


def _copy_pickle(source: IO[bytes], target: IO[bytes], select: Select) -> None:
    reader = _Reader(source)
    kept = select(reader.load(), _Tensor)
    _Writer(target, _PROTOCOL).dump((kept, reader.storages))


class _Storage(NamedTuple):
    key: tuple[Any, ...]


class _Tensor:
    """The call that would build a tensor."""

    def __init__(self, function: type["_StandIn"], arguments: tuple[Any, ...]) -> None:
        self.function, self.arguments = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _named(self.function), _named(self.arguments)


class _StandIn(dict[Any, Any]):
    """Any object, as a dict of its items and attributes. A subclass stands for one name."""

    origin: tuple[str, str]
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        module, name = cls.origin
        if module == "torch._utils" and name in _TENSORS:
            return _Tensor(cls, arguments)
        if module == "torch._utils" and name in _PARAMETERS:
            return arguments[0]
        if cls.origin == ("torch._tensor", "_rebuild_from_type_v2"):  # a subclass of Tensor
            return arguments[0](*arguments[2])
        if module in _BUILTINS and name == "getattr":  # how protocol 2 names a nested class
            return _stand_in("", "")
        if module in _BUILTINS and name == "set":
            return dict.fromkeys(*arguments)
        return super().__new__(cls)

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __call__(self, *arguments: Any) -> Any:
        return _stand_in("", "")()

    def extend(self, values: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            is_module = {"_parameters", "_buffers", "_modules"} <= state.keys()
            self.update(_state_dict(state) if is_module else state)


def _stand_in(module: str, name: str) -> type:
    return type("StandIn", (_StandIn,), {"origin": (module, name)})


def _state_dict(module: dict[str, Any]) -> dict[str, Any]:
    """Of a module that was pickled whole. Its children have been through here already."""
    unsaved = module.get("_non_persistent_buffers_set", ())
    own = {**module["_parameters"], **module["_buffers"]}
    return {name: tensor for name, tensor in own.items() if name not in unsaved} | {
        f"{prefix}.{name}": tensor
        for prefix, child in module["_modules"].items()
        for name, tensor in (child or {}).items()
    }


def _named(value: Any) -> Any:
    """An argument of a tensor, with real names for the writer to spell. None of them is called."""
    if type(value) is tuple:
        return tuple(map(_named, value))
    if isinstance(value, type) and issubclass(value, _StandIn):
        module, name = value.origin
        return vars(sys.modules[module])[name] if module in _TENSOR_MODULES else None
    return OrderedDict() if isinstance(value, _StandIn) else value  # the backward hooks


class _Reader(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")  # Python 2 kept NumPy's bytes in strings
        self.storages: list[_Storage] = []

    def find_class(self, module: str, name: str) -> Any:
        return _stand_in(module, name)

    def persistent_load(self, key: Any) -> Any:
        if key[0] == "module":  # the legacy format keeps a class's source beside it
            return key[1]
        self.storages.append(_Storage(key))
        return self.storages[-1]


class _Writer(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        return _named(value.key) if isinstance(value, _Storage) else None
