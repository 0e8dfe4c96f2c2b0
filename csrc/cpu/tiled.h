// The tiled method: the bank is evaluated at a few points (backends/transforms.py), so that the
// Gram and its gradient are plain matrix products, one per point. A tile of the Gram is
// interpolated, summed and reduced to two-bit signs while it is in cache.
// Vector lanes always run over the rows of the bank, a block at a time.
#pragma once

#include <initializer_list>
#include <optional>

#include "separable.h"
#include "values.h"

namespace fk::cpu {
namespace {

template <class Real>
class Tiled : Blocks<Real> {
  using Blocks<Real>::rows, Blocks<Real>::columns, Blocks<Real>::points, Blocks<Real>::block;
  using Blocks<Real>::blocks, Blocks<Real>::padded, Blocks<Real>::pieces, Blocks<Real>::N;
  using Blocks<Real>::height, Blocks<Real>::width, Blocks<Real>::STAGGER, Blocks<Real>::LARGEST;
  using Blocks<Real>::abreast, Blocks<Real>::place, Blocks<Real>::live;

 public:
  Index units() const { return layer.groups; }
  Index sign_bytes() const { return tiles * block * words * block * sizeof(Real); }

  Tiled(const Context<Real>& context, Arena& shared, Arena& own)
      : Blocks<Real>{context.layer.rows, context.layer.columns, context.method.points,
                     context.problem.table + context.method.live_phases_at,
                     context.method.sorted_phases},
        context(context),
        layer(context.layer),
        taps(layer.tap_count()),
        lags(layer.lags()),
        words(context.squares() ? lags : ceil_div(lags, SIGNS_PER_WORD)),
        tiles(blocks * (blocks + 1) / 2),
        strip(round_up(max(N, LARGEST / taps / N * N), abreast)),
        partner(context.problem.table + context.method.partner_at),
        factors_plane(min(rows, FACTOR_ROWS) * block + STAGGER),
        gradient_plane(min(columns, GRADIENT_COLUMNS) * block + STAGGER),
        evaluate(context.problem.table, context.method.evaluate_at),
        interpolate(context.problem.table, context.method.interpolate_at),
        spread(context.problem.table, context.method.spread_at),
        collect(context.problem.table, context.method.collect_at) {
    Arena same = shared;  // a unit uses one kind of values or the other
    floats.emplace(shape(), shared);
    if constexpr (CAN_ROUND)
      if (context.method.rounds) integers.emplace(shape(), same, own);
    shared.used = max(shared.used, same.used);
    signs = shared.take<Real>(sign_bytes() / sizeof(Real));
    diagonals = shared.take<Real>(pieces * padded);
    coarse = shared.take<Real>(pieces * padded);
    radii = shared.take<Real>(blocks * padded);
    norms = shared.take<Real>(padded);
    owns = shared.take<Real>(padded);
    slopes = shared.take<Real>(padded);
    if (tiles == 1)
      only_tile = {shared.take<Real>(points * block * block), shared.take<Real>(block * block)};
    products = own.take<Real>(points * max(tiles > 1 ? block * block : 0, gradient_plane));
    factors = own.take<Real>(points * factors_plane);
    entries = own.take<Real>(max(strip * taps, lags) * block);
    pairs = own.take<Real>(2 * block * block);
    mirrored_signs = own.take<Real>(N * words * block);
    lines = own.take<Line>((layer.row_phases > 1 ? max(strip, block) : strip) * taps);
    for (Real*& part : spare) part = own.take<Real>(points * abreast * block);
  }

