// frame_kernels._cpu. It takes addresses, not tensors, so it does not link against torch.
// Only backends/cpu.py calls it, after checking every size and address.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <string>
#include <vector>

#include "kernel.h"

namespace py = pybind11;

namespace fk::cpu {
namespace {

// The builds that this processor can run, best first.
std::vector<std::pair<std::string, const Build*>> builds() {
  std::vector<std::pair<std::string, const Build*>> found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq"))
    found.emplace_back("avx512", &avx512);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    found.emplace_back("avx2", &avx2);
#endif
  found.emplace_back("generic", &generic);  // SSE2 or NEON
  return found;
}

// A model-sized gradient is fresh memory at every call, and faulting it in 4 KiB at a time takes
// longer than writing it.
void prefer_huge_pages([[maybe_unused]] std::uintptr_t start, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t PAGE = 2 << 20;
  const std::uintptr_t first = (start + PAGE - 1) / PAGE * PAGE,
                       end = (start + bytes) / PAGE * PAGE;
  if (start && first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

const Build& build_named(const std::string& instruction_set) {
  for (const auto& [name, build] : builds())
    if (name == instruction_set) return *build;
  throw py::value_error("this processor cannot run " + instruction_set);
}

// Runs Python's signal handlers. If one raises, its exception stays set.
bool interrupted() {
  const py::gil_scoped_acquire locked;
  return PyErr_CheckSignals() != 0;
}

class Kernel {
 public:
  Kernel(const std::string& bytes, Index layer_count, Index methods_at, Index row_count,
         Index gradient_bytes, bool wide, int form, const std::string& instruction_set)
      : table(bytes.size() / sizeof(Index)),
        order(layer_count),
        gradient_bytes(gradient_bytes),
        build(&build_named(instruction_set)) {
    std::memcpy(table.data(), bytes.data(), table.size() * sizeof(Index));
    const auto* layers = reinterpret_cast<const LayerRecord*>(table.data());
    const auto* methods = reinterpret_cast<const Method*>(table.data() + methods_at);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](Index a, Index b) { return methods[a].cost > methods[b].cost; });
    problem = {table.data(), layers,    methods, order.data(),
               layer_count,  row_count, wide,    Form(form)};
  }

  Index layer_workspace(Index layer) const { return build->layer_workspace(problem, layer); }
  Index workspace(int threads) const { return build->workspace(problem, threads); }
  Index sign_bytes() const { return build->sign_bytes(problem); }

  void run(const std::vector<std::uintptr_t>& weights, const std::array<std::uintptr_t, 5>& buffers,
           double strength, std::uintptr_t memory, int threads, std::uintptr_t signs,
           bool main_thread) const {
    if (weights.size() != order.size()) throw py::value_error("expected one weight per layer");
    bool completed;
    {
      const py::gil_scoped_release unlocked;
      prefer_huge_pages(buffers[3], gradient_bytes);
      prefer_huge_pages(memory, workspace(threads));
      completed = build->run(
          problem, {weights.data(), buffers.data(), strength, reinterpret_cast<char*>(memory),
                    threads, reinterpret_cast<char*>(signs), main_thread ? interrupted : nullptr});
    }
    if (PyErr_Occurred()) throw py::error_already_set();
    if (!completed) throw std::bad_alloc();
  }

 private:
  std::vector<Index> table, order;
  Index gradient_bytes;
  Problem problem;
  const Build* build;
};

}  // namespace
}  // namespace fk::cpu

PYBIND11_MODULE(_cpu, module) {
  using namespace fk::cpu;
  using fk::Index;
  module.attr("sources") = FK_SOURCES;  // see backends/sources.py
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const auto& build : builds()) names.push_back(build.first);
    return names;
  });
  module.def("multiplies_pairs", [](const std::string& instruction_set) {
    return build_named(instruction_set).multiplies_pairs();
  });
  py::class_<Kernel>(module, "Kernel", py::module_local())
      .def(
          py::init<const std::string&, Index, Index, Index, Index, bool, int, const std::string&>())
      .def("layer_workspace", &Kernel::layer_workspace)
      .def("workspace", &Kernel::workspace)
      .def("sign_bytes", &Kernel::sign_bytes)
      .def("run", &Kernel::run);
}
