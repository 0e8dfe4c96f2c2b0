// The direct method, for depthwise and narrow groups: the sums as the formula has them. A vector's
// lanes are groups or, where those are few, channels along the columns of one. Zeros stay exact, so
// it needs no dead zone.
#pragma once

#include "context.h"
#include "move.h"
#include "multiply.h"

namespace fk::cpu {
namespace {

template <class Real>
class Direct {
 public:
  Index units() const { return sliced ? layer.groups : ceil_div(layer.groups, N); }
  Index sign_bytes() const { return layer.rows * layer.rows * lags * sizeof(V); }

  Direct(const Context<Real>& context, Arena& shared, Arena& own)
      : context(context),
        layer(context.layer),
        sliced(context.method.kind == SLICED),
        taps(layer.tap_count()),
        lags(layer.lags()),
        channels(layer.columns / layer.column_phases),
        columns(sliced ? ceil_div(channels, N) * layer.column_phases : layer.columns),
        row_size(columns * taps),
        positions(context.problem.table + layer.positions_at),
        bank(shared.take<V>(layer.rows * row_size)),
        signs(shared.take<V>(layer.rows * layer.rows * lags)),
        owns(shared.take<V>(layer.rows)),
        slopes(shared.take<V>(layer.rows)),
        gradient(own.take<V>(row_size)),
        lines(own.take<Line>(row_size)) {}

  void run(Index unit, const Team& team) {
    group = sliced ? unit : unit * N, groups = sliced ? 1 : min(N, layer.groups - group);
    if (context.rests(group, groups)) return;
    if (context.signs) signs = reinterpret_cast<V*>(context.signs + unit * sign_bytes());
    team.each(layer.rows, [&](Index i) {
      std::memset(bank + i * row_size, 0, row_size * sizeof(V));
      move_row(i, bank + i * row_size, context.weight, layer.weight);
    });
    if (!context.has_signs()) {
      team.each(layer.rows, [&](Index i) {
        for (Index j = i; j < layer.rows; ++j) correlate(i, j);
      });
      team.each(layer.rows, [&](Index i) { sum_row(i); });
    }
    if (!context.wants_gradient()) return;
    team.each(1, [&](Index) { weigh_rows(); });
    team.each(layer.rows, [&](Index i) { differentiate_row(i); });
  }

 private:
  using V = Vector<Real>;
  static constexpr Index N = LANES<Real>;
  static constexpr int AT_ONCE = 4;

  V* centre_of(Index i, Index j) const { return signs + (i * layer.rows + j) * lags + lags / 2; }

  template <bool ADD = false, class Element>
  void move_row(Index i, V* row, Element* tensor, const Addressing& at) {
    const Index count = sliced ? layer.column_phases : columns;
    const Line* end = context.locate(at, i % layer.row_phases, 0, count, 1, N, lines);
    tensor += group * at.group + i / layer.row_phases * at.row;
    for (Index slice = 0; slice < columns / count; ++slice)
      move<ADD>(reinterpret_cast<Real*>(row + slice * count * taps), 1,
                tensor + slice * N * at.column, sliced ? at.column : at.group, lines, end,
                sliced ? min(N, channels - slice * N) : groups);
  }

