// Tiles of the Gram matrix, kept only as signs or entries, and as sums of their sizes.
#pragma once

#include "work.cuh"

namespace fk::gpu {

// Takes a tile [TILE][PITCH] at the start of shared memory.
template <class V>
__device__ void reduce_tile(const Work<V>& work, typename V::Real* z) {
  using Real = typename V::Real;
  constexpr int TILE = V::TILE, THREADS = V::THREADS, RUN = 16 / sizeof(Real);
  const Item& item = work.item;
  const Unit& unit = work.unit;
  const int thread = work.thread, padded = unit.padded;

  // Mask, keep signs or entries, and leave magnitudes behind.
  const int first_row = item.row, column = thread % (TILE / RUN) * RUN;
  const int other = item.column + column, size = unit.group_rows;
  const bool diagonal = !work.mirrored(), differentiate = unit.differentiate;
  int group_start[RUN];
#pragma unroll
  for (int j = 0; j < RUN; ++j) group_start[j] = (other + j) / size * size;
  auto* kept = work.template array<typename V::Kept>(unit.kept) + Index(item.lag) * padded * padded;
  for (int i = thread / (TILE / RUN); i < TILE; i += THREADS / (TILE / RUN)) {
    Run<Real, RUN> run = run_at<RUN>(z + i * V::PITCH + column);
    Run<typename V::Kept, RUN> run_kept;
#pragma unroll
    for (int j = 0; j < RUN; ++j) {
      const bool keep = unsigned(first_row + i - group_start[j]) < unsigned(size) &&
                        !(diagonal && i == column + j);
      const Real entry = keep ? run.entries[j] : 0;
      run_kept.entries[j] = kept_of<V>(entry), run.entries[j] = fabs(entry);
    }
    run_at<RUN>(z + i * V::PITCH + column) = run;
    if (differentiate) run_at<RUN>(kept + (first_row + i) * padded + other) = run_kept;
  }
  Real* scales = z + TILE * V::PITCH;  // of the columns, then of the rows
  for (int i = thread; i < 2 * TILE; i += THREADS)
    scales[i] = work.of_row(SCALES, i < TILE ? item.column + i : item.row + i - TILE);
  __syncthreads();

  // A thread for each row, then one for each column. Rows start at different places, so that
  // the threads of a warp read different banks.
  for (int line = thread; line < (diagonal ? TILE : 2 * TILE); line += THREADS) {
    const bool across = line < TILE;
    const int own = line % TILE;
    Real partial = 0;
#pragma unroll 8
    for (int step = 0; step < TILE; ++step) {
      const int j = across ? (step + own) % TILE : step;
      const Real size =
          across ? z[own * V::PITCH + j] * scales[j] : z[j * V::PITCH + own] * scales[TILE + j];
      partial += V::SQUARES ? size * size : size;
    }
    const int lag = unit.centre + (across ? item.lag : -item.lag);
    const int slot = lag * (padded / TILE) + (across ? item.column : item.row) / TILE;
    Real* partials = work.template array<Real>(unit.partials);
    partials[slot * padded + (across ? item.row : item.column) + own] = partial;
  }
}

// Calls visit(run in z, the same run of a part's stored tile) for this thread's runs.
template <class V, class Visit>
__device__ void with_part(const Work<V>& work, typename V::Real* z, int part, Visit visit) {
  using Real = typename V::Real;
  constexpr int RUN = 16 / sizeof(Real), PER_ROW = V::TILE / RUN;
  const int padded = work.unit.padded, column = work.thread % PER_ROW * RUN;
  Real* stored = work.template array<Real>(work.unit.part_grams) + work.item.column + column +
                 ((work.item.lag * work.unit.parts + part) * padded + work.item.row) * padded;
#pragma unroll 8
  for (int i = work.thread / PER_ROW; i < V::TILE; i += V::THREADS / PER_ROW)
    visit(run_at<RUN>(z + i * V::PITCH + column), run_at<RUN>(stored + i * padded));
}

template <class V>
__device__ void gram(const Work<V>& work) {
  using Operand = typename V::Operand;
  const Item& item = work.item;
  const Unit& unit = work.unit;
  const int pitch = unit.pitch, padded = unit.padded, first = work.first_column();
  const int columns = min(work.end_column(), unit.columns) - first;
  auto* z = multiply<V, true>(
      work.shared, work.thread, item.length, (columns + V::DEPTH - 1) / V::DEPTH,
      [&](int i) { return (item.row + i) * pitch; }, pitch,
      [&](int pair) {
        const int tap = item.first_tap + box(pair, item.extent_1, item.extent_2,
                                             unit.taps_1 * unit.taps_2, unit.taps_2);
        const Operand* packed = work.template array<Operand>(unit.packed) + first;
        return Operands<Operand>{packed + tap * padded * pitch,
                                 packed + ((tap + item.shift) * padded + item.column) * pitch};
      });
  if (unit.parts == 1) reduce_tile(work, z);
  else with_part(work, z, item.part, [](auto& run, auto& stored) { stored = run; });
}

template <class V>
__device__ void gram_sum(const Work<V>& work) {
  auto* z = reinterpret_cast<typename V::Real*>(work.shared);
  for (int part = 0; part < work.unit.parts; ++part)
    with_part(work, z, part, [&](auto& run, auto stored) {
      for (int j = 0; part > 0 && j < int(16 / sizeof *z); ++j) stored.entries[j] += run.entries[j];
      run = stored;
    });
  __syncthreads();
  reduce_tile(work, z);
}

template <class V>
__device__ void radius(const Work<V>& work) {
  using Real = typename V::Real;
  constexpr int ROWS = V::SMALL, PER_ROW = V::THREADS / ROWS;
  const Unit& unit = work.unit;
  const int own = work.thread % ROWS, row = work.item.row + own;
  const Real* partials = work.template array<Real>(unit.partials) + row;
  double part = 0;
#pragma unroll 8
  for (int slot = work.thread / ROWS; slot < work.item.length; slot += PER_ROW)
    part += partials[slot * unit.padded];
  Real sizes = work.reduce(Real(part), own, ROWS, PER_ROW, Add{});
  if (work.thread < ROWS && row < unit.rows) {
    const Real scale = work.of_row(SCALES, row);
    if constexpr (V::SQUARES) {  // the root is taken before the row's scale can make the sum
                                 // underflow
      const Real least = Real(0x1p-120);  // below which squares have underflowed
      work.row_array(REACHES)[unit.first_row + row] =
          std::sqrt(sizes < least ? least : sizes) * scale;
      sizes *= scale;
    }
    work.radii()[unit.first_row + row] = sizes * scale;
  }
}

}  // namespace fk::gpu
