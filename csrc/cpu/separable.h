// The transforms between taps, points and lags, as backends/transforms.py factorises them.
#pragma once

#include "kernel.h"
#include "multiply.h"

namespace fk::cpu {
namespace {

// A matrix per axis, applied to a three-axis array whose entries are rows of lanes.
template <class Real>
class Separable {
 public:
  // No stage has more entries than the points, of which the largest of the arrays consists.
  static constexpr int SPARES = 4;

  Separable(const Index* table, const Index (&axes_at)[3]) : table(table) {
    for (int i = 0; i < 3; ++i) axes[i] = reinterpret_cast<const AxisRecord*>(table + axes_at[i]);
  }

  // Entries of `from` and `to` are from_stride and to_stride apart. Each part of `spare` holds
  // the larger of the two arrays at a stride of width.
  void apply(const Real* from, Index from_stride, Real* to, Index to_stride, Index width,
             Real* const (&spare)[SPARES]) const {
    if (in_registers<3, 5>(from, from_stride, to, to_stride, width) ||
        in_registers<5, 5>(from, from_stride, to, to_stride, width) ||
        in_registers<5, 3>(from, from_stride, to, to_stride, width))
      return;
    int last = 2;
    while (last > 0 && axes[last]->inputs == 1) --last;
    Index outer = 1, inner = axes[0]->inputs * axes[1]->inputs * axes[2]->inputs;
    for (int i = 0; i <= last; ++i) {
      const AxisRecord& axis = *axes[i];
      if (axis.inputs == 1 && i < last) continue;
      inner /= axis.inputs;
      Real* out = i == last ? to : spare[i % 2];
      const Index stride = i == last ? to_stride : width;
      // Where neither side has gaps, the inner axes are one long row.
      const Index merged = from_stride == width && stride == width ? inner : 1;
      for (Index o = 0; o < outer; ++o)
        for (Index n = 0; n < inner; n += merged)
          along(axis, from + (o * axis.inputs * inner + n) * from_stride, inner * from_stride,
                out + (o * axis.outputs * inner + n) * stride, inner * stride, width * merged,
                spare[2], spare[3]);
      from = out, from_stride = stride, outer *= axis.outputs;
    }
  }

 private:
  static constexpr Index N = LANES<Real>;

  const Real* reals(Index at) const { return reinterpret_cast<const Real*>(table + at); }

  // For 3x3 kernels: both axes at once, if they have these sizes.
  template <int INPUTS, int OUTPUTS>
  FK_INLINE bool in_registers(const Real* from, Index from_stride, Real* to, Index to_stride,
                              Index width) const {
    const AxisRecord& axis = *axes[2];
    if (axes[0]->inputs > 1 || axes[1] != &axis || axis.inputs != INPUTS || axis.outputs != OUTPUTS)
      return false;
    const Real* matrix =
        reals(reinterpret_cast<const BlockRecord*>(table + axis.blocks_at)->matrix_at);
    for (Index lane = 0; lane < width; lane += N)
      both_axes<INPUTS, OUTPUTS>(matrix, from + lane, from_stride, to + lane, to_stride);
    return true;
  }

  template <int INPUTS, int OUTPUTS>
  static FK_INLINE void both_axes(const Real* matrix, const Real* from, Index from_stride, Real* to,
                                  Index to_stride) {
    Vector<Real> half[INPUTS][OUTPUTS];
#pragma GCC unroll 25
    for (int i = 0; i < INPUTS * INPUTS; ++i, from += from_stride) {
      const Vector<Real> entry = load(from);
#pragma GCC unroll 5
      for (int o = 0; o < OUTPUTS; ++o) {
        const Vector<Real> term = matrix[o * INPUTS + i % INPUTS] * entry;
        half[i / INPUTS][o] = i % INPUTS ? half[i / INPUTS][o] + term : term;
      }
    }
#pragma GCC unroll 25
    for (int o = 0; o < OUTPUTS * OUTPUTS; ++o, to += to_stride) {
      const Real* row = matrix + o / OUTPUTS * INPUTS;
      Vector<Real> sum = row[0] * half[0][o % OUTPUTS];
#pragma GCC unroll 4
      for (int i = 1; i < INPUTS; ++i) sum += row[i] * half[i][o % OUTPUTS];
      store(to, sum);
    }
  }

  void along(const AxisRecord& axis, const Real* from, Index from_stride, Real* to, Index to_stride,
             Index width, Real* folded, Real* products) const {
    if (!axis.before.terms) return blocks(axis, from, from_stride, to, to_stride, width);
    for (Index lane = 0; lane < width; lane += 4 * N) {  // so that the stages stay in cache
      const Index lanes = min(4 * N, width - lane);
      sparse(axis.before, from + lane, from_stride, folded, lanes, lanes);
      blocks(axis, folded, lanes, products, lanes, lanes);
      sparse(axis.after, products, lanes, to + lane, to_stride, lanes);
    }
  }

  FK_INLINE void blocks(const AxisRecord& axis, const Real* from, Index from_stride, Real* to,
                        Index to_stride, Index width) const {
    const auto* block = reinterpret_cast<const BlockRecord*>(table + axis.blocks_at);
    for (Index i = 0; i < axis.blocks; ++i, ++block) {
      const Product<Real> shape{block->outputs, block->inputs, width, block->inputs, 1,
                                from_stride,    to_stride};
      multiply<false>(shape, reals(block->matrix_at), from, to);
      from += block->inputs * from_stride, to += block->outputs * to_stride;
    }
  }

  void sparse(const SparseRecord& stage, const Real* from, Index from_stride, Real* to,
              Index to_stride, Index lanes) const {
    const Index* input = table + stage.inputs_at;
    const Real* factor = reals(stage.factors_at);
    const Index outputs = stage.outputs, terms = stage.terms;
    with_constant<4>(lanes / N, [&](auto vectors) FK_INLINED {
      for (Index output = 0; output < outputs; ++output, to += to_stride) {
        Vector<Real> sums[vectors] = {};
        for (Index term = 0; term < terms; ++term, ++input, ++factor)
#pragma GCC unroll 4
          for (int v = 0; v < vectors.value; ++v)
            sums[v] += *factor * load(from + *input * from_stride + v * N);
#pragma GCC unroll 4
        for (int v = 0; v < vectors.value; ++v) store(to + v * N, sums[v]);
      }
    });
  }

  const Index* table;
  const AxisRecord* axes[3];
};

}  // namespace
}  // namespace fk::cpu
