// What the methods share: memory, threads and the row phase.
#pragma once

#include <atomic>
#include <chrono>

#include "kernel.h"
#include "move.h"

namespace fk::cpu {
namespace {

// Hands out aligned arrays. With no memory it only measures, so a layout is written once.
struct Arena {
  char* memory = nullptr;
  Index used = 0;

  template <class T>
  T* take(Index count) {
    T* array = memory ? reinterpret_cast<T*>(memory + used) : nullptr;
    used += round_up(count * sizeof(T), CACHE_LINE);
    return array;
  }
};

// One thread's view of whether the call is to end early. Only the calling thread can find out.
struct Watch {
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds PERIOD{100};

  std::atomic<bool>& ended;
  bool (*const interrupted)();
  Clock::time_point due = interrupted ? Clock::now() + PERIOD : Clock::time_point();

  bool goes_on() {
    if (interrupted && !ended && Clock::now() > due) {
      if (interrupted()) ended = true;
      due = Clock::now() + PERIOD;
    }
    return !ended;
  }
};

// The threads that work on one group: all of the parallel region's, or the calling one alone.
struct Team {
  int size;
  Watch& watch;

  template <class Body>
  void each(Index count, Body body) const {
    if (size > 1) {
#pragma omp for schedule(dynamic)
      for (Index task = 0; task < count; ++task)
        if (watch.goes_on()) body(task);
    } else {
      for (Index task = 0; task < count && watch.goes_on(); ++task) body(task);
    }
  }

  void wait() const {
    if (size > 1) {
#pragma omp barrier
    }
  }
};

// One layer of one call.
template <class Real>
struct Context {
  const Problem& problem;
  const LayerRecord& layer;
  const Method& method;
  const Real* weight = nullptr;
  Buffers<Real> buffers = {};
  double strength = 0;
  double mean_diagonal = 0;  // measured beforehand, for a layer of several units that needs it
  char* signs = nullptr;     // see Call

  bool steps() const { return problem.form == STEP_FORM; }
  bool squares() const { return problem.form != HINGE_FORM; }
  bool wants_gradient() const { return (buffers.gradient || steps()) && layer.gradient_start >= 0; }

  bool wants_signs() const { return wants_gradient() || signs; }
  bool has_signs() const { return wants_gradient() && signs; }

  // Whether the step's given factors are zero for all of these groups.
  bool rests(Index first, Index groups) const {
    if (!steps() || !buffers.coefficients) return false;
    const Real* given = buffers.coefficients + layer.row_start;
    for (Index row = first * layer.rows; row < (first + groups) * layer.rows; ++row)
      if (given[row] != 0 || given[problem.row_count + row] != 0) return false;
    return true;
  }

  // A unit has copied all of its weights before it adds a step to any.
  Real* output() const {
    return steps() ? const_cast<Real*>(weight) : buffers.gradient + layer.gradient_start;
  }

  void store_row(Index group, Index row, Real diagonal, Real radius) const {
    const Index at = layer.row_start + group * layer.rows + row;
    buffers.sums[at] = diagonal;
    buffers.sums[problem.row_count + at] = radius;
  }

  // Of a stored row; `row` counts through all groups.
  Hinge<double> hinge_of(const Gauge<double>& gauge, Index row) const {
    const Real* sums = buffers.sums + layer.row_start + row;
    const double diagonal = sums[0], radius = sums[problem.row_count];
    return squares() ? distance(layer, diagonal, radius) : hinge(layer, gauge, diagonal, radius);
  }

  struct Summary {
    Gauge<double> gauge;
    Term<double> term;
  };

  // Once every row of the layer is stored.
  Summary summary() const {
    const Index rows = layer.all_rows();
    double diagonals = 0, penalties = 0, by_scales = 0;
    for (Index row = 0; layer.follows && row < rows; ++row)
      diagonals += buffers.sums[layer.row_start + row];
    const Gauge<double> gauge = gauge_of(layer, diagonals / double(rows));
    for (Index row = 0; row < rows; ++row) {
      const Hinge<double> own = hinge_of(gauge, row);
      penalties += own.penalty, by_scales += own.by_scale;
    }
    return {gauge, term_of(layer, strength, penalties, by_scales)};
  }

