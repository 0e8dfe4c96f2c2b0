// One block's matrix product: operands stream through shared memory by asynchronous copies, several
// steps ahead of the tensor cores (float16) or of plain multiply-adds (float32, float64).
#pragma once

#include <cuda_fp16.h>
#include <cuda_pipeline.h>
#include <mma.h>

#include <type_traits>

#include "items.h"

namespace fk::gpu {

// With SQUARES it computes the forms "distance" and "step", and otherwise the hinge.
template <bool SQUARES_, class Operand_, int TILE_, int SMALL_, int DEPTH_, int WARPS, int STAGES_>
struct Variant {
  using Operand = Operand_;
  using Small = Variant<SQUARES_, Operand_, SMALL_, SMALL_, DEPTH_, WARPS, STAGES_>;
  using Real = std::conditional_t<std::is_same_v<Operand, double>, double, float>;
  using Kept = std::conditional_t<SQUARES_, Real, signed char>;  // of an entry of the Gram
  static constexpr bool SQUARES = SQUARES_, HALF = std::is_same_v<Operand, __half>;
  static constexpr int TILE = TILE_, SMALL = SMALL_, DEPTH = DEPTH_;
  static constexpr int THREADS = 32 * WARPS, STAGES = STAGES_;
  static constexpr int VECTOR = 16 / sizeof(Operand);  // operands in one copy

  // Rows in shared memory are padded by 16 bytes, which spreads a column over the banks and is
  // the multiple that wmma asks of a stride.
  static constexpr int BY_DEPTH = DEPTH + VECTOR, BY_TILE = TILE + VECTOR;
  static constexpr int SIDE = TILE * BY_DEPTH;  // operands in one side of one stage
  static_assert(DEPTH * BY_TILE <= SIDE && TILE % DEPTH == 0 && STAGES >= 2);
  static constexpr int PITCH = TILE + 16 / sizeof(Real);  // of the result
  static constexpr int STAGE_BYTES = 2 * STAGES * SIDE * sizeof(Operand);
  static constexpr int RESULT_BYTES = (TILE * PITCH + 3 * TILE) * sizeof(Real);
  static constexpr int SHARED_BYTES = STAGE_BYTES > RESULT_BYTES ? STAGE_BYTES : RESULT_BYTES;
};

// One thread's part in copying a matrix to shared memory.
template <class V, int ROWS, int COLUMNS>
struct Copies {
  static constexpr int PER_ROW = COLUMNS / V::VECTOR, ROWS_AT_ONCE = V::THREADS / PER_ROW;
  static constexpr int COUNT = ROWS / ROWS_AT_ONCE, PITCH = COLUMNS + V::VECTOR;
  static_assert(V::THREADS % PER_ROW == 0 && ROWS % ROWS_AT_ONCE == 0);
  int target, sources[COUNT];

  template <class RowAt>
  __device__ __forceinline__ Copies(int thread, RowAt row_at) {
    const int row = thread / PER_ROW, column = thread % PER_ROW * V::VECTOR;
    target = row * PITCH + column;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) sources[i] = row_at(row + i * ROWS_AT_ONCE) + column;
  }

  __device__ __forceinline__ void start(typename V::Operand* to,
                                        const typename V::Operand* from) const {
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      __pipeline_memcpy_async(to + target + i * ROWS_AT_ONCE * PITCH, from + sources[i], 16);
  }
};

// The left side is [TILE][DEPTH]. The right one is too if TRANSPOSED, else it is [DEPTH][TILE].
template <class V, bool TRANSPOSED>
struct TensorCores {
  static constexpr int ACROSS = V::THREADS / 64;  // warps; there are two down
  static constexpr int ROWS = V::TILE / 32, COLUMNS = V::TILE / ACROSS / 16;  // fragments of a warp
  using RightLayout =
      std::conditional_t<TRANSPOSED, nvcuda::wmma::col_major, nvcuda::wmma::row_major>;

  nvcuda::wmma::fragment<nvcuda::wmma::accumulator, 16, 16, 16, float> sums[ROWS][COLUMNS];
  const int row, column;

  __device__ __forceinline__ explicit TensorCores(int thread)
      : row(thread / 32 / ACROSS * ROWS * 16), column(thread / 32 % ACROSS * COLUMNS * 16) {
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS; ++i)
      nvcuda::wmma::fill_fragment(sums[i / COLUMNS][i % COLUMNS], 0.0f);
  }

  __device__ __forceinline__ void add(const __half* left, const __half* right) {
    using namespace nvcuda::wmma;
#pragma unroll
    for (int k = 0; k < V::DEPTH; k += 16) {
      fragment<matrix_b, 16, 16, 16, __half, RightLayout> b[COLUMNS];
#pragma unroll
      for (int j = 0; j < COLUMNS; ++j) {
        const int at = column + 16 * j;
        if (TRANSPOSED) load_matrix_sync(b[j], right + at * V::BY_DEPTH + k, V::BY_DEPTH);
        else load_matrix_sync(b[j], right + k * V::BY_TILE + at, V::BY_TILE);
      }
#pragma unroll
      for (int i = 0; i < ROWS; ++i) {
        fragment<matrix_a, 16, 16, 16, __half, row_major> a;
        load_matrix_sync(a, left + (row + 16 * i) * V::BY_DEPTH + k, V::BY_DEPTH);
#pragma unroll
        for (int j = 0; j < COLUMNS; ++j) mma_sync(sums[i][j], a, b[j], sums[i][j]);
      }
    }
  }

  __device__ __forceinline__ void store(float* result) {
#pragma unroll
    for (int i = 0; i < ROWS; ++i)
#pragma unroll
      for (int j = 0; j < COLUMNS; ++j)
        nvcuda::wmma::store_matrix_sync(result + (row + 16 * i) * V::PITCH + column + 16 * j,
                                        sums[i][j], V::PITCH, nvcuda::wmma::mem_row_major);
  }
};

