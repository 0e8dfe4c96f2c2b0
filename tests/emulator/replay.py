"""Repeats a recorded launch in a process without torch, where a sanitizer can be preloaded.

Each buffer gets an allocation of its exact size. Usage: replay.py MODULE_FOLDER RECORDING.
"""

import ctypes
import pickle
import sys
from pathlib import Path

sys.path.insert(0, sys.argv[1])
import _cuda

recording = Path(sys.argv[2])
weights, buffers, arguments = pickle.loads(recording.read_bytes())
weights = [ctypes.create_string_buffer(data, len(data)) for data in weights]
buffers[1] = b"".join(ctypes.addressof(weight).to_bytes(8, sys.byteorder) for weight in weights)
buffers = [ctypes.create_string_buffer(data, len(data)) for data in buffers]
_cuda.launch([*map(ctypes.addressof, buffers), 0, 0][:9], *arguments)  # a step has no gradient
recording.write_bytes(pickle.dumps([buffer.raw for buffer in weights + buffers]))