  void run(Index unit, const Team& team) {
    group = unit, rounds = integers.has_value();
    if (context.rests(group, 1)) return;
    if (context.signs) signs = reinterpret_cast<Real*>(context.signs + unit * sign_bytes());
    pack_all(team);
    if (rounds && has_exact_zeros()) rounds = false, team.wait(), pack_all(team);
    if (!context.has_signs()) {
      if (tiles == 1) gram(0, 0, team, only_tile);
      else
        team.each(tiles, [&](Index task) {
          Index upper = 0;
          while (task >= blocks - upper) task -= blocks - upper++;
          gram(upper, upper + task, Team{1, team.watch}, {products, pairs});
        });
      team.each(blocks, [&](Index b) { store_rows(b); });
    }
    if (!context.wants_gradient()) return;
    team.each(1, [&](Index) { weigh_rows(); });
    // Each part of a block rebuilds that block's factors, so split only to fill the team evenly.
    Index parts = ceil_div(columns, GRADIENT_COLUMNS);
    while (blocks * parts < 4 * team.size && blocks * parts % team.size &&
           columns > parts * LARGEST)
      ++parts;
    const Index part = round_up(ceil_div(columns, parts), this->phases > 1 ? PACK_COLUMNS : N);
    team.each(blocks * ceil_div(columns, part), [&](Index task) {
      const Index column = task / blocks * part;
      differentiate(task % blocks, column, min(part, columns - column));
    });
  }

 private:
  using V = Vector<Real>;
  using Ints = typename Simd<Real>::Ints;
  using Bits = typename Simd<Real>::Bits;
  static constexpr bool CAN_ROUND = sizeof(Real) == 4;
  static constexpr Index GRADIENT_COLUMNS = 512, FACTOR_ROWS = 512;
  static constexpr Index SIGNS_PER_WORD = 4 * sizeof(Real);

  // Marks padding until a row's own zeros are counted: the signs of the zeros that padding makes in
  // the Gram reach only the gradient of padding. As a weight, its square would underflow.
  static constexpr auto GAP = std::make_unsigned_t<typename Simd<Real>::Int>(0x0101010101010101);

  struct TileMemory {
    Real *products, *pairs;
  };

  const Blocks<Real>& shape() const { return *this; }

  template <class Body>
  void with_values(Body body) const {
    if constexpr (CAN_ROUND)
      if (rounds) return body(*integers);
    body(*floats);
  }

  // The lanes of the next columns that lie abreast. Several do only where one block has all rows.
  Index across(Index left, Index lanes) const { return min(abreast, left) * lanes; }

  // Of a row in block b or an earlier one.
  Real* signs_at(Index b, Index row) const {
    return signs + (b * (b + 1) / 2 * block + row) * words * block;
  }

  // Moves some columns of block b between a tensor and a tile; see Context::locate.
  template <bool ADD = false, class Element>
  void move_strip(Real* tile, Index b, Index column, Index count, Element* tensor,
                  const Addressing& at) {
    const Index phases = layer.row_phases;
    tensor += group * at.group;
    if (phases <= 4) {
      for (Index lane = 0; lane < min(phases, height(b)); ++lane) {
        const Index row = b * block + lane;
        const Line* end = context.locate(at, row % phases, column, count, abreast, block, lines);
        move<ADD>(tile + lane, phases, tensor + row / phases * at.row, at.row, lines, end,
                  ceil_div(height(b) - lane, phases));
      }
      return;
    }
    // Few lanes share a phase, so each entry of a column is a line of its own.
    Line* end = lines;
    for (Index lane = 0; lane < height(b); ++lane) {
      const Index row = b * block + lane;
      Line* first = end;
      end = context.locate(at, row % phases, column, 1, abreast, block, first);
      for (; first < end; ++first) first->own += lane, first->other += row / phases * at.row;
    }
    for (Index c = 0; c < count; ++c, tensor += at.column) {
      Real* const own = tile + ((c - c % abreast) * taps + c % abreast) * block;
      for (const Line* line = lines; line < end; ++line)
        move_one<ADD>(own[line->own], tensor[line->other]);
    }
  }

  void pack_all(const Team& team) {
    team.each(blocks * pieces, [&](Index task) { pack(task % blocks, task / blocks); });
    team.each(blocks, [&](Index b) { sum_diagonal(b); });
  }

  // Whether more than a stray row can make entries of the Gram that are exactly zero, and that the
  // integers' interpolation would turn into signs. A dead zone that wide would cost true ones.
  bool has_exact_zeros() const {
    Index count = 0;
    for (Index row = 0; row < rows; ++row) count += coarse[row] > 0;
    return taps > 1 && !context.squares() && count > 1 + rows / 32;
  }

