// What Python hands to the CPU and CUDA kernels: plain structs of 64-bit words, written by
// frame_kernels/backends/records.py. A field that ends in _at is a position in that table.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define FK_INLINE __host__ __device__ __forceinline__
#else
#define FK_INLINE inline __attribute__((always_inline))
#endif

namespace fk {

using Index = std::int64_t;

enum Form : int { HINGE_FORM, DISTANCE_FORM, STEP_FORM };  // see Job in job.py

// Where a strided tensor keeps its bank; see Addressing in geometry.py.
struct Addressing {
  Index group, row, column, taps_at;
};

struct LayerRecord {
  Index groups, rows, columns, taps[3], row_phases, column_phases;
  Addressing weight, gradient;
  Index gradient_start;  // -1: no gradient is wanted
  Index row_start;
  Index positions_at;  // the lag from tap t to tap u is centre + positions[u] - positions[t]
  double lower, upper, share, pull;  // lower = 0: an upper bound alone
  Index ceiling, follows;

  FK_INLINE Index all_rows() const { return groups * rows; }
  FK_INLINE Index tap_count() const { return taps[0] * taps[1] * taps[2]; }
  FK_INLINE Index lags() const { return (2 * taps[0] - 1) * (2 * taps[1] - 1) * (2 * taps[2] - 1); }
};

// See Buffers in plan.py.
template <class Real>
struct Buffers {
  Real* total;
  Real* penalties;
  Real* sums;
  Real* gradient;
  const Real* coefficients;
};

// The formula of reference.py, with its derivatives. A kernel takes three steps for each layer:
// gauge_of its mean diagonal, the hinge of every row, and term_of their sums. Then factors_of gives
// what each row contributes to the gradient.

// The bounds that a layer's rows are held to, and what their excesses are multiplied by.
template <class Real>
struct Gauge {
  Real lower, upper, inverse;
};

// The mean is over the rows of all groups. It is read only if the layer's bounds follow it.
template <class Real>
FK_INLINE Gauge<Real> gauge_of(const LayerRecord& layer, Real mean_diagonal) {
  constexpr double LEAST_SCALE = 0.01;  // as in reference.py
  if (!layer.follows) return {Real(layer.lower), Real(layer.upper), 1};
  const Real scale = mean_diagonal / Real((layer.lower + layer.upper) / 2);
  return {Real(layer.lower) * scale, Real(layer.upper) * scale, 1 / (scale + Real(LEAST_SCALE))};
}

// One row's penalty, and its derivatives by the diagonal, the radius and the layer's scale.
template <class Real>
struct Hinge {
  Real penalty, by_diagonal, by_radius, by_scale;
};

template <class Real>
FK_INLINE Hinge<Real> hinge(const LayerRecord& layer, const Gauge<Real>& gauge, Real diagonal,
                            Real radius) {
  Real below = (diagonal - radius - gauge.lower) * gauge.inverse;
  Real above = (gauge.upper - diagonal - radius) * gauge.inverse;
  below = below > 0 || layer.lower == 0 ? 0 : below;  // this way round, a NaN stays
  above = above > 0 ? 0 : above;
  const Real penalty = below * below + above * above, twice = 2 * gauge.inverse;
  const Real by_scale = twice * (above * Real(layer.upper) - below * Real(layer.lower) - penalty);
  return {penalty, twice * (below - above), -twice * (below + above), layer.follows ? by_scale : 0};
}

// The same in the other forms, whose radius is a sum of squares.
template <class Real>
FK_INLINE Hinge<Real> distance(const LayerRecord& layer, Real diagonal, Real radius) {
  const Real excess = diagonal - Real(layer.lower);
  return {excess * excess + radius, 2 * excess, 1, 0};
}

// A layer's part in the total.
template <class Real>
struct Term {
  Real penalty;  // R
  Real value;    // the total is the sum of these
  Real damping;  // the ceiling's slope, from 0 to 1; `factor` includes it
  Real factor;   // the total's derivative by one row's penalty
  Real shift;    // what the scale adds to every row's by_diagonal
};

// From the sums of Hinge::penalty and Hinge::by_scale over the rows of all groups.
template <class Real>
FK_INLINE Term<Real> term_of(const LayerRecord& layer, double strength, Real penalties,
                             Real by_scales) {
  const Real rows = Real(layer.all_rows()), penalty = penalties / rows;
  const Real shared = Real(layer.share) * penalty, coefficient = Real(strength * layer.pull);
  const Real damping = layer.ceiling ? 1 / (1 + shared) : 1;
  return {penalty, coefficient * (layer.ceiling ? std::log1p(shared) : shared), damping,
          coefficient * Real(layer.share) * damping / rows,
          by_scales / (rows * Real((layer.lower + layer.upper) / 2))};
}

// In the gradient, `own` multiplies a row itself, and `slope` the signs of its other entries.
template <class Real>
struct Factors {
  Real own, slope;
};

template <class Real>
FK_INLINE Factors<Real> factors_of(const Term<Real>& term, const Hinge<Real>& row) {
  return {2 * term.factor * (row.by_diagonal + term.shift), term.factor * row.by_radius};
}

// The step adds (a I - b V) W to a group's weights.
template <class Real>
struct Step {
  Real a, b;

  // Here `slope` multiplies a row's other entries themselves.
  FK_INLINE Factors<Real> factors(Real diagonal) const { return {a - b * diagonal, -b / 2}; }
};

// From the sum of Hinge::penalty over one group's rows: step_factors of reference.py.
template <class Real>
FK_INLINE Step<Real> step_of(const LayerRecord& layer, Real strength, Real squares) {
  const Real centre = Real(layer.lower);
  const Real longest = Real(layer.tap_count() == 1 ? 0.75 : 1.375) * centre;
  const Real length = strength * std::sqrt(Real(layer.tap_count()) * squares) / longest;
  const Real rate = length > 1 ? strength / length : strength;
  return {rate, rate / centre};
}

}  // namespace fk
