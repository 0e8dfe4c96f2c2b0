// The tiled method: the bank is evaluated at a few points (backends/transforms.py), so that the
// Gram and its gradient are plain matrix products, one per point. A tile of the Gram is
// interpolated, summed and reduced to two-bit signs while it is in cache.
// Vector lanes always run over the rows of the bank, in blocks of up to BLOCK.
#pragma once

#include <initializer_list>

#include "context.h"
#include "multiply.h"

namespace fk::cpu {
namespace {

template <class Real>
class Tiled {
 public:
  static Index units(const LayerRecord& layer) { return layer.groups; }

  Tiled(const Context<Real>& context, Arena& shared, Arena& own)
      : context(context),
        layer(context.layer),
        rows(layer.rows),
        columns(layer.columns),
        taps(layer.tap_count()),
        lags(layer.lags()),
        points(context.method.points[0] * context.method.points[1] * context.method.points[2]),
        words(context.squares() ? lags : ceil_div(lags, SIGNS_PER_WORD)),
        block(min(BLOCK, round_up(rows, N))),
        blocks(ceil_div(rows, block)),
        padded(blocks * block),
        strip(max(N, BLOCK / taps / N * N)),
        partner(context.problem.table + context.method.partner_at),
        values_plane(blocks * columns * block + STAGGER),
        factors_plane(min(rows, FACTOR_ROWS) * block + STAGGER),
        gradient_plane(min(columns, GRADIENT_COLUMNS) * block + STAGGER) {
    values = shared.take<Real>(points * values_plane);
    signs = shared.take<Real>(blocks * padded * words * block);
    diagonals = shared.take<Real>(ceil_div(columns, PACK_COLUMNS) * padded);
    coarse = shared.take<Real>(ceil_div(columns, PACK_COLUMNS) * padded);
    radii = shared.take<Real>(blocks * padded);
    norms = shared.take<Real>(padded);
    owns = shared.take<Real>(padded);
    slopes = shared.take<Real>(padded);
    products = own.take<Real>(points * max(block * block, gradient_plane));
    factors = own.take<Real>(points * factors_plane);
    entries = own.take<Real>(max(strip * taps, lags) * block);
    pairs = own.take<Real>(2 * block * block);
    offsets = own.take<Index>(strip * taps);
    for (Real*& half : spare) half = own.take<Real>(points * block);
    for (int i = 0; i < 3; ++i) {
      const Index count = context.method.points[i], size = layer.taps[i];
      evaluate.axes[i] = {matrix(context.method.evaluate_at[i]), count, size, size, 1};
      interpolate.axes[i] = {matrix(context.method.interpolate_at[i]), 2 * size - 1, count, count,
                             1};
    }
  }

  void run(Index unit, const Team& team) {
    group = unit;
    const Index packs = ceil_div(columns, PACK_COLUMNS);
    team.each(blocks * packs, [&](Index task) { pack(task % blocks, task / blocks); });
    team.each(blocks, [&](Index b) { sum_diagonal(b, packs); });
    team.each(blocks * (blocks + 1) / 2, [&](Index task) {
      Index upper = 0;
      while (task >= blocks - upper) task -= blocks - upper++;
      gram(upper, upper + task);
    });
    team.each(blocks, [&](Index b) { store_rows(b); });
    if (!context.wants_gradient()) return;
    team.each(1, [&](Index) { weigh_rows(); });
    // Each piece of a block rebuilds that block's factors, so split only to fill the team evenly.
    Index pieces = ceil_div(columns, GRADIENT_COLUMNS);
    while (blocks * pieces < 4 * team.size && blocks * pieces % team.size &&
           columns > pieces * BLOCK)
      ++pieces;
    const Index piece = round_up(ceil_div(columns, pieces), N);
    team.each(blocks * ceil_div(columns, piece), [&](Index task) {
      const Index column = task / blocks * piece;
      differentiate(task % blocks, column, min(piece, columns - column));
    });
  }

 private:
  using V = Vector<Real>;
  using Ints = typename Simd<Real>::Ints;
  using Bits = typename Simd<Real>::Bits;
  static constexpr Index N = LANES<Real>;
  static constexpr Index BLOCK = 256 / sizeof(Real);
  static constexpr Index DEPTH = 128;  // of one product, so that its right side stays in L1
  static constexpr Index PACK_COLUMNS = 256, GRADIENT_COLUMNS = 512, FACTOR_ROWS = 512;
  static constexpr Index SIGNS_PER_WORD = 4 * sizeof(Real);
  static constexpr Index STAGGER = 5 * CACHE_LINE / sizeof(Real);  // planes in different cache sets

