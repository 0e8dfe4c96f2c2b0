// The kernels' entry points, and their launches. A block takes one item from the queue and ends.
#include <cuda_runtime.h>

#include <algorithm>
#include <cuda/atomic>
#include <mutex>
#include <set>
#include <stdexcept>
#include <string>

#include "gradient.cuh"
#include "gram.cuh"
#include "hinge.cuh"
#include "narrow.cuh"
#include "pack.cuh"

#ifndef FK_SPINS
#define FK_SPINS (1 << 27)  // each is a round trip to L2, so about a minute
#endif

extern __shared__ __align__(128) char shared_memory[];

namespace fk::gpu {

using Counter = cuda::atomic_ref<int, cuda::thread_scope_device>;

// The block's copy of the records, which are read too often to leave in global memory.
struct alignas(128) Current {
  Item item;
  Unit unit;
  int index;
};

template <class Record>
__device__ __forceinline__ void copy_record(Record& to, const int* from) {
  if (threadIdx.x >= sizeof(Record) / sizeof(int)) return;
  const int word = from[threadIdx.x];
  memcpy(reinterpret_cast<int*>(&to) + threadIdx.x, &word, sizeof word);
}

template <class V>
__device__ __forceinline__ void do_tile(const Work<V>& work) {
  constexpr bool WEIGHS = !V::SQUARES || V::TILE == V::SMALL;  // see weigh_tile in layer_work.py
  if (work.item.kind == GRAM || work.item.kind == GRAM_PART) gram(work);
  else if (WEIGHS && work.item.kind == WEIGH) weigh(work);
  else gradient(work);
}

template <class V>
__device__ __forceinline__ void take_item(const Arguments& arguments) {
  Current& current = *reinterpret_cast<Current*>(shared_memory);
  if (threadIdx.x == 0)  // blocks may start in any order
    current.index =
        Counter(arguments.counters[arguments.ticket]).fetch_add(1, cuda::memory_order_relaxed);
  __syncthreads();
  const Item& stored =
      reinterpret_cast<const Item*>(arguments.words + arguments.items_at)[current.index];
  copy_record(current.item, reinterpret_cast<const int*>(&stored));
  copy_record(current.unit, arguments.words + stored.unit_at);
  if (const int after = stored.after; threadIdx.x == 0 && after > 0) {
    const Counter counter(arguments.counters[1 + stored.layer]);
    for (int spins = 0; counter.load(cuda::memory_order_relaxed) < after; ++spins) {
      if (spins == FK_SPINS) __trap();  // a bug must end in an error, never in a hung GPU
      __nanosleep(64);
    }
    (void)counter.load(cuda::memory_order_acquire);  // only now: each acquire empties L1
  }
  __syncthreads();  // one thread acquired; the others' loads must come after it

  const Item& item = current.item;
  char* const shared = shared_memory + sizeof(Current);
  const Work<V> work{arguments, item, current.unit, shared, int(threadIdx.x)};
  const Work<typename V::Small> small{arguments, item, current.unit, shared, work.thread};
  switch (item.kind) {
    case PACK:
      work.with_weight([&](auto* weight) {
        item.along_lines ? pack<true>(work, weight) : pack<false>(work, weight);
      });
      break;
    case RESCALE: rescale(work); break;
    case GRAM_SUM: gram_sum(small); break;
    case RADIUS: radius(work); break;
    case NARROW_PACK: work.with_weight([&](auto* weight) { narrow_pack(work, weight); }); break;
    case NARROW_GRAM: narrow_gram(work); break;
    case HINGE: hinge(work); break;
    case NARROW_GRADIENT: narrow_gradient(work); break;
    case FINISH: finish(work); break;
    default:
      if (V::SMALL == V::TILE || item.size == V::TILE) do_tile(work);
      else do_tile(small);
  }

  if (item.kind >= GRADIENT) return;
  __syncthreads();  // one thread releases, so every warp's stores must come first
  if (threadIdx.x == 0) {
    Counter(arguments.counters[1 + item.layer]).fetch_add(1, cuda::memory_order_release);
    if (item.kind == HINGE)
      Counter(arguments.counters[LAYERS_DONE]).fetch_add(1, cuda::memory_order_release);
  }
}

// Before sm_80, operands are never float16: see operand_dtype in launch.py.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define FK_HAS_HALF false
#else
#define FK_HAS_HALF true
#endif

template <class V>
__global__ void __launch_bounds__(V::THREADS, 2)
    frame_kernel(const __grid_constant__ Arguments arguments) {
  static_assert(V::HALF || sizeof(Current) + V::SHARED_BYTES <= 64 << 10, "a T4 has no more");
  if constexpr (FK_HAS_HALF || !V::HALF) take_item<V>(arguments);
  else __trap();
}

constexpr int SCALING_THREADS = 256, SCALING_BLOCKS = 1024;

// Multiplies a flat gradient in place. A factor of 1, the usual one, costs no pass over it.
template <class Real>
__global__ void scale_kernel(Real* flat, const Real* factor, Index count) {
  constexpr int RUN = 16 / sizeof(Real);
  const Real by = *factor;
  const Index first = (Index(blockIdx.x) * SCALING_THREADS + threadIdx.x) * RUN;
  for (Index at = first; by != 1 && at < count; at += SCALING_BLOCKS * SCALING_THREADS * RUN) {
    Run<Real, RUN> run = run_at<RUN>(flat + at);
    for (Real& entry : run.entries) entry *= by;
    run_at<RUN>(flat + at) = run;
  }
}

namespace {

void check(cudaError_t status, const char* doing) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string("CUDA failed to ") + doing + ": " +
                             cudaGetErrorString(status));
}

