// The gradient or step: signs or entries weighed into factors, and their product with the packed
// rows.
#pragma once

#include "work.cuh"

namespace fk::gpu {

template <class V>
__device__ void weigh(const Work<V>& work) {
  using Real = typename V::Real;
  using Operand = typename V::Operand;
  using Kept = typename V::Kept;
  using Word =
      std::conditional_t<V::SQUARES, Real, int>;  // what is stored to shared memory at once
  constexpr int WORDS = 16 / sizeof(Word), PER_WORD = sizeof(Word) / sizeof(Kept),
                RUN = WORDS * PER_WORD;
  constexpr int TILE = V::TILE, THREADS = V::THREADS, VECTOR = V::VECTOR, PITCH = TILE + PER_WORD;
  struct Row {
    Real slope, scale, gain, own;
  };
  const Item& item = work.item;
  const int thread = work.thread, padded = work.unit.padded;
  Row* const rows = reinterpret_cast<Row*>(work.shared);  // the tile's, then its columns'
  Kept* const kept = reinterpret_cast<Kept*>(rows + 2 * TILE);
  static_assert(2 * TILE * sizeof(Row) + TILE * PITCH * sizeof(Kept) <= V::SHARED_BYTES);
  Kept* stored = work.template array<Kept>(work.unit.kept) +
                 (Index(item.lag) * padded + item.row) * padded + item.column;
  constexpr int EACH = TILE * TILE / RUN / THREADS;
  Run<Word, WORDS> loaded[EACH];
#pragma unroll
  for (int k = 0; k < EACH; ++k) {
    const int at = RUN * (thread + k * THREADS);
    loaded[k] = run_at<WORDS>(reinterpret_cast<Word*>(stored + at / TILE * padded + at % TILE));
  }
  for (int i = thread; i < 2 * TILE; i += THREADS) {
    const int row = i < TILE ? item.row + i : item.column + i - TILE;
    rows[i] = {work.of_row(SLOPES, row), work.of_row(SCALES, row), work.of_row(GAINS, row),
               work.of_row(OWNS, row)};
  }
#pragma unroll
  for (int k = 0; k < WORDS * EACH; ++k) {
    const int at = RUN * (thread + k / WORDS * THREADS) + k % WORDS * PER_WORD;
    *reinterpret_cast<Word*>(kept + at / TILE * PITCH + at % TILE) =
        loaded[k / WORDS].entries[k % WORDS];
  }
  __syncthreads();

  const bool mirrored = work.mirrored();
  const int column = thread % (TILE / VECTOR) * VECTOR;
  for (int side = 0; side <= int(mirrored); ++side) {
    const int lag = work.unit.centre + (side ? -item.lag : item.lag);
    const int by_row = side ? 1 : PITCH, by_column = side ? PITCH : 1;
    Operand* out = work.template array<Operand>(work.unit.factors) +
                   (lag * padded + (side ? item.column : item.row)) * padded +
                   (side ? item.row : item.column) + column;
    Real slope[VECTOR], scale[VECTOR];
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) {
      const Row& other = rows[(1 - side) * TILE + column + j];
      slope[j] = other.slope, scale[j] = other.scale;
    }
    for (int i = thread / (TILE / VECTOR); i < TILE; i += THREADS / (TILE / VECTOR)) {
      const Row row = rows[side * TILE + i];
      Run<Operand, VECTOR> run;
#pragma unroll
      for (int j = 0; j < VECTOR; ++j) {
        Real factor = kept[i * by_row + (column + j) * by_column];
        if constexpr (V::SQUARES) factor = factor * scale[j] * row.scale;  // it was of packed rows
        factor *= row.slope + slope[j];
        const bool own = !mirrored && i == column + j;
        run.entries[j] = Operand((own ? row.own : factor) * scale[j] * row.gain);
      }
      run_at<VECTOR>(out + i * padded) = run;
    }
  }
}

// A line's factors start at a lag that its tap sets, and move on with the other operand's.
template <class V>
__device__ void gradient(const Work<V>& work) {
  using Real = typename V::Real;
  using Operand = typename V::Operand;
  constexpr int TILE = V::TILE;
  const Item& item = work.item;
  const Unit& unit = work.unit;
  const int thread = work.thread, pitch = unit.pitch, padded = unit.padded;
  const int* const lines = work.lines();
  Real* result = multiply<V, false>(
      work.shared, thread, unit.taps, (unit.rows + V::DEPTH - 1) / V::DEPTH,
      [&](int i) { return lines[3 * TILE + i] * padded; }, pitch,
      [&](int tap) {
        const int lags_2 = 2 * unit.taps_2 - 1;
        const int lag = box(tap, unit.taps_1, unit.taps_2, (2 * unit.taps_1 - 1) * lags_2, lags_2);
        return Operands<Operand>{
            work.template array<Operand>(unit.factors) + lag * padded * padded,
            work.template array<Operand>(unit.packed) + tap * padded * pitch + item.column};
      });

  // A thread keeps one line and goes through the columns, or the other way round.
  Real* const ranges = result + TILE * V::PITCH;
  Addend* const others = reinterpret_cast<Addend*>(ranges + TILE);
  const bool along_lines = item.along_lines;
  const auto term = [&](bool line, int i) {
    return line ? Addend{lines[i], lines[TILE + i]}
                : work.template column_term<true>(item.column + i, unit.gradient_column,
                                                  unit.gradient_phases_at);
  };
  if (thread < TILE) {
    const Real gain = work.of_row(GAINS, lines[2 * TILE + thread]);
    ranges[thread] = gain == 0 ? 1 : 1 / gain;
    others[thread] = term(!along_lines, thread);
  }
  const int index = thread % TILE;
  const Addend own = term(along_lines, index);
  Real* const out = work.output() + own.offset;
  __syncthreads();
  constexpr int STRIDE = V::THREADS / TILE;
  const auto value_at = [&](int i) {
    const int line = along_lines ? index : i, column = along_lines ? i : index;
    return result[line * V::PITCH + column] * ranges[line];
  };
  if (!work.steps()) {
#pragma unroll 8
    for (int i = thread / TILE; i < TILE; i += STRIDE) {
      const Addend other = others[i];
      const Real value = value_at(i);
      if (own.bits & other.bits) out[other.offset] = value;
    }
    return;
  }
  // Several loads come before their stores, or each would wait for the store before it.
  constexpr int BATCH = 16;
  static_assert(TILE % (BATCH * STRIDE) == 0);
#pragma unroll 1
  for (int first = thread / TILE; first < TILE; first += BATCH * STRIDE) {
    Real old[BATCH];
#pragma unroll
    for (int k = 0, i = first; k < BATCH; ++k, i += STRIDE)
      old[k] = own.bits & others[i].bits ? out[others[i].offset] : 0;
#pragma unroll
    for (int k = 0, i = first; k < BATCH; ++k, i += STRIDE)
      if (own.bits & others[i].bits) out[others[i].offset] = stepped(old[k], value_at(i));
  }
}

}  // namespace fk::gpu