  void pack(Index b, Index piece) {
    Real* const values = rounds ? products : floats->at(0, b, piece * PACK_COLUMNS);
    const Index plane = rounds ? gradient_plane : floats->plane;
    const Index end = min(columns, (piece + 1) * PACK_COLUMNS), lanes = width(b);
    Real* diagonal = diagonals + piece * padded + b * block;
    Real* flags = coarse + piece * padded + b * block;
    std::memset(diagonal, 0, block * sizeof(Real));
    std::memset(flags, 0, block * sizeof(Real));
    for (Index column = piece * PACK_COLUMNS; column < end; column += strip) {
      const Index count = min(strip, end - column);
      const auto out = [&](Index c) { return values + place(column + c) % PACK_COLUMNS * block; };
      Real* tile = taps == 1 ? out(0) : entries;
      const Index size = (taps == 1 ? count : round_up(count, abreast)) * taps;  // in lines
      const bool gaps =
          height(b) < lanes || layer.row_phases * layer.column_phases > 1 || size > count * taps;
      if (gaps) std::memset(tile, GAP & 0xff, size * block * sizeof(Real));
      move_strip(tile, b, column, count, context.weight, layer.weight);
      for (Index lane = 0; lane < lanes; lane += N) {
        V sum = {}, flag = load(flags + lane);
        Bits bits = {};
        for (Index line = 0; line < size; ++line) {
          V entry = load(tile + line * block + lane);
          flag = entry == 0 ? V{} + 1 : flag;
          if (gaps) store(tile + line * block + lane, entry = Bits(entry) == GAP ? V{} : entry);
          sum += entry * entry;
          bits |= Bits(entry);
        }
        store(flags + lane, (bits & 0xfff) == 0 ? V{} + 1 : flag);
        store(diagonal + lane, load(diagonal + lane) + sum);
      }
      for (Index c = 0; taps > 1 && c < count; c += abreast)
        evaluate.apply(tile + c * taps * block, abreast * block, out(c), plane,
                       across(count - c, lanes), spare);
    }
    if constexpr (CAN_ROUND)
      for (Index point = 0; rounds && point < points; ++point)
        integers->keep(values + point * plane, point, b, piece, context.wants_gradient());
  }

  // Adds up the partial sums of one row, in a fixed order.
  Real total(const Real* partials, Index count, Index row) const {
    double sum = 0;
    for (Index i = 0; i < count; ++i) sum += partials[i * padded + row];
    return Real(sum);
  }

  void sum_diagonal(Index b) {
    for (Index row = b * block; row < (b + 1) * block; ++row) {
      diagonals[row] = total(diagonals, pieces, row);
      coarse[row] = total(coarse, pieces, row);
      norms[row] = Real(__builtin_sqrt(diagonals[row]));
    }
  }

