// Vectors of the widest kind that this translation unit is compiled for.
// Everything in the kernel's headers has internal linkage, so builds for different instruction
// sets never share a function.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "../plan.h"

#define FK_INLINED __attribute__((always_inline))  // for a lambda

namespace fk::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int VECTOR_BYTES = 64, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int VECTOR_BYTES = 32, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int VECTOR_BYTES = 16, REGISTERS = 32;
#else
constexpr int VECTOR_BYTES = 16, REGISTERS = 16;
#endif

constexpr Index CACHE_LINE = 64;

template <class Real, int BYTES = VECTOR_BYTES>
struct Simd {
  using Int = std::conditional_t<sizeof(Real) == 4, std::int32_t, std::int64_t>;
  typedef Real Vector __attribute__((vector_size(BYTES)));
  typedef Int Ints __attribute__((vector_size(BYTES)));
  typedef std::make_unsigned_t<Int> Bits __attribute__((vector_size(BYTES)));
};

template <class Real, int BYTES = VECTOR_BYTES>
using Vector = typename Simd<Real, BYTES>::Vector;

template <class Real>
constexpr Index LANES = VECTOR_BYTES / sizeof(Real);

FK_INLINE constexpr Index min(Index a, Index b) { return a < b ? a : b; }
FK_INLINE constexpr Index max(Index a, Index b) { return a < b ? b : a; }
FK_INLINE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
FK_INLINE constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

template <class Real>
FK_INLINE Vector<Real> load(const Real* from) {
  Vector<Real> vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Real>
FK_INLINE void store(Real* to, Vector<Real> vector) {
  // Not memcpy, which could alias anything and would make every loop reload its sizes.
  typedef Real Unaligned __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(Real))));
  *reinterpret_cast<Unaligned*>(to) = vector;
}

template <class Real>
FK_INLINE Vector<Real> magnitude(Vector<Real> vector) {
  using Bits = typename Simd<Real>::Bits;
  return Vector<Real>(Bits(vector) & (~Bits{} >> 1));
}

// Each lane of a and b holds two 16-bit integers: adds the two products to that of `sums`.
template <class Ints>
FK_INLINE Ints add_pair_products(Ints sums, Ints a, Ints b) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
#elif defined(__AVX512F__) || !defined(__x86_64__)
  __builtin_trap();  // see multiplies_pairs
#elif defined(__AVX2__)
  return sums + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#else
  return sums + Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#endif
}

// Nothing else in the AVX-512 build sums products of short integers, so the rest runs without VNNI.
inline bool multiplies_pairs() {
#if defined(__AVX512VNNI__)
  return __builtin_cpu_supports("avx512vnni");
#elif defined(__AVX512F__) || !defined(__x86_64__)
  return false;
#else
  return true;
#endif
}

// The lanes of the lower (HALF = 0) or upper halves of a and b, alternating.
template <class Real, int HALF, int... LANE>
FK_INLINE Vector<Real> zip(Vector<Real> a, Vector<Real> b, std::integer_sequence<int, LANE...>) {
  constexpr int N = LANES<Real>;
#ifdef __clang__
  return __builtin_shufflevector(a, b, (HALF * N / 2 + LANE / 2 + LANE % 2 * N)...);
#else
  using Ints = typename Simd<Real>::Ints;
  return __builtin_shuffle(a, b, Ints{(HALF * N / 2 + LANE / 2 + LANE % 2 * N)...});
#endif
}

// Transposes a square of LANES by LANES, whose row i is read(i), into write(j, column j). It moves
// bits without interpreting them.
template <class Real, class Read, class Write>
FK_INLINE void transpose(Read read, Write write) {
  constexpr int N = LANES<Real>;
  constexpr auto lanes = std::make_integer_sequence<int, N>();
  Vector<Real> rows[N], zipped[N];
#pragma GCC unroll 16
  for (int i = 0; i < N; ++i) rows[i] = read(i);
#pragma GCC unroll 4
  for (int round = 0; round < __builtin_ctz(N); ++round) {
#pragma GCC unroll 8
    for (int i = 0; i < N / 2; ++i) {
      zipped[2 * i] = zip<Real, 0>(rows[i], rows[i + N / 2], lanes);
      zipped[2 * i + 1] = zip<Real, 1>(rows[i], rows[i + N / 2], lanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) rows[i] = zipped[i];
  }
#pragma GCC unroll 16
  for (int j = 0; j < N; ++j) write(j, rows[j]);
}

// Only the first `reads` rows are read, and only the first `writes` written.
template <class Real>
FK_INLINE void transpose(const Real* from, Index from_stride, Real* to, Index to_stride,
                         Index reads = LANES<Real>, Index writes = LANES<Real>) {
  transpose<Real>(
      [&](int i) FK_INLINED { return i < reads ? load(from + i * from_stride) : Vector<Real>{}; },
      [&](int j, Vector<Real> column) FK_INLINED {
        if (j < writes) store(to + j * to_stride, column);
      });
}

}  // namespace
}  // namespace fk::cpu
