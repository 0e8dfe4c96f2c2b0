// The spectral method, for long kernels: n log n in the taps. With the taps at their places on the
// grid of lags, one axis serves for all. A vector's lanes are series while they are transformed and
// frequencies while they are multiplied, so few groups, rows or columns leave no lane empty.
#pragma once

#include "fft.h"
#include "multiply.h"

namespace fk::cpu {
namespace {

template <class Real>
class Spectral {
 public:
  Index units() const { return ceil_div(layer.groups, batch); }
  Index sign_bytes() const { return fft.bands * batch * pairs * sizeof(C); }

  Spectral(const Context<Real>& context, Arena& shared, Arena& own)
      : context(context),
        layer(context.layer),
        positions(context.problem.table + layer.positions_at),
        fft(layer.lags(), is_narrow(batch * max(series, pairs)) ? NARROW : VECTOR_BYTES, own),
        bank{shared.take<C>(fft.bands * batch * series), batch * series},
        signs{shared.take<C>(fft.bands * batch * pairs), batch * pairs},
        squares(shared.take<Real>(batch * series)),
        coarse_series(shared.take<Real>(batch * series)),
        pair_sums(shared.take<Real>(batch * pairs)),
        facts(shared.take<Row>(batch * rows)),
        factors(own.take<C>(TILE * rows)),
        copied(own.take<C>(rows * min(columns, strip))) {}

  void run(Index unit, const Team& team) {
    group = unit * batch, groups = min(batch, layer.groups - group);
    if (context.rests(group, groups)) return;
    if (context.signs) signs.values = reinterpret_cast<C*>(context.signs + unit * sign_bytes());
    const auto in_bands = [&](auto body) {
      const Index step = ceil_div(TASK_PRODUCTS, groups * rows * series);
      team.each(ceil_div(fft.bands, step), [&](Index task) {
        for (Index band = task * step; band < min(fft.bands, (task + 1) * step); ++band) body(band);
      });
    };
    // The first transform would fault in all the huge pages at once, and an interrupt would wait.
    constexpr Index PAGE = (2 << 20) / sizeof(C);
    if (const Index pages = fft.bands * bank.count / PAGE; pages > 32)
      team.each(pages, [&](Index page) { bank.values[page * PAGE] = C{}; });
    in_vectors(team, groups * series,
               [&](auto bytes, Index first, Index count) { read<bytes>(first, count); });
    if (!context.has_signs()) {
      in_bands([&](Index band) { gram(band, team.watch); });
      team.each(1, [&](Index) { sum_diagonals(); });
      in_vectors(team, groups * pairs,
                 [&](auto bytes, Index first, Index count) { reduce<bytes>(first, count); });
    }
    team.each(1, [&](Index) { finish_rows(); });
    if (!context.wants_gradient()) return;
    in_bands([&](Index band) { differentiate(band, team.watch); });
    in_vectors(team, groups * series, [&](auto bytes, Index first, Index count) {
      context.steps() ? write<bytes, true>(first, count) : write<bytes, false>(first, count);
    });
  }

 private:
  using C = Complex<Real>;
  static constexpr Index N = LANES<Real>, TASK_PRODUCTS = 2048, HELD_BYTES = 256 << 10;
  static constexpr int TILE = REGISTERS == 32 ? 3 : 2, NARROW = 16;
  static constexpr Index FEW = NARROW / sizeof(Real);

  struct Row {
    Real diagonal, norm, own, slope;
    bool coarse;  // see Tiled::coarse
  };

  // Where each lane's series lies in a tensor.
  struct Places {
    Index starts[N];
    const Index* taps[N];
  };

  // Whether so many series are faster in narrow vectors: one, or several if they would leave L2.
  bool is_narrow(Index count) const {
    return count <= FEW || (count < N && layer.lags() * VECTOR_BYTES > 8 * HELD_BYTES);
  }

