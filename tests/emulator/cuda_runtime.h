// Enough of CUDA to run csrc/cuda on the CPU, with one std::thread for each CUDA thread.
// It is strict where hardware is: shared memory starts as NaN and has its exact size, alignment is
// checked, and an asynchronous copy lands only when it is waited for.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <new>
#include <thread>
#include <vector>

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes)
// `extern __shared__ char shared_memory[]` becomes the declaration of this thread's pointer.
#define __shared__ thread_local
#define shared_memory (*emulated_shared)

using std::abs, std::fabs, std::fmax, std::max, std::min;

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};

inline thread_local dim3 threadIdx, blockIdx;
inline thread_local char (*emulated_shared)[];

namespace emulator {
struct Copy {
  void* to;
  const void* from;
};
inline thread_local pthread_barrier_t* barrier;  // ThreadSanitizer understands this kind
inline thread_local std::deque<std::vector<Copy>> groups(1);

inline void require(bool condition, const char* what) {
  if (!condition) std::fprintf(stderr, "emulator: %s\n", what), std::abort();
}
inline bool aligned(const void* address, int bytes) { return std::uintptr_t(address) % bytes == 0; }
}  // namespace emulator

inline void __syncthreads() { pthread_barrier_wait(emulator::barrier); }
inline void __trap() { emulator::require(false, "trap"); }
inline void __nanosleep(unsigned) {
  static const bool impatient = std::getenv("FK_IMPATIENT");  // so that a wait soon expires
  if (!impatient) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}
inline int __float_as_int(float value) { return std::bit_cast<int>(value); }
inline float __int_as_float(int value) { return std::bit_cast<float>(value); }

using __half = _Float16;
struct __nv_bfloat16 {
  std::uint16_t bits;
  operator float() const { return std::bit_cast<float>(std::uint32_t(bits) << 16); }
};

inline void __pipeline_memcpy_async(void* to, const void* from, int bytes) {
  emulator::require(bytes == 16 && emulator::aligned(to, 16) && emulator::aligned(from, 16),
                    "misaligned asynchronous copy");
  std::memset(to, 0xff, 16);
  emulator::groups.back().push_back({to, from});
}
inline void __pipeline_commit() { emulator::groups.emplace_back(); }
inline void __pipeline_wait_prior(unsigned pending) {
  for (; emulator::groups.size() > pending + 1; emulator::groups.pop_front())
    for (const auto& copy : emulator::groups.front()) std::memcpy(copy.to, copy.from, 16);
}

namespace cuda {
using std::memory_order_acquire, std::memory_order_relaxed, std::memory_order_release;
constexpr int thread_scope_device = 0;
template <class T, int>
using atomic_ref = std::atomic_ref<T>;
}  // namespace cuda

// A lane owns half a row of the accumulator, and loads the operands that it needs for that.
namespace nvcuda::wmma {
struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
constexpr int mem_row_major = 0;

template <class Use, int, int, int, class T, class Layout = void>
struct fragment {
  float x[std::is_same_v<Use, matrix_b> ? 128 : 16];
};
inline int lane_row() { return threadIdx.x % 32 / 2; }
inline int lane_column() { return threadIdx.x % 2 * 8; }

template <class Fragment>
void fill_fragment(Fragment& sums, float value) {
  std::fill_n(sums.x, 8, value);
}
template <class Use, class Layout>
void load_matrix_sync(fragment<Use, 16, 16, 16, __half, Layout>& to, const __half* from,
                      int pitch) {
  emulator::require(emulator::aligned(from, 32) && pitch % 8 == 0, "misaligned fragment");
  const auto at = [&](int row, int column) {
    return from[std::is_same_v<Layout, row_major> ? row * pitch + column : column * pitch + row];
  };
  for (int k = 0; k < 16; ++k)
    if constexpr (std::is_same_v<Use, matrix_a>) to.x[k] = at(lane_row(), k);
    else
      for (int j = 0; j < 8; ++j) to.x[8 * k + j] = at(k, lane_column() + j);
}
template <class Sums, class A, class B>
__attribute__((no_sanitize("thread", "address"))) void mma_sync(Sums& d, const A& a, const B& b,
                                                                const Sums& c) {
  d = c;
  for (int k = 0; k < 16; ++k)
    for (int j = 0; j < 8; ++j) d.x[j] += a.x[k] * b.x[8 * k + j];
}
template <class Sums>
void store_matrix_sync(float* to, const Sums& sums, int pitch, int) {
  emulator::require(emulator::aligned(to, 32) && pitch % 4 == 0, "misaligned accumulator");
  for (int j = 0; j < 8; ++j) to[lane_row() * pitch + lane_column() + j] = sums.x[j];
}
}  // namespace nvcuda::wmma

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };
enum { cudaFuncAttributeMaxDynamicSharedMemorySize };
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  std::size_t dynamicSmemBytes;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }
inline cudaError_t cudaSetDevice(int device) {
  return device ? cudaErrorInvalidValue : cudaSuccess;
}
inline cudaError_t cudaFuncSetAttribute(auto, int, int bytes) {
  return bytes <= 99 << 10 ? cudaSuccess : cudaErrorInvalidValue;  // the limit of sm_86 and sm_89
}

// FK_EMULATED_BLOCKS blocks are resident at once. As one ends, its threads start another.
inline cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, auto kernel,
                                      const auto&... arguments) {
  std::vector<pthread_barrier_t> barriers(FK_EMULATED_BLOCKS);
  std::vector<void*> memories;
  std::vector<std::thread> threads;
  for (unsigned first = 0; first < std::min<unsigned>(FK_EMULATED_BLOCKS, config->gridDim.x);
       ++first) {
    pthread_barrier_init(&barriers[first], nullptr, config->blockDim.x);
    void* memory = operator new(config->dynamicSmemBytes, std::align_val_t(128));
    memories.push_back(memory);
    for (unsigned thread = 0; thread < config->blockDim.x; ++thread)
      threads.emplace_back([&, memory, thread, first] {
        threadIdx = thread, emulator::barrier = &barriers[first];
        emulated_shared = static_cast<char (*)[]>(memory);
        for (blockIdx = first; blockIdx.x < config->gridDim.x; blockIdx.x += FK_EMULATED_BLOCKS) {
          if (thread == 0) std::memset(memory, 0xff, config->dynamicSmemBytes);
          __syncthreads();
          kernel(arguments...);
          __syncthreads();
        }
      });
  }
  for (auto& thread : threads) thread.join();
  for (unsigned first = 0; first < memories.size(); ++first) {
    pthread_barrier_destroy(&barriers[first]);
    operator delete(memories[first], std::align_val_t(128));
  }
  return cudaSuccess;
}
