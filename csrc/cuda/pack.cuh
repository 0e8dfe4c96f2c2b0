// From a weight in any layout to operands, with each row's diagonal on the way.
#pragma once

#include "work.cuh"

namespace fk::gpu {

// Each row has its own scale, as dead rows are 1e15 times smaller than live ones. The first columns
// set it, so that the weight is read once. If a later entry might overflow, the item starts again
// with a scale from all of them.
template <bool ALONG_LINES, class V, class Weight>
__device__ void pack(const Work<V>& work, const Weight* weight) {
  using Real = typename V::Real;
  using Operand = typename V::Operand;
  constexpr int PEAK_EXPONENT = 6;  // far from float16's subnormals, with room for larger entries
  constexpr Real SAFE_SQUARES = Real(65504.0 * 65504.0);
  constexpr int LINES = ALONG_LINES ? PACK_LINES : PACK_LINES / 2, WIDTH = ALONG_LINES ? 64 : 128;
  constexpr int EACH = LINES * WIDTH / V::THREADS, PER_LINE = V::THREADS / LINES;
  static_assert(LINES * (WIDTH + 1) * sizeof(Real) <= V::SHARED_BYTES);
  const Unit& unit = work.unit;
  const int thread = work.thread, own = thread / PER_LINE, pitch = unit.pitch;
  const int first = work.first_column(), end = work.end_column();
  const int* const rows = work.lines() + 2 * LINES;
  Real* const tile = reinterpret_cast<Real*>(work.shared);

  // Tiles come through shared memory, so that a warp reads along the weight's own runs. Then
  // visit(place, column, entries) is called for runs of this thread's line.
  const auto each_run = [&](int until, auto visit) {
    for (int block = 0; block < work.item.length; ++block) {
      const int* const lines = work.lines() + block * 4 * LINES;
      const int place = lines[3 * LINES + own];
      for (int start = first; start < until; start += WIDTH) {
        const auto line_of = [&](int k) {
          return ALONG_LINES ? thread % LINES : thread / WIDTH + k * (V::THREADS / WIDTH);
        };
        const auto column_of = [&](int k) {
          return ALONG_LINES ? thread / LINES + k * PER_LINE : thread % WIDTH;
        };
        Weight raw[EACH];
#pragma unroll
        for (int k = 0; k < EACH; ++k) {
          const Addend column = work.template column_term<!ALONG_LINES>(
              start + column_of(k), unit.weight_column, unit.weight_phases_at);
          const bool real = lines[LINES + line_of(k)] & column.bits;
          const int offset = lines[line_of(k)];
          raw[k] = real ? weight[offset + column.offset] : Weight{};
        }
#pragma unroll
        for (int k = 0; k < EACH; ++k) tile[line_of(k) * (WIDTH + 1) + column_of(k)] = Real(raw[k]);
        __syncthreads();
        for (int at = thread % PER_LINE * V::VECTOR; at < WIDTH; at += PER_LINE * V::VECTOR)
          if (start + at < end) visit(place, start + at, tile + own * (WIDTH + 1) + at);
        __syncthreads();
      }
    }
  };
  const auto over_row = [&](Real value, auto combine) {
    tile[V::THREADS + thread] = value;
    __syncthreads();
    Real result = 0;
    for (int line = 0; line < LINES; ++line)
      if (rows[line] == rows[own])
        result = combine(result, tile[V::THREADS + line * PER_LINE + thread % PER_LINE]);
    return work.reduce(result, own * PER_LINE, 1, PER_LINE, combine);
  };

  Real scale = 1, inverse = 1, squares;
  for (int judged = min(end, first + WIDTH);; judged = end) {
    if constexpr (V::HALF) {
      Real top = 0;
      each_run(judged, [&](int, int, const Real* entries) {
#pragma unroll
        for (int j = 0; j < V::VECTOR; ++j) top = fmax(top, fabs(entries[j]));
      });
      const int exponent = max((__float_as_int(over_row(top, Larger{})) >> 23) - PEAK_EXPONENT, 1);
      scale = __int_as_float(exponent << 23), inverse = __int_as_float((254 - exponent) << 23);
    }
    double sum = 0;  // a thread's share of a row can be millions of entries
    Operand* const packed = work.template array<Operand>(unit.packed);
    each_run(end, [&](int place, int column, const Real* entries) {
      Run<Operand, V::VECTOR> run;
      Real part = 0;
#pragma unroll
      for (int j = 0; j < V::VECTOR; ++j) {
        const Real x = entries[j] * inverse;
        part += x * x, run.entries[j] = Operand(x);
      }
      sum += part;
      if (place >= 0) run_at<V::VECTOR>(packed + place * pitch + column) = run;
    });
    squares = over_row(Real(sum), Add{});
    if (!V::HALF || judged == end || work.reduce(squares, Larger{}) < SAFE_SQUARES) break;
  }
  const int row = rows[own];
  if (thread % PER_LINE == 0 && row < unit.rows && rows[LINES + own] == row) {  // its tap is 0
    Real* const own_part =
        work.template array<Real>(unit.part_rows) + work.item.part * 2 * unit.padded;
    const bool whole = unit.parts == 1;
    (whole ? work.row_array(SCALES) + unit.first_row : own_part)[row] = scale;
    (whole ? work.diagonals() + unit.first_row : own_part + unit.padded)[row] =
        squares * scale * scale;
  }
}

// Brings a part of some rows to the largest scale among their parts.
template <class V>
__device__ void rescale(const Work<V>& work) {
  using Real = typename V::Real;
  using Operand = typename V::Operand;
  constexpr int PER_ROW = V::THREADS / V::SMALL;
  const Unit& unit = work.unit;
  const int row = work.item.row + work.thread / PER_ROW, place = work.thread % PER_ROW;
  if (row >= unit.rows) return;
  const Real* scales = work.template array<Real>(unit.part_rows) + row;
  Real scale = 0, diagonal = 0;
#pragma unroll 8
  for (int part = 0; part < unit.parts; ++part) {
    scale = fmax(scale, scales[part * 2 * unit.padded]);
    diagonal += scales[(part * 2 + 1) * unit.padded];
  }
  if (work.item.part == 0 && place == 0) {
    work.diagonals()[unit.first_row + row] = diagonal;
    work.row_array(SCALES)[unit.first_row + row] = scale;
  }
  const Real ratio = scales[work.item.part * 2 * unit.padded] / scale;
  const int first = work.first_column() + place * V::VECTOR, end = work.end_column();
  for (int tap = 0; ratio != 1 && tap < unit.taps; ++tap) {
    Operand* line =
        work.template array<Operand>(unit.packed) + (tap * unit.padded + row) * unit.pitch;
    for (int column = first; column < end; column += PER_ROW * V::VECTOR) {
      Run<Operand, V::VECTOR> run = run_at<V::VECTOR>(line + column);
#pragma unroll
      for (Operand& entry : run.entries) entry = Operand(Real(entry) * ratio);
      run_at<V::VECTOR>(line + column) = run;
    }
  }
}

}  // namespace fk::gpu
