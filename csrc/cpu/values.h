// A bank's values at the points, and the products that they enter: as they are, or rounded to
// 16-bit integers, of which one instruction multiplies twice as many.
#pragma once

#include <limits>

#include "context.h"
#include "move.h"
#include "multiply.h"

namespace fk::cpu {
namespace {

constexpr Index PACK_COLUMNS = 256;  // a piece of the bank, which is evaluated by one task

// One group's rows in blocks, whose lanes they are.
template <class Real>
struct Blocks {
  static constexpr Index N = LANES<Real>, LARGEST = MOST_LANE_BYTES / sizeof(Real);
  static constexpr Index STAGGER = 5 * CACHE_LINE / sizeof(Real);  // planes in different cache sets

  const Index rows, columns, points;
  const Index* const live_phases;  // see Method
  const Index given_phases;
  const Index block = min(LARGEST, round_up(rows, N)), blocks = ceil_div(rows, block);
  const Index padded = blocks * block, pieces = ceil_div(columns, PACK_COLUMNS);

  // The columns that are transformed at a time, a power of two, and the phases by which each
  // piece's columns are sorted.
  const Index abreast = Index(1) << std::ilogb(LARGEST / block);
  const Index phases = abreast == 1 ? given_phases : 1;

  Index length(Index piece) const { return min(PACK_COLUMNS, columns - piece * PACK_COLUMNS); }
  Index place(Index column) const {
    if (phases == 1) return column;
    const Index own = column % PACK_COLUMNS;
    return column - own + own % phases * (length(column / PACK_COLUMNS) / phases) + own / phases;
  }
  // How many of a piece's sorted columns count at this point.
  Index live(Index point, Index piece) const {
    return phases == 1 ? length(piece) : length(piece) / phases * live_phases[point];
  }

  Index height(Index b) const { return min(block, rows - b * block); }
  Index width(Index b) const { return round_up(height(b), N); }
};

// A point's tile of the Gram: the rows of block `upper` by the lanes of block `lower`.
struct TileAt {
  Index upper, point, lower, partner;
};

// What some rows add to the gradient of some columns, in `lanes` lanes.
struct Share {
  Index point, start, end, first, count, lanes;
};

template <class Real>
class Floats : Blocks<Real> {
  using Blocks<Real>::rows, Blocks<Real>::columns, Blocks<Real>::points, Blocks<Real>::block;
  using Blocks<Real>::blocks, Blocks<Real>::height, Blocks<Real>::width, Blocks<Real>::live;

 public:
  const Index plane = blocks * columns * block + this->STAGGER;

  Floats(const Blocks<Real>& shape, Arena& shared)
      : Blocks<Real>(shape), values(shared.take<Real>(points * plane)) {}

  Real* at(Index point, Index b, Index column) const {
    return values + point * plane + (b * columns + column) * block;
  }

  // Writes tile[row][lane], whose rows are a block for each point apart.
  void gram(const TileAt& own, const TileAt& next, Real* tile) const {
    const auto depth = [&](Index point, Index column) {
      return min(DEPTH, live(point, column / PACK_COLUMNS) - column % PACK_COLUMNS);
    };
    for (Index column = 0, after; column < columns; column = after) {
      after = column + DEPTH;
      while (after < columns && depth(own.point, after) <= 0) after += DEPTH;
      const TileAt& ahead = after < columns ? own : next;
      const Index start = after < columns ? after : 0;
      multiply<true>(
          Product<Real>{height(own.upper),
                        depth(own.point, column),
                        width(own.lower),
                        1,
                        block,
                        block,
                        points * block,
                        column > 0,
                        {at(ahead.point, own.upper, start), at(ahead.partner, own.lower, start)},
                        depth(ahead.point, start) * block},
          at(own.point, own.upper, column), at(own.partner, own.lower, column), tile);
    }
  }

  // Writes out[column][lane] from factors[row - start][lane], or after row 0 adds to it.
  void gradient(const Share& share, const Real* factors, Real* out) const {
    for (Index row = share.start; row < share.end; row += block) {
      const bool last = row + block >= share.end;
      const Index next = last ? (share.point + 1) % points : share.point;
      const Index next_row = !last                       ? row + block
                             : next || share.end == rows ? share.start
                                                         : share.end;
      const Real* ahead = at(next, next_row / block, share.first);
      multiply<true>(Product<Real>{share.count,
                                   height(row / block),
                                   share.lanes,
                                   block,
                                   1,
                                   block,
                                   block,
                                   row > 0,
                                   {ahead, ahead},
                                   share.count * block},
                     at(share.point, row / block, share.first),
                     factors + (row - share.start) * block, out);
    }
  }