  const Real* matrix(Index at) const {
    return reinterpret_cast<const Real*>(context.problem.table + at);
  }
  Index height(Index b) const { return min(block, rows - b * block); }
  Index width(Index b) const { return round_up(height(b), N); }
  Real* values_at(Index point, Index b, Index column) const {
    return values + point * values_plane + (b * columns + column) * block;
  }
  Real* signs_at(Index b, Index row) const { return signs + (b * padded + row) * words * block; }

  // Moves some columns of block b between a tensor and tile[column][tap][lane].
  template <bool ADD = false, class Element>
  void move_strip(Real* tile, Index b, Index column, Index count, Element* tensor,
                  const Addressing& at) {
    const Index phases = layer.row_phases;
    for (Index lane = 0; lane < min(phases, height(b)); ++lane) {
      const Index row = b * block + lane;
      context.locate(at, row % phases, column, count, offsets);
      move<ADD>(tile + lane, block, phases, tensor + group * at.group + row / phases * at.row,
                at.row, offsets, count * taps, ceil_div(height(b) - lane, phases));
    }
  }

  void pack(Index b, Index piece) {
    const Index end = min(columns, (piece + 1) * PACK_COLUMNS), lanes = width(b);
    const bool gaps = height(b) < lanes || layer.row_phases * layer.column_phases > 1;
    Real* diagonal = diagonals + piece * padded + b * block;
    Real* flags = coarse + piece * padded + b * block;
    std::memset(diagonal, 0, block * sizeof(Real));
    std::memset(flags, 0, block * sizeof(Real));
    for (Index column = piece * PACK_COLUMNS; column < end; column += strip) {
      const Index count = min(strip, end - column);
      Real* tile = taps == 1 ? values_at(0, b, column) : entries;
      if (gaps) std::memset(tile, 0, count * taps * block * sizeof(Real));
      move_strip(tile, b, column, count, context.weight, layer.weight);
      for (Index lane = 0; lane < lanes; lane += N) {
        V sum = {}, flag = load(flags + lane);
        Bits bits = {};
        for (Index line = 0; line < count * taps; ++line) {
          const V entry = load(tile + line * block + lane);
          sum += entry * entry;
          flag = entry == 0 ? V{} + 1 : flag;
          bits |= Bits(entry);
        }
        store(flags + lane, (bits & 0xfff) == 0 ? V{} + 1 : flag);
        store(diagonal + lane, load(diagonal + lane) + sum);
      }
      for (Index c = 0; taps > 1 && c < count; ++c)
        evaluate.apply(tile + c * taps * block, block, values_at(0, b, column + c), values_plane,
                       lanes, spare);
    }
  }

  // Adds up the partial sums of one row, in a fixed order.
  Real total(const Real* partials, Index count, Index row) const {
    double sum = 0;
    for (Index i = 0; i < count; ++i) sum += partials[i * padded + row];
    return Real(sum);
  }

  void sum_diagonal(Index b, Index packs) {
    for (Index row = b * block; row < (b + 1) * block; ++row) {
      diagonals[row] = total(diagonals, packs, row);
      coarse[row] = total(coarse, packs, row);
      norms[row] = Real(__builtin_sqrt(diagonals[row]));
    }
  }

