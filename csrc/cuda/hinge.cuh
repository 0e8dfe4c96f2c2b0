// From row sums to the penalty and each row's factors, by the formula of plan.h.
#pragma once

#include "work.cuh"

namespace fk::gpu {

template <class V>
__device__ void hinge(const Work<V>& work) {
  using Real = typename V::Real;
  constexpr Real PEAK = 1 << 14;  // float16 factors are scaled up to here, far from subnormals
  const Arguments& arguments = work.arguments;
  const LayerRecord layer = work.layer();
  const int first = layer.row_start + work.thread, end = layer.row_start + layer.all_rows();
  const Real *scales = work.row_array(SCALES), *diagonals = work.diagonals();
  const Real* given = static_cast<const Real*>(arguments.buffers.coefficients);

  double diagonal_sum = 0;
  for (int row = first; layer.follows && row < end; row += V::THREADS)
    diagonal_sum += diagonals[row];
  const Gauge<Real> gauge =
      gauge_of(layer, work.reduce(Real(diagonal_sum / layer.all_rows()), Add{}));
  const auto hinge_of = [&](int row) {
    Hinge<Real> terms = V::SQUARES ? distance(layer, diagonals[row], work.radii()[row])
                                   : fk::hinge(layer, gauge, diagonals[row], work.radii()[row]);
    if (given) terms.by_diagonal = given[row], terms.by_radius = given[arguments.row_count + row];
    return terms;
  };

  double penalties = 0, by_scales = 0;
  for (int row = first; row < end; row += V::THREADS) {
    const Hinge<Real> terms = hinge_of(row);
    penalties += terms.penalty, by_scales += terms.by_scale;
  }
  const Real penalty_sum = work.reduce(Real(penalties), Add{});
  Term<Real> term =
      term_of(layer, arguments.strength, penalty_sum, work.reduce(Real(by_scales), Add{}));
  if (work.thread == 0) {
    static_cast<Real*>(arguments.buffers.penalties)[work.item.layer] = term.penalty;
    work.row_array(TERMS)[work.item.layer] = term.value;
  }
  if (!work.unit.differentiate) return;

  if (given) term.factor = 1, term.shift = 0;
  // The largest that a factor of a row can be becomes the peak. Only its own group has a say, so
  // each group gets a team of threads.
  const int rows = layer.rows, groups = layer.groups;
  int team = 1;
  while (team < min(rows, V::THREADS)) team *= 2;
  const int place = work.thread % team, leader = work.thread - place;
  for (int first_group = 0; first_group < groups; first_group += V::THREADS / team) {
    const int group = first_group + work.thread / team;
    const int start = layer.row_start + min(group, groups) * rows;
    const int stop = group < groups ? start + rows : 0;
    Step<Real> step = {};
    if (work.steps() && !given) {
      double squares = 0;
      for (int row = start + place; row < stop; row += team) squares += hinge_of(row).penalty;
      step = step_of(layer, Real(arguments.strength),
                     work.reduce(Real(squares), leader, 1, team, Add{}));
    }
    const auto factors_at = [&](int row) {
      if (work.steps())
        return (given ? Step<Real>{given[row], given[arguments.row_count + row]} : step)
            .factors(diagonals[row]);
      Factors<Real> factors = factors_of(term, hinge_of(row));
      if constexpr (V::SQUARES) factors.slope *= 2;
      return factors;
    };
    Real top_scale = 0, top_product = 0;
    for (int row = start + place; V::HALF && row < stop; row += team) {
      top_scale = fmax(top_scale, scales[row]);
      top_product = fmax(top_product, fabs(factors_at(row).slope) * scales[row]);
    }
    if constexpr (V::HALF) {
      top_scale = work.reduce(top_scale, leader, 1, team, Larger{});
      top_product = work.reduce(top_product, leader, 1, team, Larger{});
    }
    for (int row = start + place; row < stop; row += team) {
      const auto [own, slope] = factors_at(row);
      const Real reach = V::SQUARES ? work.row_array(REACHES)[row] : 1;
      const Real limit =
          fmax(fabs(own) * scales[row], (fabs(slope) * top_scale + top_product) * reach);
      work.row_array(GAINS)[row] = V::HALF ? 1 / fmax(limit / PEAK, Real(0x1p-120)) : 1;
      work.row_array(OWNS)[row] = own;
      work.row_array(SLOPES)[row] = slope;
    }
  }
}

template <class V>
__device__ void finish(const Work<V>& work) {
  using Real = typename V::Real;
  Real terms = 0;
  for (int layer = work.thread; layer < work.item.after; layer += V::THREADS)
    terms += work.row_array(TERMS)[layer];
  terms = work.reduce(terms, Add{});
  if (work.thread == 0) *static_cast<Real*>(work.arguments.buffers.total) = terms;
}

}  // namespace fk::gpu