template <class V, bool TRANSPOSED>
struct MultiplyAdds {
  using Real = typename V::Real;
  static constexpr int ACROSS = 8, DOWN = V::THREADS / ACROSS;  // threads, interleaved
  static constexpr int ROWS = V::TILE / DOWN, COLUMNS = V::TILE / ACROSS;

  Real sums[ROWS][COLUMNS] = {};
  const int row, column;

  __device__ __forceinline__ explicit MultiplyAdds(int thread)
      : row(thread / ACROSS), column(thread % ACROSS) {}

  __device__ __forceinline__ void add(const Real* left, const Real* right) {
#pragma unroll 4
    for (int k = 0; k < V::DEPTH; ++k)
#pragma unroll
      for (int j = 0; j < COLUMNS; ++j) {
        const int at = column + ACROSS * j;
        const Real b = right[TRANSPOSED ? at * V::BY_DEPTH + k : k * V::BY_TILE + at];
#pragma unroll
        for (int i = 0; i < ROWS; ++i) sums[i][j] += left[(row + DOWN * i) * V::BY_DEPTH + k] * b;
      }
  }

  __device__ __forceinline__ void store(Real* result) {
#pragma unroll
    for (int i = 0; i < ROWS; ++i)
#pragma unroll
      for (int j = 0; j < COLUMNS; ++j)
        result[(row + DOWN * i) * V::PITCH + column + ACROSS * j] = sums[i][j];
  }
};

// Two matrices in global memory. Never __restrict__: other blocks wrote them during this launch,
// and the qualifier would allow non-coherent loads.
template <class Operand>
struct Operands {
  const Operand *left, *right;
};

// Sums `planes` products, each `chunks` steps deep; plane_at(p) says where the p-th pair starts,
// and left_row(i) where row i of the left one starts from there.
// Leaves result[TILE][PITCH] at the start of shared memory, visible to every thread.
template <class V, bool TRANSPOSED, class LeftRow, class PlaneAt>
__device__ __forceinline__ typename V::Real* multiply(char* shared, int thread, int planes,
                                                      int chunks, LeftRow left_row, int right_pitch,
                                                      PlaneAt plane_at) {
  using Operand = typename V::Operand;
  Operand* const stages = reinterpret_cast<Operand*>(shared);
  const Copies<V, V::TILE, V::DEPTH> left(thread, left_row);
  const Copies<V, TRANSPOSED ? V::TILE : V::DEPTH, TRANSPOSED ? V::DEPTH : V::TILE> right(
      thread, [&](int row) { return row * right_pitch; });
  int plane = 0, chunk = 0;
  Operands<Operand> next = {};
  const auto fetch = [&](int stage) {
    if (plane < planes) {
      if (chunk == 0) next = plane_at(plane);
      Operand* to = stages + 2 * stage * V::SIDE;
      left.start(to, next.left);
      right.start(to + V::SIDE, next.right);
      next.left += V::DEPTH;
      next.right += TRANSPOSED ? V::DEPTH : V::DEPTH * right_pitch;
      if (++chunk == chunks) chunk = 0, ++plane;
    }
    __pipeline_commit();  // an empty group too, so that counting groups counts steps
  };

  std::conditional_t<V::HALF, TensorCores<V, TRANSPOSED>, MultiplyAdds<V, TRANSPOSED>> sums{thread};
  for (int stage = 0; stage < V::STAGES - 1; ++stage) fetch(stage);
  for (int steps = planes * chunks, stage = 0; steps > 0; --steps) {
    __pipeline_wait_prior(V::STAGES - 2);
    __syncthreads();  // this stage has arrived, and every warp has left the one before it
    fetch(stage == 0 ? V::STAGES - 1 : stage - 1);
    sums.add(stages + 2 * stage * V::SIDE, stages + (2 * stage + 1) * V::SIDE);
    stage = stage + 1 == V::STAGES ? 0 : stage + 1;
  }
  __syncthreads();  // the result overwrites the stages
  auto* result = reinterpret_cast<typename V::Real*>(shared);
  sums.store(result);
  __syncthreads();
  return result;
}

}  // namespace fk::gpu