  // Calls take(group - first, row, own, slope) for the stored rows of one unit's groups. A unit
  // that is only part of its layer cannot know the damping or the shift, and leaves them to
  // amend().
  template <class Take>
  void weigh_rows(Index first, Index groups, Take take) const {
    if (steps()) return weigh_step(first, groups, take);
    const Summary known = groups == layer.groups ? summary()
                                                 : Summary{gauge_of(layer, mean_diagonal),
                                                           term_of(layer, strength, 0.0, 0.0)};
    for (Index group = 0; group < groups; ++group)
      for (Index row = 0; row < layer.rows; ++row) {
        const Index at = (first + group) * layer.rows + row;
        Factors<double> factors = factors_of(known.term, hinge_of(known.gauge, at));
        if (buffers.coefficients) {
          const Real* given = buffers.coefficients + layer.row_start + at;
          factors = {2.0 * given[0], given[problem.row_count]};
        }
        take(group, row, Real(factors.own), Real((squares() ? 2 : 1) * factors.slope));
      }
  }

  template <class Take>
  void weigh_step(Index first, Index groups, Take take) const {
    for (Index group = 0; group < groups; ++group) {
      const Index start = (first + group) * layer.rows;
      double sum = 0;
      for (Index row = 0; row < layer.rows; ++row) sum += hinge_of({}, start + row).penalty;
      Step<double> step = step_of(layer, strength, sum);
      for (Index row = 0; row < layer.rows; ++row) {
        const Index at = layer.row_start + start + row;
        if (const Real* given = buffers.coefficients)
          step = {given[at], given[problem.row_count + at]};
        const Factors<double> factors = step.factors(buffers.sums[at]);
        take(group, row, Real(factors.own), Real(factors.slope));
      }
    }
  }

  // Every weight lies in one row, so the diagonals add up to its squared norm. Like amend(), this
  // relies on backends/cpu.py to lay the weight out as its gradient is.
  double measure_mean_diagonal() const {
    constexpr Index N = LANES<Real>, RUN = 64 * N;
    double sum = 0;
    Index at = 0;
    while (at + N <= method.size) {
      Vector<Real> squares = {};
      for (const Index end = min(method.size, at + RUN); at + N <= end; at += N)
        squares += load(weight + at) * load(weight + at);
      for (Index lane = 0; lane < N; ++lane) sum += squares[lane];
    }
    for (; at < method.size; ++at) sum += weight[at] * weight[at];
    return sum / double(layer.all_rows());
  }

  // Completes the gradient that several units have written.
  void amend(const Term<double>& term) const {
    Real* gradient = buffers.gradient + layer.gradient_start;
    const Real damping = Real(term.damping), own = Real(factors_of(term, {}).own);
    const Index size = method.size;
    Index at = 0;
    for (; at + LANES<Real> <= size; at += LANES<Real>) {
      const Vector<Real> damped = damping * load(gradient + at);
      store(gradient + at, layer.follows ? damped + own * load(weight + at) : damped);
    }
    for (; at < size; ++at)
      gradient[at] = damping * gradient[at] + (layer.follows ? own * weight[at] : 0);
  }

  // The lines of some columns within a row of this phase, for a tile[column / abreast][tap][column
  // % abreast][lane]. They leave padding out, and are in the tensor's order if that is a usual one.
  // Returns their end.
  Line* locate(const Addressing& tensor, Index row_phase, Index column, Index columns,
               Index abreast, Index lanes, Line* lines) const {
    const Index taps = layer.tap_count(), phases = layer.column_phases, step = tensor.column;
    const Index* const table = problem.table + tensor.taps_at + row_phase * taps;
    const Index* const order = problem.table + method.order_at;
    const auto add = [&](Index channel, Index phase, Index tap) FK_INLINED {
      const Index offset = table[phase * taps + tap], c = channel * phases + phase - column;
      const Index side = c & (abreast - 1), line = (c - side) * taps + tap * abreast + side;
      if (offset >= 0) *lines++ = {line * lanes, channel * step + offset};
    };
    const Index end = column + columns;
    if (step == 1) {  // channels last
      for (Index c = column; c < min(end, column + phases); ++c)
        for (Index tap = 0, phase = c % phases; tap < taps; ++tap)
          for (Index channel = c / phases; channel * phases + phase < end; ++channel)
            add(channel, phase, tap);
      return lines;
    }
    for (Index channel = column / phases; channel * phases < end; ++channel) {
      const Index first = max(0, column - channel * phases),
                  last = min(phases, end - channel * phases);
      if (last - first == phases)
        for (Index k = 0; k < phases * taps; ++k) add(channel, order[2 * k], order[2 * k + 1]);
      else
        for (Index tap = 0; tap < taps; ++tap)
          for (Index phase = first; phase < last; ++phase) add(channel, phase, tap);
    }
    return lines;
  }
};

}  // namespace
}  // namespace fk::cpu