  // Calls body(bytes of a vector, first, lanes) for `count` series.
  template <class Body>
  void in_vectors(const Team& team, Index count, Body body) const {
    const Index step = is_narrow(count) ? FEW : N;
    // Neighbouring phases share lines of the cache, which two threads should not write.
    const Index most = ceil_div(count, 4 * step * team.size);
    const Index span = step * min(ceil_div(layer.column_phases, 4), most);
    team.each(ceil_div(count, span), [&](Index task) {
      try {
        for (Index first = task * span; first < min(count, (task + 1) * span); first += step) {
          const Index lanes = min(step, count - first);
          if (lanes <= FEW) body(std::integral_constant<int, NARROW>(), first, lanes);
          else body(std::integral_constant<int, VECTOR_BYTES>(), first, lanes);
        }
      } catch (const std::bad_alloc&) {  // pocketfft's, which must not leave a thread
        team.watch.ended = true;
      }
    });
  }

  // The fewest groups that nearly fill the lanes of their transforms.
  Index groups_at_once() const {
    Index count = 1;
    while (count < layer.groups && 8 * (round_up(count * series, N) + round_up(count * pairs, N)) >
                                       9 * count * (series + pairs))
      ++count;
    return count;
  }

  // How many lines of this length stay in L2, while the other side of a product passes them.
  static Index held(Index length) { return max(4, HELD_BYTES / sizeof(C) / length / TILE) * TILE; }

  static Index pair_of(Index i, Index j) { return j * (j + 1) / 2 + i; }  // for i <= j

  template <class Body>
  static FK_INLINE void with_tile(Index height, Index width, Body body) {
    with_constant<TILE>(min(TILE, height), [&](auto i) FK_INLINED {
      with_constant<TILE>(min(TILE, width), [&](auto j) FK_INLINED { body(i, j); });
    });
  }

  Places places_of(Index first, Index count, const Addressing& at) const {
    Places places;
    for (Index lane = 0; lane < count; ++lane) {
      const Index s = first + lane, i = s / columns % rows, c = s % columns;
      places.starts[lane] = (group + s / series) * at.group + i / layer.row_phases * at.row +
                            c / layer.column_phases * at.column;
      places.taps[lane] = context.problem.table + at.taps_at +
                          (i % layer.row_phases + c % layer.column_phases) * taps;
    }
    return places;
  }

  // Where the vector of taps from t on, or else the last one, lies side by side in every series:
  // its first tap, or -1.
  Index run_at(const Places& places, Index t) const {
    if (layer.row_phases * layer.column_phases > 1 || taps < N) return -1;
    const Index first = min(t, taps - N), *offsets = places.taps[0] + first;
    bool run = true;
    for (Index k = 1; k < N; ++k) run &= offsets[k] == offsets[0] + k;
    return run ? first : -1;
  }

  template <int BYTES>
  void read(Index first, Index count) {
    using V = Vector<Real, BYTES>;
    using Bits = typename Simd<Real, BYTES>::Bits;
    const Places places = places_of(first, count, layer.weight);
    const Index taps = this->taps, *const positions = this->positions;
    V *const x = fft.template series<BYTES>(), sum = {}, zeros = {}, gaps = {};
    Bits bits = {};
    std::fill(x + (taps == positions[taps - 1] + 1 ? taps : 0), x + fft.length, V{});
    for (Index t = 0; t < taps; t += N) {
      const Index size = min(N, taps - t);
      if (const Index run = BYTES == VECTOR_BYTES ? run_at(places, t) : -1; run >= 0) {
        const Real* from = context.weight + places.taps[0][run];
        if constexpr (BYTES == VECTOR_BYTES)
          transpose<Real>(
              [&](int i) FK_INLINED { return i < count ? load(from + places.starts[i]) : V{}; },
              [&](int k, V entry) FK_INLINED { x[positions[run + k]] = entry; });
      } else {
        V entries[N] = {};
        for (Index lane = 0; lane < count; ++lane) {
          const Real* from = context.weight + places.starts[lane];
          const Index* offsets = places.taps[lane] + t;
          for (Index k = 0; k < size; ++k)
            if (offsets[k] >= 0) entries[k][lane] = from[offsets[k]];
            else gaps[lane] += 1;
        }
        for (Index k = 0; k < size; ++k) x[positions[t + k]] = entries[k];
      }
      V part = {};
      for (Index k = 0; k < size; ++k) {
        const V entry = x[positions[t + k]];
        part += entry * entry, bits |= Bits(entry);
        zeros = entry == 0 ? zeros + 1 : zeros;
      }
      sum += part;
    }
    const V coarse = (bits & 0xfff) == 0 ? V{} + 1 : zeros - gaps;
    for (Index l = 0; l < count; ++l)
      squares[first + l] = sum[l], coarse_series[first + l] = coarse[l];
    fft.template forward<BYTES>(bank, first, count);
  }

