// The interface between the Python module and the kernel, which is built once per instruction set.
#pragma once

#include "../plan.h"

namespace fk::cpu {

// A matrix with `terms` entries in each row, and one block of a block-diagonal matrix.
struct SparseRecord {
  Index outputs, terms, inputs_at, factors_at;
};

struct BlockRecord {
  Index outputs, inputs, matrix_at;
};

// A transform along one axis: `before`, the blocks, and `after`; with no terms, the blocks alone.
struct AxisRecord {
  Index outputs, inputs, blocks, blocks_at;
  SparseRecord before, after;
};

enum Kind : Index { DIRECT, SLICED, TILED, SPECTRAL };  // the first two are in direct.h

// How one layer is computed; see MethodRecord in backends/cpu_methods.py.
struct Method {
  double cost;
  Index size;      // of the weight, in elements
  Index kind;      // a Kind
  Index order_at;  // a column phase and a tap for each of a channel's entries, in memory's order
  double dead_norms, dead_sums;
  Index points, partner_at;
  Index evaluate_at[3], interpolate_at[3], spread_at[3], collect_at[3];  // the last two transposed
  // Padding makes the later column phases vanish at some points. So each piece's columns are sorted
  // by phase, unless this is 1, and a point's products take only so many of the first phases.
  Index sorted_phases, live_phases_at;
  Index rounds;  // to 16-bit integers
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
  char* signs;  // if any: of the only layer, kept by a call with no gradient for one that has one
  bool (*interrupted)();  // if any: for the calling thread to ask now and then
};

struct Build {
  Index (*layer_workspace)(const Problem&, Index layer);
  Index (*workspace)(const Problem&, int threads);
  Index (*sign_bytes)(const Problem&);
  bool (*multiplies_pairs)();
  bool (*run)(const Problem&, const Call&);  // false if interrupted, or out of memory
};

extern const Build avx512, avx2, generic;

}  // namespace fk::cpu
