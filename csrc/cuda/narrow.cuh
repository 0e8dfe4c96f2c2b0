// Groups of one row, one to a lane. Taps lie on the grid of lags, so that a lag is an offset.
#pragma once

#include "work.cuh"

namespace fk::gpu {

// The offset of this thread's group's entry, or -1 for padding.
template <class V>
__device__ int locate(const Work<V>& work, int column, int tap, int stride, int phases_at) {
  const int* line = work.lines() + tap * 4 * NARROW_GROUPS + work.thread % NARROW_GROUPS;
  const Addend term = work.template column_term<true>(column, stride, phases_at);
  return line[NARROW_GROUPS] & term.bits ? line[0] + term.offset : -1;
}

template <class V, class Weight>
__device__ void narrow_pack(const Work<V>& work, const Weight* weight) {
  using Real = typename V::Real;
  constexpr int N = NARROW_GROUPS, WARPS = V::THREADS / N;
  const Unit& unit = work.unit;
  const int row = work.thread % N, warp = work.thread / N;
  const int taps = unit.taps, lags = 2 * unit.centre + 1, columns = unit.columns;
  const int* positions = work.arguments.words + unit.positions_at;
  Real* const bank = work.template array<Real>(unit.packed) + row;

  for (int entry = warp; entry < columns * lags; entry += WARPS) bank[entry * N] = 0;
  __syncthreads();
  Real squares = 0;
  for (int entry = warp; entry < columns * taps; entry += WARPS) {
    const int column = entry / taps, tap = entry % taps;
    const int offset = locate(work, column, tap, unit.weight_column, unit.weight_phases_at);
    const Real x = offset < 0 ? 0 : Real(weight[offset]);
    bank[(column * lags + positions[tap]) * N] = x;
    squares += x * x;
  }
  const Real diagonal = work.reduce(squares, row, N, WARPS, Add{});
  if (warp == 0 && row < unit.rows) {
    work.diagonals()[unit.first_row + row] = diagonal;
    work.row_array(SCALES)[unit.first_row + row] = 1;
  }
}

template <class V>
__device__ void narrow_gram(const Work<V>& work) {
  using Real = typename V::Real;
  constexpr int N = NARROW_GROUPS, WARPS = V::THREADS / N;
  const Unit& unit = work.unit;
  const int row = work.thread % N, warp = work.thread / N, lags = 2 * unit.centre + 1;
  const int first = work.item.column, end = min(first + NARROW_BLOCK, unit.centre + 1);
  const int* positions = work.arguments.words + unit.positions_at;
  const Real* const bank = work.template array<Real>(unit.packed) + row;
  Real sizes = 0;
  for (int lag = first + warp; lag < end; lag += WARPS) {
    Real z = 0;
    for (int column = 0; lag > 0 && column < unit.columns; ++column)
#pragma unroll 4
      for (int tap = 0; tap < unit.taps; ++tap) {
        const Real* left = bank + (column * lags + positions[tap]) * N;
        z += left[0] * left[lag * N];
      }
    work.template array<Real>(unit.kept)[lag * N + row] = kept_of<V>(z);
    sizes += V::SQUARES ? z * z : fabs(z);
  }
  sizes = 2 * work.reduce(sizes, row, N, WARPS, Add{});
  if (warp == 0)
    work.template array<Real>(unit.partials)[first / NARROW_BLOCK * unit.padded + row] = sizes;
}

template <class V>
__device__ void narrow_gradient(const Work<V>& work) {
  using Real = typename V::Real;
  constexpr int N = NARROW_GROUPS, WARPS = V::THREADS / N;
  const Unit& unit = work.unit;
  const int row = work.thread % N, taps = unit.taps, lags = 2 * unit.centre + 1;
  const int* positions = work.arguments.words + unit.positions_at;
  const Real* const bank = work.template array<Real>(unit.packed) + row;
  const Real* const kept = work.template array<Real>(unit.kept) + row;
  const Real own = work.of_row(OWNS, row), slope = work.of_row(SLOPES, row);
  Real* const out = work.output();

  const int end = min(work.item.column + NARROW_BLOCK, unit.columns * taps);
  for (int entry = work.item.column + work.thread / N; entry < end; entry += WARPS) {
    const int column = entry / taps, tap = entry % taps, position = positions[tap];
    const Real* line = bank + column * lags * N;
    Real result = 0;
#pragma unroll 4
    for (int other = 0; other < taps; ++other)
      result += kept[abs(positions[other] - position) * N] * line[positions[other] * N];
    const int offset = locate(work, column, tap, unit.gradient_column, unit.gradient_phases_at);
    if (offset < 0) continue;
    result = 2 * slope * result + own * line[position * N];
    out[offset] = work.steps() ? stepped(out[offset], result) : result;
  }
}

}  // namespace fk::gpu
