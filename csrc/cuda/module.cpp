// frame_kernels._cuda. It takes addresses and a stream, so it does not link against torch.
// Only backends/gpu/cuda.py calls it, after checking every size and address.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>

#include "items.h"

namespace py = pybind11;

PYBIND11_MODULE(_cuda, module) {
  using namespace fk::gpu;
  using fk::Index;
  module.attr("sources") = FK_SOURCES;  // see backends/sources.py
  module.def(
      "launch",
      [](std::array<std::uintptr_t, 9> memory, std::array<int, 5> sizes, double strength,
         int weight, int operand, std::array<int, 5> tiles, int device, std::uintptr_t stream) {
        const auto at = [&](int i) { return reinterpret_cast<void*>(memory[i]); };
        const Arguments arguments{static_cast<const int*>(at(0)),
                                  static_cast<const Index*>(at(1)),
                                  static_cast<char*>(at(2)),
                                  static_cast<int*>(at(3)),
                                  {at(4), at(5), at(6), at(7), at(8)},
                                  sizes[0],
                                  sizes[1],
                                  sizes[2],
                                  sizes[3],
                                  strength,
                                  Dtype(weight),
                                  fk::Form(sizes[4])};
        launch(arguments, Dtype(operand), {tiles[0], tiles[1], tiles[2], tiles[3], tiles[4]},
               device, reinterpret_cast<void*>(stream));
      },
      py::call_guard<py::gil_scoped_release>());
  module.def(
      "scale",
      [](std::uintptr_t flat, std::uintptr_t factor, Index count, int real, int device,
         std::uintptr_t stream) {
        scale(reinterpret_cast<void*>(flat), reinterpret_cast<void*>(factor), count, Dtype(real),
              device, reinterpret_cast<void*>(stream));
      },
      py::call_guard<py::gil_scoped_release>());
}