  // The tile of rows in block `upper` and lanes in block `lower`, at every lag.
  void gram(Index upper, Index lower, const Team& team, const TileMemory& memory) {
    const Index lanes = width(lower);
    // On the diagonal, a point's tile is the transpose of its partner's.
    const bool symmetric = upper == lower && height(upper) == block;
    const auto is_mirrored = [&](Index point) { return symmetric && partner[point] < point; };
    team.each(points, [&](Index point) {
      if (is_mirrored(point)) return;
      Real* tile = memory.products + point * block;
      Index next = (point + 1) % points;
      while (is_mirrored(next)) next = (next + 1) % points;
      with_values([&](const auto& values) {
        values.gram({upper, point, lower, partner[point]}, {upper, next, lower, partner[next]},
                    tile);
      });
      if (symmetric && partner[point] != point)
        mirror(tile, points * block, memory.products + partner[point] * block, points * block,
               lanes);
    });
    team.each(ceil_div(height(upper), N), [&](Index task) {
      for (Index i = task * N; i < min(height(upper), (task + 1) * N); ++i) {
        Real* z = memory.products + i * points * block;
        if (taps > 1) interpolate.apply(z, block, entries, block, lanes, spare), z = entries;
        reduce(z, upper * block + i, lower, memory.pairs + i * block);
      }
    });
    team.each(1, [&](Index) {
      sum_down(memory.pairs, height(upper), lanes, radii + upper * padded + lower * block);
      if (upper == lower) return;
      Real* mirrored = memory.pairs + block * block;
      mirror(memory.pairs, block, mirrored, block, lanes);
      sum_down(mirrored, height(lower), block, radii + lower * padded + upper * block);
    });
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
      if (!context.wants_signs()) continue;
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

  // The signs of a row that lies after block b. Rows come in order, and N are transposed at once.
  const Real* mirrored(Index row, Index b) const {
    const Index stride = words * block;
    const Real* from = signs_at(row / block, b * block) + row % block;
    for (Index lane = 0; row % N == 0 && lane < block; lane += N)
      for (Index at = 0; at < stride; at += block)
        transpose(from + lane * stride + at, stride, mirrored_signs + at + lane, stride);
    return mirrored_signs + row % N * stride;
  }

  // (slope of row + slope of lane) * sign, as z[lag][lane].
  void weigh(Real* z, Index row, Index b) const {
    const Index own = row - b * block, lanes = width(b);
    const Real* in = own < block ? signs_at(b, row) : mirrored(row, b);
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
    const bool sorted = this->phases > 1;
    const Index lanes = width(b), step = sorted ? PACK_COLUMNS : count;
    for (Index start = 0; start < rows; start += FACTOR_ROWS) {
      const Index end = min(rows, start + FACTOR_ROWS);
      for (Index row = start; row < end; ++row) {
        Real* out = factors + (row - start) * block;
        weigh(taps == 1 ? out : entries, row, b);
        if (taps > 1) spread.apply(entries, block, out, factors_plane, lanes, spare);
      }
      for (Index column = first; column < first + count; column += step)
        for (Index point = 0; point < points; ++point) {
          const Index size = sorted ? live(point, column / PACK_COLUMNS) : count;
          Real* out = products + partner[point] * gradient_plane + (column - first) * block;
          with_values([&](const auto& values) {
            values.gradient({point, start, end, column, size, lanes},
                            factors + point * factors_plane, out);
          });
          std::fill(out + size * block, out + min(step, first + count - column) * block, Real(0));
        }
    }
    for (Index column = 0; column < count; column += strip) {
      const Index size = min(strip, count - column);
      const auto from = [&](Index c) {
        return products + (place(first + column + c) - first) * block;
      };
      Real* const tile = taps > 1 ? entries : from(0);
      for (Index c = 0; taps > 1 && c < size; c += abreast)
        collect.apply(from(c), gradient_plane, entries + c * taps * block, abreast * block,
                      across(size - c, lanes), spare);
      if (context.steps())
        move_strip<true>(tile, b, first + column, size, context.output(), layer.gradient);
      else move_strip(tile, b, first + column, size, context.output(), layer.gradient);
    }
  }

  const Context<Real>& context;
  const LayerRecord& layer;
  const Index taps, lags;
  const Index words;  // that hold the signs of one pair of rows; in the forms that square, z itself
  const Index tiles;  // of the Gram, on and above its diagonal
  const Index strip;  // columns moved at a time
  const Index* const partner;
  const Index factors_plane, gradient_plane;
  const Separable<Real> evaluate, interpolate, spread, collect;
  std::optional<Floats<Real>> floats;
  std::optional<Integers<Real>> integers;
  Index group = 0;
  bool rounds = false;

  // Shared by the team.
  Real* signs;      // [tile][row][word][lane]
  Real* diagonals;  // [piece][row]; the first piece then takes the total
  // Likewise; above 0 for a row with zeros or short mantissas. Only such a row can make an entry
  // of the Gram exactly zero, so the others go without a dead zone and keep all their signs.
  Real* coarse;
  Real* radii;  // [block][row]
  Real *norms, *owns, *slopes;
  TileMemory only_tile = {};  // of a Gram that has no other

  // This thread's own.
  Real* products;        // a Gram tile as [row][point][lane], or values or a gradient as
                         // [point][column][lane]
  Real* factors;         // [point][row][lane]
  Real* entries;         // a strip's tile, or [lag][lane]
  Real* pairs;           // [row][lane], twice
  Real* mirrored_signs;  // [row][word][lane]
  Real* spare[Separable<Real>::SPARES];
  Line* lines;
};

}  // namespace
}  // namespace fk::cpu
