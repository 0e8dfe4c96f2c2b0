// pocketfft's real transform of one series in each lane, and spectra whose lanes are frequencies.
#pragma once

// What pocketfft includes comes first, so that it can lie in the unnamed namespace; see simd.h.
#include <algorithm>
#include <array>
#include <cmath>
#include <complex>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "context.h"

namespace fk::cpu {
namespace {

// The one that pocketfft finds. It asks for sizes that the standard's need not serve.
inline void* aligned_alloc(std::size_t alignment, std::size_t size) {
  void* memory = nullptr;
  return posix_memalign(&memory, alignment, size) ? nullptr : memory;
}

#define POCKETFFT_NO_MULTITHREADING
#define POCKETFFT_CACHE_SIZE 16
#include <pocketfft.hpp>

template <class Real>
struct Complex {
  Vector<Real> re, im;
};

// Spectra of `count` series, as [band][series]. A band is one vector of frequencies.
template <class Real>
struct Spectra {
  Complex<Real>* values;
  Index count;

  Complex<Real>* band(Index b) const { return values + b * count; }
};

// One thread's transforms, of series in the first `count` lanes of vectors of some BYTES. The
// inverse is `length` times too large.
template <class Real>
class Fft {
  static constexpr Index N = LANES<Real>;

 public:
  const Index length, bands;

  Fft(Index least, Index most_bytes, Arena& own)
      : length(pocketfft::detail::util::good_size_real(least)),
        bands(ceil_div(length / 2 + 1, N)),
        memory(own.take<Real>(2 * N * bands * most_bytes / sizeof(Real))) {}

  // pocketfft leaves out the imaginary part at frequency 0, so it works from the second slot on.
  template <int BYTES>
  Vector<Real, BYTES>* series() const {
    return reinterpret_cast<Vector<Real, BYTES>*>(memory) + 1;
  }

  template <int BYTES>
  void forward(const Spectra<Real>& to, Index first, Index count) {
    auto* const slots = series<BYTES>() - 1;
    planned().exec(slots + 1, Real(1), true);
    slots[0] = slots[1], slots[1] = Vector<Real, BYTES>{};
    std::memset(slots + length + 1, 0, (2 * N * bands - length - 1) * BYTES);
    each_square<BYTES>(to, first, count, [&](Real* own, Real* band) FK_INLINED {
      if constexpr (BYTES == VECTOR_BYTES) transpose(own, 2 * N, band, 2 * N, N, count);
      else each_entry<BYTES>(count, [&](Index a, Index b) FK_INLINED { band[b] = own[a]; });
    });
  }

  template <int BYTES>
  void inverse(const Spectra<Real>& from, Index first, Index count) {
    auto* const slots = series<BYTES>() - 1;
    each_square<BYTES>(from, first, count, [&](Real* own, Real* band) FK_INLINED {
      if constexpr (BYTES == VECTOR_BYTES) return transpose(band, 2 * N, own, 2 * N, count);
      for (Index f = 0; f < N; ++f) std::memset(own + 2 * f * BYTES / sizeof(Real), 0, BYTES);
      each_entry<BYTES>(count, [&](Index a, Index b) FK_INLINED { own[a] = band[b]; });
    });
    slots[1] = slots[0];
    planned().exec(slots + 1, Real(1), false);
  }

 private:
  // In the form that pocketfft's cache takes.
  struct Plan : pocketfft::detail::rfftp<Real> {
    explicit Plan(std::size_t size) : pocketfft::detail::rfftp<Real>(size), size(size) {}
    std::size_t length() const { return size; }
    const std::size_t size;
  };

  Plan& planned() {
    if (!plan) plan = pocketfft::detail::get_plan<Plan>(length);
    return *plan;
  }

  // Calls body with the first of a band's real or imaginary parts, here and in `spectra`.
  template <int BYTES, class Body>
  FK_INLINE void each_square(const Spectra<Real>& spectra, Index first, Index count,
                             Body body) const {
    const auto at = [&](Index b) { return reinterpret_cast<Real*>(spectra.band(b) + first); };
    for (Index b = 0; b < bands; ++b) {
      // Bands lie far apart, and their parts are too short for the processor to fetch ahead.
      for (Index i = 0; b + 2 < bands && i < 2 * N * count; i += CACHE_LINE / sizeof(Real))
        __builtin_prefetch(at(b + 2) + i);
      for (Index part = 0; part < 2; ++part)
        body(memory + (2 * N * b + part) * BYTES / sizeof(Real), at(b) + part * N);
    }
  }

  template <int BYTES, class Body>
  static FK_INLINE void each_entry(Index count, Body body) {
    for (Index lane = 0; lane < count; ++lane)
#pragma GCC unroll 16
      for (Index f = 0; f < N; ++f)
        body(2 * f * Index(BYTES / sizeof(Real)) + lane, 2 * N * lane + f);
  }

  Real* const memory;  // [frequency][part][lane]
  std::shared_ptr<Plan> plan;
};

// Calls put(i, j, sum over k of conj(left[i][k]) * right[k][j]), for a tile of i and j.
template <int ROWS, int COLUMNS, class Real, class Put>
FK_INLINE void conjugate_product(const Complex<Real>* left, Index depth, const Complex<Real>* right,
                                 Index k_step, Index j_step, Put put) {
  Complex<Real> sums[ROWS][COLUMNS] = {};
  for (Index k = 0; k < depth; ++k)
#pragma GCC unroll 4
    for (int i = 0; i < ROWS; ++i)
#pragma GCC unroll 4
      for (int j = 0; j < COLUMNS; ++j) {
        const Complex<Real>&a = left[i * depth + k], &b = right[k * k_step + j * j_step];
        sums[i][j].re += a.re * b.re, sums[i][j].re += a.im * b.im;
        sums[i][j].im += a.re * b.im, sums[i][j].im -= a.im * b.re;
      }
#pragma GCC unroll 4
  for (int i = 0; i < ROWS; ++i)
#pragma GCC unroll 4
    for (int j = 0; j < COLUMNS; ++j) put(i, j, sums[i][j]);
}

}  // namespace
}  // namespace fk::cpu