 private:
  static constexpr Index DEPTH = 128;  // of one product, so that its right side stays in L1

  Real* const values;  // [point][block][column][lane]
};

// Each row of each piece has a unit of its own at each point, the smallest at which no 32-bit sum
// can overflow. Two integers that are neighbours along a product's sum share a word, which is kept
// in a Real; so the values are kept twice.
template <class Real>
class Integers : Blocks<Real> {
  using Blocks<Real>::rows, Blocks<Real>::columns, Blocks<Real>::points, Blocks<Real>::block;
  using Blocks<Real>::blocks, Blocks<Real>::padded, Blocks<Real>::pieces, Blocks<Real>::N;
  using Blocks<Real>::height, Blocks<Real>::width, Blocks<Real>::STAGGER;

 public:
  Integers(const Blocks<Real>& shape, Arena& shared, Arena& own)
      : Blocks<Real>(shape),
        by_columns(shared.take<Real>(points * columns_plane)),
        by_rows(shared.take<Real>(points * rows_plane)),
        units(shared.take<Real>(points * pieces * padded)),
        rounded_factors(own.take<Real>(span / 2 * block)),
        factor_units(own.take<Real>(block)) {}

  // Rounds values[column][lane] of one piece of block b.
  void keep(const Real* values, Index point, Index b, Index piece, bool twice) const {
    const Index first = piece * PACK_COLUMNS, count = this->live(point, piece);
    with_lanes(width(b), [&](Index lane, auto vectors) FK_INLINED {
      V squares[vectors] = {}, largest[vectors] = {}, scales[vectors];
      for (Index c = 0; c < count; ++c)
#pragma GCC unroll 4
        for (int v = 0; v < vectors.value; ++v) {
          const V value = load(values + c * block + lane + v * N);
          squares[v] += value * value, largest[v] = larger(largest[v], magnitude<Real>(value));
        }
      for (int v = 0; v < vectors.value; ++v) {
        V norm;
        for (Index l = 0; l < N; ++l) norm[l] = __builtin_sqrtf(squares[v][l]);
        norm = largest[v] < 1e-15f ? 16 * largest[v] : norm;  // where squares may have underflowed
        scales[v] =
            scale_for(norm / NORM, largest[v], units_at(point, piece) + b * block + lane + v * N);
      }
      Real* pairs = columns_at(point, b, first) + lane;
      auto* singles = reinterpret_cast<std::int16_t*>(rows_at(point, b * block, first)) + lane;
      const Index stride = span;
      for (Index c = 0; c < count; c += 2, pairs += block, singles += 2 * stride)
#pragma GCC unroll 4
        for (int v = 0; v < vectors.value; ++v) {
          const Real* in = values + c * block + lane + v * N;
          const Bits even = rounded(load(in) * scales[v]);
          const Bits odd = rounded(c + 1 < count ? load(in + block) * scales[v] : V{});
          store(pairs + v * N, paired(even, odd));
          if (!twice) continue;
          store_halves(singles + v * N, even);
          if (c + 1 < count) store_halves(singles + stride + v * N, odd);
        }
    });
  }

  // As those of Floats.
  void gram(const TileAt& own, const TileAt& next, Real* tile) const {
    const auto depth = [&](Index point, Index column) {
      return ceil_div(this->live(point, column / PACK_COLUMNS), 2);
    };
    for (Index piece = 0; piece < pieces; ++piece) {
      const TileAt& ahead = piece + 1 == pieces ? next : own;
      const Index column = piece * PACK_COLUMNS, start = (piece + 1) % pieces * PACK_COLUMNS;
      multiply<true, true>(Product<Real>{height(own.upper),
                                         depth(own.point, column),
                                         width(own.lower),
                                         1,
                                         block,
                                         block,
                                         points * block,
                                         piece > 0,
                                         {columns_at(ahead.point, own.upper, start),
                                          columns_at(ahead.partner, own.lower, start)},
                                         depth(ahead.point, start) * block,
                                         units_at(own.point, piece) + own.upper * block,
                                         units_at(own.partner, piece) + own.lower * block},
                           columns_at(own.point, own.upper, column),
                           columns_at(own.partner, own.lower, column), tile);
    }
  }

