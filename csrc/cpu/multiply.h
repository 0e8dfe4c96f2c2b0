// The one matrix product, which does the Gram tiles, the gradient and the transforms between them.
#pragma once

#include "simd.h"

namespace fk::cpu {
namespace {

// c[row][lane] (+)= sum over step of a[row][step] * b[step][lane]. Entries of a are broadcast, so
// it can have any strides; width is a whole number of vectors.
template <class Real>
struct Product {
  Index rows, depth, width;
  Index a_row, a_step, b_step, c_row;
  bool accumulate = false;
  // Memory that a later product needs, fetched into L2 a little at every step.
  const Real* ahead[2] = {};
  Index ahead_size = 0;
  // With PAIRS, each entry of a and b is two 16-bit integers, and their sum is multiplied by these.
  const Real* row_units = nullptr;  // or by 1
  const Real* lane_units = nullptr;
};

constexpr int TILE_ROWS = 6, TILE_VECTORS = REGISTERS / 8;

template <class Real, int ROWS, int VECTORS, bool FETCH, bool PAIRS>
FK_INLINE void multiply_tile(const Product<Real>& shape, Index top, Index lane, const Real* a,
                             const Real* b, Real* c, Index& fetched, Index pace) {
  using V = Vector<Real>;
  using Ints = typename Simd<Real>::Ints;
  const Index a_row = shape.a_row, a_step = shape.a_step, b_step = shape.b_step;
  const Index c_row = shape.c_row;
  const char* first = reinterpret_cast<const char*>(shape.ahead[0]);
  const char* second = reinterpret_cast<const char*>(shape.ahead[1]);
  a += top * a_row, b += lane, c += top * c_row + lane;
  std::conditional_t<PAIRS, Ints, V> sums[ROWS][VECTORS] = {};
  if constexpr (FETCH)
    for (int row = 0; row < ROWS; ++row)
      for (int byte = 0; byte < VECTORS * VECTOR_BYTES; byte += CACHE_LINE)
        __builtin_prefetch(reinterpret_cast<char*>(c + row * c_row) + byte, 1);
  Index step = shape.depth;
  do {
    V right[VECTORS];
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; ++v) right[v] = load(b + v * LANES<Real>);
#pragma GCC unroll 6
    for (int row = 0; row < ROWS; ++row)
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; ++v)
        if constexpr (PAIRS)
          sums[row][v] = add_pair_products(
              sums[row][v], Ints{} + *reinterpret_cast<const std::int32_t*>(a + row * a_row),
              Ints(right[v]));
        else sums[row][v] += a[row * a_row] * right[v];
    if constexpr (FETCH) {
      __builtin_prefetch(first + fetched, 0, 2);
      __builtin_prefetch(second + fetched, 0, 2);
      fetched += pace;
    }
    a += a_step, b += b_step;
  } while (--step);
  const auto finish = [&](auto accumulate) FK_INLINED {
#pragma GCC unroll 6
    for (int row = 0; row < ROWS; ++row) {
      const Real unit = PAIRS && shape.row_units ? shape.row_units[top + row] : 1;
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; ++v) {
        V sum = __builtin_convertvector(sums[row][v], V);
        if constexpr (PAIRS) sum = sum * unit * load(shape.lane_units + lane + v * LANES<Real>);
        Real* to = c + row * c_row + v * LANES<Real>;
        store(to, accumulate ? sum + load(to) : sum);
      }
    }
  };
  shape.accumulate ? finish(std::true_type()) : finish(std::false_type());
}

// Calls body with count as a compile-time constant, for 1 <= count <= MOST.
template <int MOST, class Body>
FK_INLINE void with_constant(Index count, Body body) {
  if (count == MOST) body(std::integral_constant<int, MOST>());
  else if constexpr (MOST > 1) with_constant<MOST - 1>(count, body);
}

template <bool FETCH, bool PAIRS = false, class Real>
void multiply(const Product<Real>& shape, const Real* a, const Real* b, Real* c) {
  constexpr Index TILE_WIDTH = TILE_VECTORS * LANES<Real>;
  Index fetched = 0, pace = 0;
  if constexpr (FETCH) {
    const Index steps =
        ceil_div(shape.rows, TILE_ROWS) * ceil_div(shape.width, TILE_WIDTH) * shape.depth;
    pace = min(CACHE_LINE, ceil_div(shape.ahead_size * sizeof(Real), steps));
  }
  for (Index row = 0; row < shape.rows; row += TILE_ROWS)
    for (Index lane = 0; lane < shape.width; lane += TILE_WIDTH)
      with_constant<TILE_VECTORS>(
          min(TILE_WIDTH, shape.width - lane) / LANES<Real>, [&](auto vectors) FK_INLINED {
            with_constant<TILE_ROWS>(min(TILE_ROWS, shape.rows - row), [&](auto rows) FK_INLINED {
              multiply_tile<Real, rows, vectors, FETCH, PAIRS>(shape, row, lane, a, b, c, fetched,
                                                               pace);
            });
          });
}

}  // namespace
}  // namespace fk::cpu