  void gram(Index band, Watch& watch) const {
    const Index rows = this->rows, columns = this->columns, step = held(columns);
    for (Index start = 0; start < rows && (!start || watch.goes_on()); start += step) {
      const Index end = min(rows, start + step);
      for (Index top = 0; top < end; top += TILE)
        for (Index left = max(start, top); left < end; left += TILE)
          with_tile(end - top, end - left, [&](auto height, auto width) {
            const C* x = bank.band(band);
            C* z = signs.band(band);
            for (Index g = 0; g < groups; ++g, x += series, z += pairs)
              conjugate_product<height, width>(x + top * columns, columns, x + left * columns, 1,
                                               columns, [&](int i, int j, const C& sum) FK_INLINED {
                                                 if (top + i <= left + j)
                                                   z[pair_of(top + i, left + j)] = sum;
                                               });
          });
    }
  }

  void sum_diagonals() {
    for (Index row = 0; row < groups * rows; ++row) {
      double sum = 0, coarse = 0;
      for (Index s = row * columns; s < (row + 1) * columns; ++s)
        sum += squares[s], coarse += coarse_series[s];
      facts[row] = {Real(sum), Real(__builtin_sqrt(sum)), 0, 0, coarse > 0};
    }
  }

  // Sums some pairs' entries over the lags, and replaces their spectra with those of their signs.
  template <int BYTES>
  void reduce(Index first, Index count) {
    using V = Vector<Real, BYTES>;
    V others = {}, by_norms = {}, by_peak = {};
    Index g = first / pairs, j = Index((__builtin_sqrt(8. * (first % pairs) + 1) - 1) / 2);
    for (Index lane = 0, i = first % pairs - pair_of(0, j); lane < count; ++lane) {
      const Row &upper = facts[g * rows + i], &lower = facts[g * rows + j];
      others[lane] = i != j;
      if (upper.coarse || lower.coarse) {  // the dead zone of a transform; see transforms.py
        by_peak[lane] = Real(2 * context.method.dead_sums);
        by_norms[lane] = Real(context.method.dead_norms) * upper.norm * lower.norm +
                         (i == j) * by_peak[lane] * upper.diagonal;
      }
      if (++i > j) i = 0, ++j;
      if (j == rows) j = 0, ++g;
    }
    fft.template inverse<BYTES>(signs, first, count);
    V* const z = fft.template series<BYTES>();
    const Index length = fft.length, reach = layer.lags() / 2;
    const Real unit = Real(1) / Real(length);
    const bool squared = context.squares();
    z[0] *= others;
    std::fill(z + reach + 1, z + length - reach, V{});
    V sum = {}, peak = {};
    for (Index start = 0; start < length; start += 64) {
      V part = {};
      for (Index lag = start; lag < min(length, start + 64); ++lag) {
        const V entry = z[lag] *= unit, size = entry < 0 ? -entry : entry;
        part += squared ? size * size : size, peak = peak < size ? size : peak;
      }
      sum += part;
    }
    for (Index l = 0; l < count; ++l) pair_sums[first + l] = sum[l];
    if (!context.wants_signs()) return;
    const V dead = by_norms + by_peak * peak;
    for (Index lag = 0; !squared && lag < length; ++lag)
      z[lag] = z[lag] > dead ? V{} + 1 : z[lag] < -dead ? V{} - 1 : V{};
    fft.template forward<BYTES>(signs, first, count);
  }

  void finish_rows() {
    for (Index g = 0; !context.has_signs() && g < groups; ++g)
      for (Index i = 0; i < rows; ++i) {
        double radius = 0;
        for (Index j = 0; j < rows; ++j)
          radius += pair_sums[g * pairs + pair_of(min(i, j), max(i, j))];
        context.store_row(group + g, i, facts[g * rows + i].diagonal, Real(radius));
      }
    if (!context.wants_gradient()) return;
    context.weigh_rows(group, groups, [&](Index g, Index i, Real own, Real slope) {
      facts[g * rows + i].own = own / Real(fft.length);
      facts[g * rows + i].slope = slope / Real(fft.length);
    });
  }

