// The interface between the Python module and the kernel, which is built once per instruction set.
#pragma once

#include "../plan.h"

namespace fk::cpu {

// How one layer is computed; see MethodRecord in backends/cpu.py.
struct Method {
  double cost;
  Index size;  // of the weight, in elements
  Index points[3], evaluate_at[3], interpolate_at[3], partner_at;
  double dead_norms, dead_sums;

  FK_INLINE bool direct() const { return points[0] == 0; }
};

struct Problem {
  const Index* table;
  const LayerRecord* layers;
  const Method* methods;
  const Index* order;  // the layers, costliest first
  Index layer_count, row_count;
  bool wide;  // float64
  Form form;
};

struct Call {
  const std::uintptr_t* weights;
  const std::uintptr_t* buffers;  // in the order of struct Buffers
  double strength;
  char* workspace;
  int threads;  // the most that the workspace has room for
};

struct Build {
  Index (*layer_workspace)(const Problem&, Index layer);
  Index (*workspace)(const Problem&, int threads);
  void (*run)(const Problem&, const Call&);
};

extern const Build avx512, avx2, generic;

}  // namespace fk::cpu