  void gradient(const Share& share, const Real* factors, Real* out) const {
    const Index stop = share.first + share.count;
    for (Index row = share.start; row < share.end; row += span)
      for (Index column = share.first, count; column < stop; column += count) {
        const Index piece = column / PACK_COLUMNS, depth = min(span, share.end - row);
        count = min(stop, (piece + 1) * PACK_COLUMNS) - column;
        round_factors(factors + (row - share.start) * block, units_at(share.point, piece) + row,
                      depth, share.lanes);
        const bool more = column + count < stop, last = !more && row + span >= share.end;
        const Real* ahead = more   ? rows_at(share.point, row, column + count)
                            : last ? rows_at((share.point + 1) % points, share.start, share.first)
                                   : rows_at(share.point, row + span, share.first);
        multiply<true, true>(Product<Real>{count,
                                           ceil_div(depth, 2),
                                           share.lanes,
                                           span / 2,
                                           1,
                                           block,
                                           block,
                                           row > 0,
                                           {ahead, ahead},
                                           count * span / 2,
                                           nullptr,
                                           factor_units},
                             rows_at(share.point, row, column), rounded_factors,
                             out + (column - share.first) * block);
      }
  }

 private:
  using V = Vector<Real>;
  using Bits = typename Simd<Real>::Bits;
  static constexpr Index SPAN = 256;  // the rows of one gradient product
  // Rounding adds at most 8 to a piece's norm, and 128 to a span's sum of magnitudes. Two such
  // norms then multiply to less than 2^31, and so does such a sum with the largest integer.
  static constexpr Real TOP = 32767, NORM = 46300, SUM = 65300;

  template <class Body>
  static FK_INLINE void with_lanes(Index lanes, Body body) {
    for (Index lane = 0; lane < lanes; lane += 4 * N)
      with_constant<4>(min(4, (lanes - lane) / N),
                       [&](auto vectors) FK_INLINED { body(lane, vectors); });
  }

  // Stores the unit, and returns its inverse. A NaN in `least` reaches the unit, and so the result.
  static FK_INLINE V scale_for(V least, V largest, Real* to) {
    const V unit = larger(least, largest / TOP);
    store(to, unit);
    return unit > std::numeric_limits<Real>::min() ? 1 / unit : V{};
  }

  static FK_INLINE V larger(V a, V b) { return a < b ? b : a; }

  // The nearest integer is in the lower half of each lane.
  static FK_INLINE Bits rounded(V value) { return Bits(value + Real(3 << 22)); }
  static FK_INLINE V paired(Bits low, Bits high) { return V((low & 0xffff) | high << 16); }

  static FK_INLINE void store_halves(std::int16_t* to, Bits lanes) {
    typedef std::int16_t Halves __attribute__((vector_size(N * 2)));
    const Halves halves = __builtin_convertvector(lanes, Halves);
    std::memcpy(to, &halves, sizeof halves);
  }

  // The factors take over the units of the rows that they multiply.
  void round_factors(const Real* factors, const Real* by, Index count, Index lanes) const {
    const Index block = this->block;
    with_lanes(lanes, [&](Index lane, auto vectors) FK_INLINED {
      V sums[vectors] = {}, largest[vectors] = {}, scales[vectors];
      const Real* in = factors + lane;
      for (Index row = 0; row < count; ++row)
#pragma GCC unroll 4
        for (int v = 0; v < vectors.value; ++v) {
          const V size = magnitude<Real>(by[row] * load(in + row * block + v * N));
          sums[v] += size, largest[v] = larger(largest[v], size);
        }
      for (int v = 0; v < vectors.value; ++v)
        scales[v] = scale_for(sums[v] / SUM, largest[v], factor_units + lane + v * N);
      Real* out = rounded_factors + lane;
      for (Index row = 0; row < count; row += 2, in += 2 * block, out += block)
#pragma GCC unroll 4
        for (int v = 0; v < vectors.value; ++v) {
          const V even = by[row] * load(in + v * N);
          const V odd = row + 1 < count ? by[row + 1] * load(in + block + v * N) : V{};
          store(out + v * N, paired(rounded(even * scales[v]), rounded(odd * scales[v])));
        }
    });
  }

  Real* columns_at(Index point, Index b, Index column) const {
    return by_columns + point * columns_plane + (b * ceil_div(columns, 2) + column / 2) * block;
  }
  Real* rows_at(Index point, Index row, Index column) const {
    return by_rows + point * rows_plane + ((row / span * columns + column) * span + row % span) / 2;
  }
  Real* units_at(Index point, Index piece) const {
    return units + (point * pieces + piece) * padded;
  }

  const Index span = min(SPAN, padded);
  const Index columns_plane = blocks * ceil_div(columns, 2) * block + STAGGER;
  const Index rows_plane = round_up(padded, span) / 2 * columns + STAGGER;

  // Shared by the team.
  Real* const by_columns;  // [point][block][pair of columns][lane]
  Real* const by_rows;     // [point][span][column][pair of rows]
  Real* const units;       // [point][piece][row]

  // This thread's own.
  Real* const rounded_factors;  // [pair of rows][lane]
  Real* const factor_units;     // [lane]
};

}  // namespace
}  // namespace fk::cpu
