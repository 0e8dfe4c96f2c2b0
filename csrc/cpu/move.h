// Between a strided tensor and a tile whose lines are vectors.
#pragma once

#include "simd.h"

namespace fk::cpu {
namespace {

constexpr Index MOST_LANE_BYTES = 256;  // of a tile

// Where the first lane of a tile's line lies, in the tile and in the tensor.
struct Line {
  Index own, other;
};

template <bool ADD, class Real>
FK_INLINE void put(Real* to, Vector<Real> vector) {
  store(to, ADD ? load(to) + vector : vector);
}

// For at least a vector of lines that lie side by side from `other` on. The last square overlaps
// the one before it. A tile's last vector is filled up with zeros.
template <bool ADD, class Real, class Element>
FK_INLINE void move_squares(Real* tile, const Line* lines, Element* other, Index stride, Index run,
                            Index lanes) {
  using V = Vector<Real>;
  constexpr Index N = LANES<Real>;
  for (Index done = 0; done < run; done += N) {
    const Index first = min(done, run - N);
    for (Index lane = 0; lane < lanes; lane += N) {
      const Index count = lanes - lane;
      Element* const corner = other + lane * stride + first;
      const auto own = [&](int i) FK_INLINED { return tile + lines[first + i].own + lane; };
      if constexpr (std::is_const_v<Element>)
        transpose<Real>(
            [&](int i) FK_INLINED { return i < count ? load<Real>(corner + i * stride) : V{}; },
            [&](int j, V line) FK_INLINED { store(own(j), line); });
      else
        transpose<Real>([&](int i)
                            FK_INLINED { return ADD && first + i < done ? V{} : load(own(i)); },
                        [&](int j, V part) FK_INLINED {
                          if (j < count) put<ADD>(corner + j * stride, part);
                        });
    }
  }
}

// For fewer lines that fill the tensor from `other` on, lane after lane, as a kernel's taps do.
// The transposes overlap and pass the end, so they work on a copy.
template <bool ADD, class Real, class Element>
void move_interleaved(Real* tile, const Line* lines, Element* other, Index run, Index lanes) {
  using V = Vector<Real>;
  constexpr Index N = LANES<Real>;
  alignas(VECTOR_BYTES) Real copy[MOST_LANE_BYTES / sizeof(Real) * N];
  if constexpr (std::is_const_v<Element>) {
    for (Index at = 0; at < lanes * run; at += N) store(copy + at, load<Real>(other + at));
    store(copy + lanes * run, V{});
    for (Index lane = 0; lane < lanes; lane += N)
      transpose<Real>([&](int i) FK_INLINED { return load(copy + (lane + i) * run); },
                      [&](int j, V line) FK_INLINED {
                        if (j < run) store(tile + lines[j].own + lane, line);
                      });
  } else {
    for (Index lane = 0; lane < lanes; lane += N)
      transpose<Real>([&](int i)
                          FK_INLINED { return i < run ? load(tile + lines[i].own + lane) : V{}; },
                      [&](int j, V part) FK_INLINED { store(copy + (lane + j) * run, part); });
    for (Index at = 0; at < lanes * run; at += N) put<ADD>(other + at, load(copy + at));
  }
}

template <bool ADD, class Real, class Element>
FK_INLINE void move_one(Real& own, Element& other) {
  if constexpr (std::is_const_v<Element>) own = other;
  else other = ADD ? other + own : own;
}

// Copies between tile[line.own + lane * lane_stride] and tensor[line.other + lane * stride]: into
// the tile if the tensor is const, else out of it, or with ADD onto it.
template <bool ADD, class Real, class Element>
void move(Real* tile, Index lane_stride, Element* tensor, Index stride, const Line* lines,
          const Line* end, Index lanes) {
  constexpr bool READ = std::is_const_v<Element>;
  constexpr Index N = LANES<Real>;
  const Index whole = lane_stride == 1 ? lanes / N * N : 0;
  for (Index run; lines < end; lines += run) {  // of lines that lie side by side in the tensor
    for (run = 1; lines + run < end && lines[run].other == lines->other + run;) ++run;
    Element* other = tensor + lines->other;
    Index lane = 0;
    if (run >= N && lane_stride == 1)
      move_squares<ADD>(tile, lines, other, stride, run, lane = lanes % N > 2 ? lanes : whole);
    else if (run == stride && run < N && 4 * run >= N && run > 1 && whole) {
      // Such runs lie far apart, and each is too short for the processor to fetch ahead.
      for (Index at = 0; 2 * run < end - lines && at < whole * run; at += CACHE_LINE / sizeof(Real))
        __builtin_prefetch(tensor + lines[2 * run].other + at, !READ);
      move_interleaved<ADD>(tile, lines, other, run, lane = whole);
    } else if (run == 1 && stride == 1)
      for (; lane < whole; lane += N) {
        if constexpr (READ) store(tile + lines->own + lane, load<Real>(other + lane));
        else put<ADD>(other + lane, load(tile + lines->own + lane));
      }
    for (Index i = 0; lane < lanes && i < run; ++i) {
      Real* const own = tile + lines[i].own;
#pragma GCC unroll 4
      for (Index l = lane; l < lanes; ++l)
        move_one<ADD>(own[l * lane_stride], other[i + l * stride]);
    }
  }
}

}  // namespace
}  // namespace fk::cpu