  // The tile of rows in block `upper` and lanes in block `lower`, at every lag.
  void gram(Index upper, Index lower) {
    const Index lanes = width(lower);
    // On the diagonal, a point's tile is the transpose of its partner's.
    const bool symmetric = upper == lower && height(upper) == block;
    const auto after = [&](Index point) {
      do ++point;
      while (point < points && symmetric && partner[point] < point);
      return point;
    };
    for (Index point = 0; point < points; point = after(point)) {
      Real* tile = products + point * block;
      for (Index column = 0; column < columns; column += DEPTH) {
        const bool last = column + DEPTH >= columns;
        const Index next = last ? after(point) % points : point, start = last ? 0 : column + DEPTH;
        multiply<true>(
            Product<Real>{height(upper),
                          min(DEPTH, columns - column),
                          lanes,
                          1,
                          block,
                          block,
                          points * block,
                          column > 0,
                          {values_at(next, upper, start), values_at(partner[next], lower, start)},
                          min(DEPTH, columns - start) * block},
            values_at(point, upper, column), values_at(partner[point], lower, column), tile);
      }
      if (symmetric && partner[point] != point)
        mirror(tile, points * block, products + partner[point] * block, points * block, lanes);
    }
    for (Index i = 0; i < height(upper); ++i) {
      Real* z = products + i * points * block;
      if (taps > 1) interpolate.apply(z, block, entries, block, lanes, spare), z = entries;
      reduce(z, upper * block + i, lower, pairs + i * block);
    }
    sum_down(pairs, height(upper), lanes, radii + upper * padded + lower * block);
    if (upper == lower) return;
    Real* mirrored = pairs + block * block;
    mirror(pairs, block, mirrored, block, lanes);
    sum_down(mirrored, height(lower), block, radii + lower * padded + upper * block);
    for (Index word = 0; context.wants_gradient() && word < words; ++word)
      mirror(signs_at(lower, upper * block) + word * block, words * block,
             signs_at(upper, lower * block) + word * block, words * block, lanes);
  }

  // From z[lag][lane] of one row: the sums over the lags, and the signs.
  void reduce(Real* z, Index row, Index b, Real* sums) {
    Real* out = signs_at(b, row);
    const Index own = row - b * block, lanes = width(b);
    if (own >= 0) z[lags / 2 * block + own] = 0;
    const Real by_norm = Real(context.method.dead_norms) * norms[row];
    const Real by_sum = Real(context.method.dead_sums);
    for (Index lane = 0; lane < lanes; lane += N) {
      V sum = {};
      if (context.squares()) {
        for (Index lag = 0; lag < lags; ++lag) {
          const V entry = load(z + lag * block + lane);
          sum += entry * entry;
          store(out + lag * block + lane, entry);
        }
        store(sums + lane, sum);
        continue;
      }
      for (Index lag = 0; lag < lags; ++lag) sum += magnitude<Real>(load(z + lag * block + lane));
      store(sums + lane, sum);
      if (!context.wants_gradient()) continue;
      V dead = {};
      if (taps > 1) {
        if (own >= lane && own < lane + N) sum[own - lane] += diagonals[row];
        dead = by_sum * sum + by_norm * load(norms + b * block + lane);
        dead = coarse[row] + load(coarse + b * block + lane) > 0 ? dead : V{};
      }
      for (Index word = 0; word < words; ++word) {
        Bits packed = {};  // the word's first lag ends in the top two bits
        const Index first = word * SIGNS_PER_WORD;
        for (Index lag = min(lags, first + SIGNS_PER_WORD); lag-- > first;) {
          const V entry = load(z + lag * block + lane);
          const Bits sign = (Bits(entry) & ~(~Bits{} >> 1)) | (~(~Bits{} >> 1) >> 1);
          packed = magnitude<Real>(entry) <= dead ? packed >> 2 : packed >> 2 | sign;
        }
        store(out + word * block + lane, V(packed));
      }
    }
  }

  void sum_down(const Real* tile, Index count, Index lanes, Real* sums) const {
    for (Index lane = 0; lane < lanes; lane += N) {
      V sum = {};
      for (Index i = 0; i < count; ++i) sum += load(tile + i * block + lane);
      store(sums + lane, sum);
    }
  }

  // Transposes a tile of `block` rows.
  void mirror(const Real* from, Index from_stride, Real* to, Index to_stride, Index lanes) const {
    for (Index i = 0; i < block; i += N)
      for (Index j = 0; j < lanes; j += N)
        transpose(from + i * from_stride + j, from_stride, to + j * to_stride + i, to_stride);
  }

  void store_rows(Index b) {
    for (Index row = b * block; row < b * block + height(b); ++row)
      context.store_row(group, row, diagonals[row], total(radii, blocks, row));
  }

  void weigh_rows() {
    for (Index row = rows; row < padded; ++row) slopes[row] = 0;
    context.weigh_rows(group, 1, [&](Index, Index row, Real own, Real slope) {
      owns[row] = own, slopes[row] = slope;
    });
  }

