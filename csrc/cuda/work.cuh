// An item with the memory that it may need. The other .cuh files have what a block does for each
// kind of item, by the same names as backends/gpu/triton_kernel.
#pragma once

#include <cuda_bf16.h>

#include "product.cuh"

namespace fk::gpu {

// Neighbouring entries of a row, moved by one instruction.
template <class T, int COUNT>
struct alignas(sizeof(T) * COUNT) Run {
  T entries[COUNT];
};

template <int COUNT, class T>
__device__ __forceinline__ Run<T, COUNT>& run_at(T* first) {
  return *reinterpret_cast<Run<T, COUNT>*>(first);
}

// Where entry `index` of a three-axis box lies in a larger grid.
__device__ __forceinline__ int box(int index, int extent_1, int extent_2, int step_0, int step_1) {
  const int line = index / extent_2;
  return line / extent_1 * step_0 + line % extent_1 * step_1 + index % extent_2;
}

// What the gradient needs of an entry of the Gram.
template <class V>
__device__ __forceinline__ auto kept_of(typename V::Real z) {
  if constexpr (V::SQUARES) return z;
  else return (z > 0) - (z < 0);
}

// A weight after its step. Adding 0 would change -0.
template <class Real>
__device__ __forceinline__ Real stepped(Real old, Real change) {
  return change == 0 ? old : old + change;
}

// A line's or a column's term of an offset. An entry is padding unless their bits meet.
struct Addend {
  int offset, bits;
};

template <class V>
struct Work {
  using Real = typename V::Real;

  const Arguments& arguments;
  const Item& item;
  const Unit& unit;
  char* const shared;
  const int thread;

  __device__ const LayerRecord& layer() const {
    return reinterpret_cast<const LayerRecord*>(arguments.words)[item.layer];
  }
  __device__ const int* lines() const { return arguments.words + item.lines_at; }
  __device__ int first_column() const { return item.part * unit.span; }
  __device__ int end_column() const { return min(first_column() + unit.span, unit.pitch); }
  __device__ bool mirrored() const { return item.lag != 0 || item.row != item.column; }

  template <class T>
  __device__ T* array(int place) const {
    return reinterpret_cast<T*>(arguments.workspace + Index(place) * ALIGNMENT);
  }
  __device__ Real* row_array(RowArray which) const {
    return array<Real>(0) + Index(arguments.row_count) * which;
  }
  // An array's value for a row of the unit; zero in its padding.
  __device__ Real of_row(RowArray which, int row) const {
    return row < unit.rows ? row_array(which)[unit.first_row + row] : 0;
  }
  __device__ Real* diagonals() const { return static_cast<Real*>(arguments.buffers.sums); }
  __device__ Real* radii() const { return diagonals() + arguments.row_count; }
  __device__ bool steps() const { return V::SQUARES && arguments.form == STEP_FORM; }
  // The unit's gradient; in a step, its weight.
  __device__ Real* output() const {
    if (steps())
      return reinterpret_cast<Real*>(arguments.addresses[item.layer]) + unit.gradient_start;
    Real* flat = static_cast<Real*>(arguments.buffers.gradient);
    return flat + layer().gradient_start + unit.gradient_start;
  }

  // See Columns in lines.py.
  template <bool PHASED>
  __device__ Addend column_term(int column, int stride, int phases_at) const {
    if (column >= unit.columns) return {0, 0};
    const int phases = unit.column_phases;
    if (!PHASED || phases == 1) return {column * stride, 1};
    const int* table = arguments.words + phases_at + column % phases;
    return {column / phases * stride + table[0], table[phases]};
  }

  // Calls body with the unit's weight, as a pointer of its own type.
  template <class Body>
  __device__ void with_weight(Body body) const {
    const Index address = arguments.addresses[item.layer];
    if constexpr (std::is_same_v<Real, float>) {
      if (arguments.weight == FLOAT16)
        return body(reinterpret_cast<const __half*>(address) + unit.weight_start);
      if (arguments.weight == BFLOAT16)
        return body(reinterpret_cast<const __nv_bfloat16*>(address) + unit.weight_start);
    }
    body(reinterpret_cast<const Real*>(address) + unit.weight_start);
  }

  // Combines, in a fixed order, the values of `count` threads that are `stride` apart.
  template <class Combine>
  __device__ Real reduce(Real value, int first, int stride, int count, Combine combine) const {
    Real* values = reinterpret_cast<Real*>(shared);
    values[thread] = value;
    __syncthreads();
    Real result = values[first];
    for (int i = 1; i < count; ++i) result = combine(result, values[first + i * stride]);
    __syncthreads();  // before the next use of shared memory
    return result;
  }
  template <class Combine>
  __device__ Real reduce(Real value, Combine combine) const {
    return reduce(reduce(value, thread % 16, 16, V::THREADS / 16, combine), 0, 1, 16, combine);
  }
};

struct Add {
  template <class Real>
  __device__ Real operator()(Real a, Real b) const {
    return a + b;
  }
};

struct Larger {
  template <class Real>
  __device__ Real operator()(Real a, Real b) const {
    return fmax(a, b);
  }
};

}  // namespace fk::gpu