cudaLaunchConfig_t configure(int blocks, int threads, int shared_bytes, int device, void* stream) {
  // This module has a runtime of its own, so it selects the device that torch has made current.
  check(cudaSetDevice(device), "select the device");
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  return config;
}

template <class V>
bool launch_if(Tiles tiles, const Arguments& arguments, int device, void* stream) {
  if (tiles.size != V::TILE || tiles.small != V::SMALL || tiles.depth != V::DEPTH ||
      32 * tiles.warps != V::THREADS || tiles.stages != V::STAGES)
    return false;
  constexpr int BYTES = sizeof(Current) + V::SHARED_BYTES;
  const auto config = configure(arguments.item_count, V::THREADS, BYTES, device, stream);
  static std::mutex mutex;
  static std::set<int> allowed;  // the devices on which the kernel may have its shared memory
  if (const std::lock_guard lock(mutex); !allowed.count(device)) {
    check(cudaFuncSetAttribute(frame_kernel<V>, cudaFuncAttributeMaxDynamicSharedMemorySize, BYTES),
          "reserve shared memory");
    allowed.insert(device);
  }
  check(cudaLaunchKernelEx(&config, frame_kernel<V>, arguments), "launch the frame kernel");
  return true;
}

template <class... Variants>
bool launch_one_of(Tiles tiles, const Arguments& arguments, int device, void* stream) {
  return (launch_if<Variants>(tiles, arguments, device, stream) || ...);
}

template <bool SQUARES>
using Default = Variant<SQUARES, __half, 128, 64, 32, 8, 4>;

template <bool SQUARES>
bool launch_for(Dtype operand, Tiles tiles, const Arguments& arguments, int device, void* stream) {
  auto launcher = launch_one_of<Default<SQUARES>>;
  if constexpr (!SQUARES)
    launcher = launch_one_of<Default<false>, Variant<false, __half, 128, 64, 32, 4, 4>>;
  if (operand == FLOAT32) launcher = launch_one_of<Variant<SQUARES, float, 64, 64, 32, 4, 3>>;
  if (operand == FLOAT64) launcher = launch_one_of<Variant<SQUARES, double, 64, 64, 16, 4, 3>>;
  return launcher(tiles, arguments, device, stream);
}

template <class Real>
void scale_as(void* flat, const void* factor, Index count, int device, void* stream) {
  const int blocks = std::min<Index>(SCALING_BLOCKS, count / SCALING_THREADS / 2 + 1);
  const auto config = configure(blocks, SCALING_THREADS, 0, device, stream);
  check(cudaLaunchKernelEx(&config, scale_kernel<Real>, static_cast<Real*>(flat),
                           static_cast<const Real*>(factor), count),
        "launch the scaling kernel");
}

}  // namespace

void launch(const Arguments& arguments, Dtype operand, Tiles tiles, int device, void* stream) {
#ifdef FK_DEFAULT_ONLY  // for tests
  if (!launch_if<Default<false>>(tiles, arguments, device, stream))
#else
  const auto launcher = arguments.form == HINGE_FORM ? launch_for<false> : launch_for<true>;
  if (!launcher(operand, tiles, arguments, device, stream))
#endif
    throw std::invalid_argument("the CUDA kernel was not built for these tiles");
}

void scale(void* flat, const void* factor, Index count, Dtype real, int device, void* stream) {
  (real == FLOAT64 ? scale_as<double> : scale_as<float>)(flat, factor, count, device, stream);
}

}  // namespace fk::gpu
