// Between a strided tensor and a tile whose lines are vectors.
#pragma once

#include "simd.h"

namespace fk::cpu {
namespace {

constexpr Index MOST_LANE_BYTES = 256;  // of a tile

// For `run` lines that fill the tensor from `other` on, lane after lane, as a kernel's taps do.
// The transposes overlap and pass the end, so they work on a copy.
template <bool ADD, class Real, class Element>
void move_interleaved(Real* own, Index line_stride, Element* other, Index run, Index lanes) {
  constexpr Index N = LANES<Real>;
  alignas(VECTOR_BYTES) Real copy[MOST_LANE_BYTES / sizeof(Real) * N];
  if constexpr (std::is_const_v<Element>) {
    for (Index at = 0; at < lanes * run; at += N) store(copy + at, load<Real>(other + at));
    store(copy + lanes * run, Vector<Real>{});
    for (Index lane = 0; lane < lanes; lane += N)
      transpose<Real>(copy + lane * run, run, own + lane, line_stride, N, run);
  } else {
    for (Index lane = 0; lane < lanes; lane += N)
      transpose<Real>(own + lane, line_stride, copy + lane * run, run, run);
    for (Index at = 0; at < lanes * run; at += N)
      store(other + at, ADD ? load<Real>(other + at) + load(copy + at) : load(copy + at));
  }
}

// Copies between tile[line][lane] and tensor[offsets[line] + lane * stride]: into the tile if the
// tensor is const, else out of it, or with ADD onto it. Padding lines are skipped, as are lanes
// from `lanes` on.
template <bool ADD, class Real, class Element>
void move(Real* tile, Index line_stride, Index lane_stride, Element* tensor, Index stride,
          const Index* offsets, Index lines, Index lanes) {
  constexpr bool READ = std::is_const_v<Element>;
  constexpr Index N = LANES<Real>;
  const Index whole = lane_stride == 1 ? lanes / N * N : 0;
  for (Index line = 0; line < lines;) {
    Real* own = tile + line * line_stride;
    if (offsets[line] < 0) {
      ++line;
      continue;
    }
    Element* other = tensor + offsets[line];
    Index run = 1, lane = 0;  // of lines that lie side by side in the tensor
    while (run < N && line + run < lines && offsets[line + run] == offsets[line] + run) ++run;
    if (run == N)
      for (; lane < whole; lane += N) {
        if constexpr (READ) transpose<Real>(other + lane * stride, stride, own + lane, line_stride);
        else transpose<Real, ADD>(own + lane, line_stride, other + lane * stride, stride);
      }
    else if (run == stride && 4 * run >= N && run > 1 && whole) {
      // Such runs lie far apart, and each is too short for the processor to fetch ahead.
      if (line + 2 * run < lines && offsets[line + 2 * run] >= 0)
        for (Index at = 0; at < whole * run; at += CACHE_LINE / sizeof(Real))
          __builtin_prefetch(tensor + offsets[line + 2 * run] + at, !READ);
      move_interleaved<ADD>(own, line_stride, other, run, lane = whole);
    } else if (run == 1 && stride == 1)
      for (; lane < whole; lane += N) {
        if constexpr (READ) store(own + lane, load<Real>(other + lane));
        else
          store(other + lane, ADD ? load<Real>(other + lane) + load(own + lane) : load(own + lane));
      }
    for (Index i = 0; i < run; ++i)
#pragma GCC unroll 4
      for (Index l = lane; l < lanes; ++l) {
        if constexpr (READ) own[i * line_stride + l * lane_stride] = other[i + l * stride];
        else if constexpr (ADD) other[i + l * stride] += own[i * line_stride + l * lane_stride];
        else other[i + l * stride] = own[i * line_stride + l * lane_stride];
      }
    line += run;
  }
}

}  // namespace
}  // namespace fk::cpu
