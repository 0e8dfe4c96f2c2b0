// The direct method, for depthwise and narrow groups: the sums as the formula has them, with one
// group in each vector lane. Zeros stay exact, so it needs no dead zone.
#pragma once

#include "context.h"

namespace fk::cpu {
namespace {

template <class Real>
class Direct {
 public:
  static Index units(const LayerRecord& layer) { return ceil_div(layer.groups, N); }

  Direct(const Context<Real>& context, Arena& shared, Arena& own)
      : context(context),
        layer(context.layer),
        taps(layer.tap_count()),
        lags(layer.lags()),
        row_size(layer.columns * taps),
        positions(context.problem.table + layer.positions_at),
        bank(shared.take<V>(layer.rows * row_size)),
        signs(shared.take<V>(layer.rows * layer.rows * lags)),
        owns(shared.take<V>(layer.rows)),
        slopes(shared.take<V>(layer.rows)),
        gradient(own.take<V>(row_size)),
        offsets(own.take<Index>(row_size)) {}

  void run(Index unit, const Team& team) {
    group = unit * N, lanes = min(N, layer.groups - group);
    team.each(layer.rows, [&](Index i) {
      std::memset(bank + i * row_size, 0, row_size * sizeof(V));
      move_row(i, bank + i * row_size, context.weight, layer.weight);
    });
    team.each(layer.rows, [&](Index i) { sum_row(i); });
    if (!context.wants_gradient()) return;
    team.each(1, [&](Index) { weigh_rows(); });
    team.each(layer.rows, [&](Index i) { differentiate_row(i); });
  }

 private:
  using V = Vector<Real>;
  static constexpr Index N = LANES<Real>;

  template <bool ADD = false, class Element>
  void move_row(Index i, V* row, Element* tensor, const Addressing& at) {
    context.locate(at, i % layer.row_phases, 0, layer.columns, offsets);
    move<ADD>(reinterpret_cast<Real*>(row), N, 1,
              tensor + group * at.group + i / layer.row_phases * at.row, at.group, offsets,
              row_size, lanes);
  }

  void sum_row(Index i) {
    V diagonal = {}, radius = {};
    for (Index j = 0; j < layer.rows; ++j) {
      V* z = signs + (i * layer.rows + j) * lags;
      std::memset(z, 0, lags * sizeof(V));
      for (Index c = 0; c < row_size; c += taps)
        for (Index t = 0; t < taps; ++t) {
          const V left = bank[i * row_size + c + t];
          const V* right = bank + j * row_size + c;
          V* shifted = z + lags / 2 - positions[t];
#pragma GCC unroll 4
          for (Index u = 0; u < taps; ++u) shifted[positions[u]] += left * right[u];
        }
      if (i == j) diagonal = z[lags / 2], z[lags / 2] = V{};
      V pair = {};
      for (Index lag = 0; lag < lags; ++lag) {
        const V entry = z[lag];
        pair += context.squares() ? entry * entry : magnitude<Real>(entry);
        if (!context.squares()) z[lag] = entry > 0 ? V{} + 1 : entry < 0 ? V{} - 1 : V{};
      }
      radius += pair;
    }
    for (Index l = 0; l < lanes; ++l) context.store_row(group + l, i, diagonal[l], radius[l]);
  }

  void weigh_rows() {
    for (Index i = 0; i < layer.rows; ++i) owns[i] = slopes[i] = V{};
    context.weigh_rows(group, lanes, [&](Index lane, Index i, Real own, Real slope) {
      owns[i][lane] = own, slopes[i][lane] = slope;
    });
  }

  void differentiate_row(Index i) {
    for (Index entry = 0; entry < row_size; ++entry)
      gradient[entry] = owns[i] * bank[i * row_size + entry];
    for (Index j = 0; j < layer.rows; ++j) {
      const V slope = slopes[i] + slopes[j];
      for (Index c = 0; c < row_size; c += taps)
        for (Index u = 0; u < taps; ++u) {
          const V right = slope * bank[j * row_size + c + u];
          const V* shifted = signs + (i * layer.rows + j) * lags + lags / 2 + positions[u];
#pragma GCC unroll 4
          for (Index t = 0; t < taps; ++t) gradient[c + t] += shifted[-positions[t]] * right;
        }
    }
    if (context.steps()) move_row<true>(i, gradient, context.output(), layer.gradient);
    else move_row(i, gradient, context.output(), layer.gradient);
  }

  const Context<Real>& context;
  const LayerRecord& layer;
  const Index taps, lags, row_size;
  const Index* const positions;
  V* const bank;   // [row][column][tap]
  V* const signs;  // [row][row][lag]
  V* const owns;
  V* const slopes;
  V* const gradient;  // [column][tap]
  Index* const offsets;
  Index group = 0, lanes = 0;
};

}  // namespace
}  // namespace fk::cpu