  // The spectra of the bank give way to those of its gradient.
  void differentiate(Index band, Watch& watch) const {
    const Index rows = this->rows, columns = this->columns, depth = held(min(columns, strip));
    for (Index g = 0; g < groups; ++g)
      for (Index start = 0; start < columns && (!start || watch.goes_on()); start += strip) {
        const Index count = min(strip, columns - start);
        C* const x = bank.band(band) + g * series + start;
        for (Index j = 0; j < rows; ++j)
          for (Index c = 0; c < count; ++c) copied[j * count + c] = x[j * columns + c];
        for (Index first = 0; first < rows; first += depth)
          add_rows(x, count, first, min(rows, first + depth), signs.band(band) + g * pairs,
                   facts + g * rows);
      }
  }

  // What some copied rows add to the gradient of `count` columns; from row 0, they replace x.
  FK_INLINE void add_rows(C* x, Index count, Index first, Index end, const C* z,
                          const Row* facts) const {
    const Index rows = this->rows, columns = this->columns, depth = end - first;
    for (Index top = 0; top < rows; top += TILE) {
      C* factor = factors;
      for (Index i = top; i < min(rows, top + TILE); ++i)
        for (Index j = first; j < end; ++j) {
          const Real slope = facts[i].slope + facts[j].slope;
          const C& sign = z[pair_of(min(i, j), max(i, j))];
          const Real own = i == j ? facts[i].own : 0, conjugate = Real((i < j) - (i > j));
          *factor++ = {slope * sign.re + own, conjugate * slope * sign.im};
        }
      for (Index left = 0; left < count; left += TILE)
        with_tile(rows - top, count - left, [&](auto height, auto width) {
          conjugate_product<height, width>(factors, depth, copied + first * count + left, count, 1,
                                           [&](int i, int c, const C& sum) FK_INLINED {
                                             C& entry = x[(top + i) * columns + left + c];
                                             entry = first ? C{entry.re + sum.re, entry.im + sum.im}
                                                           : sum;
                                           });
        });
    }
  }

  template <int BYTES, bool ADD>
  void write(Index first, Index count) {
    using V = Vector<Real, BYTES>;
    const Places places = places_of(first, count, layer.gradient);
    fft.template inverse<BYTES>(bank, first, count);
    const Index taps = this->taps, *const positions = this->positions;
    const V* const x = fft.template series<BYTES>();
    Real* const tensor = context.output();
    for (Index t = 0; t < taps; t += N) {
      if constexpr (BYTES == VECTOR_BYTES)
        if (const Index run = run_at(places, t); run >= 0) {
          Real* to = tensor + places.taps[0][run];
          transpose<Real>(
              [&](int k) FK_INLINED { return ADD && run + k < t ? V{} : x[positions[run + k]]; },
              [&](int i, V part) FK_INLINED {
                if (i < count) put<ADD>(to + places.starts[i], part);
              });
          continue;
        }
      for (Index lane = 0; lane < count; ++lane) {
        Real* to = tensor + places.starts[lane];
        const Index* offsets = places.taps[lane];
        for (Index k = t; k < min(taps, t + N); ++k)
          if (offsets[k] >= 0)
            to[offsets[k]] = ADD ? to[offsets[k]] + x[positions[k]][lane] : x[positions[k]][lane];
      }
    }
  }

  const Context<Real>& context;
  const LayerRecord& layer;
  const Index rows = layer.rows, columns = layer.columns, taps = layer.tap_count();
  const Index series = rows * columns, pairs = pair_of(0, rows);  // of one group
  const Index batch = groups_at_once();
  const Index strip = max(22 * TILE, held(rows));  // columns of the gradient that share factors
  const Index* const positions;
  Fft<Real> fft;

  // Shared by the team.
  const Spectra<Real> bank;  // [group][row][column]
  Spectra<Real> signs;       // [group][pair]; at first the Gram, which the forms that square keep
  Real* const squares;       // [series]
  Real* const coarse_series;
  Real* const pair_sums;  // [pair]
  Row* const facts;

  // This thread's own.
  C* const factors;  // [row of a tile][row]
  C* const copied;   // [row][column]
  Index group = 0, groups = 0;
};

}  // namespace
}  // namespace fk::cpu