  // Writes z of both orders of the two rows.
  void correlate(Index i, Index j) {
    V *const z = centre_of(i, j), *const mirrored = centre_of(j, i);
    const Index reach = lags / 2, taps = this->taps;
    std::memset(z - reach, 0, lags * sizeof(V));
    for (Index c = 0; c < columns; c += AT_ONCE)
      with_constant<AT_ONCE>(min(AT_ONCE, columns - c), [&](auto count) {
        const V *left = bank + i * row_size + c * taps, *right = bank + j * row_size + c * taps;
        for (Index t = 0; t < taps; ++t) {
          V lefts[count];
#pragma GCC unroll 4
          for (int k = 0; k < count.value; ++k) lefts[k] = left[k * taps + t];
          V* shifted = z - positions[t];
#pragma GCC unroll 2
          for (Index u = i == j ? t : 0; u < taps; ++u) {
            V& entry = shifted[positions[u]];
            V sum = entry;
#pragma GCC unroll 4
            for (int k = 0; k < count.value; ++k) sum += lefts[k] * right[k * taps + u];
            entry = sum;
          }
        }
      });
    for (Index lag = i == j ? 0 : -reach; lag <= reach; ++lag) {
      if (sliced) {
        Real sum = 0;
        for (Index lane = 0; lane < N; ++lane) sum += z[lag][lane];
        z[lag] = V{} + sum;
      }
      mirrored[-lag] = z[lag];
    }
  }

  void sum_row(Index i) {
    const V diagonal = *centre_of(i, i);
    *centre_of(i, i) = V{};
    V radius = {};
    for (Index j = 0; j < layer.rows; ++j) {
      V* z = centre_of(i, j) - lags / 2;
      V pair = {};
      for (Index lag = 0; lag < lags; ++lag) {
        const V entry = z[lag];
        pair += context.squares() ? entry * entry : magnitude<Real>(entry);
        if (!context.squares()) z[lag] = entry > 0 ? V{} + 1 : entry < 0 ? V{} - 1 : V{};
      }
      radius += pair;
    }
    for (Index l = 0; l < groups; ++l) context.store_row(group + l, i, diagonal[l], radius[l]);
  }

  void weigh_rows() {
    for (Index i = 0; i < layer.rows; ++i) owns[i] = slopes[i] = V{};
    context.weigh_rows(group, groups, [&](Index lane, Index i, Real own, Real slope) {
      if (sliced) owns[i] += own, slopes[i] += slope;
      else owns[i][lane] = own, slopes[i][lane] = slope;
    });
  }

  void differentiate_row(Index i) {
    const Index taps = this->taps;
    // Some neighbouring entries of the row at a time; past its end, the last one again.
    for (Index entry = 0, column = 0, tap = 0; entry < row_size; entry += AT_ONCE) {
      Index starts[AT_ONCE], shifts[AT_ONCE];
      V totals[AT_ONCE];
#pragma GCC unroll 4
      for (int k = 0; k < AT_ONCE; ++k) {
        starts[k] = column, shifts[k] = positions[tap];
        totals[k] = owns[i] * bank[i * row_size + column + tap];
        if (column + tap + 1 < row_size && ++tap == taps) tap = 0, column += taps;
      }
      for (Index j = 0; j < layer.rows; ++j) {
        const V *z = centre_of(i, j), *right = bank + j * row_size;
        V sums[AT_ONCE] = {};
        for (Index u = 0; u < taps; ++u)
#pragma GCC unroll 4
          for (int k = 0; k < AT_ONCE; ++k)
            sums[k] += (z - shifts[k])[positions[u]] * (right + starts[k])[u];
#pragma GCC unroll 4
        for (int k = 0; k < AT_ONCE; ++k) totals[k] += (slopes[i] + slopes[j]) * sums[k];
      }
#pragma GCC unroll 4
      for (int k = 0; k < AT_ONCE; ++k) gradient[min(entry + k, row_size - 1)] = totals[k];
    }
    if (context.steps()) move_row<true>(i, gradient, context.output(), layer.gradient);
    else move_row(i, gradient, context.output(), layer.gradient);
  }

  const Context<Real>& context;
  const LayerRecord& layer;
  const bool sliced;                                    // the lanes are channels
  const Index taps, lags, channels, columns, row_size;  // the last two in vectors
  const Index* const positions;
  V* const bank;  // [row][column][tap]
  V* signs;       // [row][row][lag]
  V* const owns;
  V* const slopes;
  V* const gradient;  // [column][tap]
  Line* const lines;
  Index group = 0, groups = 0;
};

}  // namespace
}  // namespace fk::cpu