  // (slope of row + slope of lane) * sign, as z[lag][lane].
  void weigh(Real* z, Index row, Index b) const {
    const Real* in = signs_at(b, row);
    const Index own = row - b * block, lanes = width(b);
    const Index step = own >= block ? -block : block;  // a mirrored tile has its lags reversed
    for (Index lane = 0; lane < lanes; lane += N) {
      const V slope = slopes[row] + load(slopes + b * block + lane);
      Real* out = z + lags / 2 * (block - step) + lane;
      for (Index word = 0; word < words; ++word) {
        const V stored = load(in + word * block + lane);
        if (context.squares()) {
          store(out + word * step, slope * stored);
          continue;
        }
        Bits packed = Bits(stored);
        const Index first = word * SIGNS_PER_WORD;
        for (Index lag = first; lag < min(lags, first + SIGNS_PER_WORD); ++lag, packed <<= 2)
          store(out + lag * step,
                slope * __builtin_convertvector(Ints(packed) >> (8 * sizeof(Real) - 2), V));
      }
    }
    if (own >= 0 && own < block) z[lags / 2 * block + own] = owns[row];
  }

  // The gradient of block b in some columns: the whole algorithm, transposed.
  void differentiate(Index b, Index first, Index count) {
    const Index lanes = width(b);
    const Separable<Real> spread = interpolate.transposed(), collect = evaluate.transposed();
    for (Index start = 0; start < rows; start += FACTOR_ROWS) {
      const Index end = min(rows, start + FACTOR_ROWS);
      for (Index row = start; row < end; ++row) {
        Real* out = factors + (row - start) * block;
        weigh(taps == 1 ? out : entries, row, b);
        if (taps > 1) spread.apply(entries, block, out, factors_plane, lanes, spare);
      }
      for (Index point = 0; point < points; ++point)
        for (Index row = start; row < end; row += block) {
          const bool last = row + block >= end;
          const Index next = last ? (point + 1) % points : point;
          const Index next_row = !last ? row + block : next || end == rows ? start : end;
          const Real* ahead = values_at(next, next_row / block, first);
          multiply<true>(Product<Real>{count,
                                       height(row / block),
                                       lanes,
                                       block,
                                       1,
                                       block,
                                       block,
                                       row > 0,
                                       {ahead, ahead},
                                       count * block},
                         values_at(point, row / block, first),
                         factors + point * factors_plane + (row - start) * block,
                         products + partner[point] * gradient_plane);
        }
    }
    for (Index column = 0; column < count; column += strip) {
      const Index size = min(strip, count - column);
      Real* tile = products + column * block;
      for (Index c = 0; taps > 1 && c < size; ++c)
        collect.apply(tile + c * block, gradient_plane, entries + c * taps * block, block, lanes,
                      spare);
      if (taps > 1) tile = entries;
      if (context.steps())
        move_strip<true>(tile, b, first + column, size, context.output(), layer.gradient);
      else move_strip(tile, b, first + column, size, context.output(), layer.gradient);
    }
  }

  const Context<Real>& context;
  const LayerRecord& layer;
  const Index rows, columns, taps, lags, points;
  const Index words;  // that hold the signs of one pair of rows; in the forms that square, z itself
  const Index block, blocks, padded;
  const Index strip;  // columns moved at a time
  const Index* const partner;
  const Index values_plane, factors_plane, gradient_plane;
  Separable<Real> evaluate, interpolate;
  Index group = 0;

  // Shared by the team.
  Real* values;     // [point][block][column][lane]
  Real* signs;      // [block][row][word][lane]
  Real* diagonals;  // [piece][row]; the first piece then takes the total
  // Likewise; above 0 for a row with zeros or short mantissas. Only such a row can make an entry
  // of the Gram exactly zero, so the others go without a dead zone and keep all their signs.
  Real* coarse;
  Real* radii;  // [block][row]
  Real *norms, *owns, *slopes;

  // This thread's own.
  Real* products;  // a Gram tile as [row][point][lane], or a gradient as [point][column][lane]
  Real* factors;   // [point][row][lane]
  Real* entries;   // [column][tap][lane], or [lag][lane]
  Real* pairs;     // [row][lane], twice
  Real* spare[2];
  Index* offsets;
};

}  // namespace
}  // namespace fk::cpu
