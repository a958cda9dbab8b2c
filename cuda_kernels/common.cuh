// Types and helpers for every stage.
//
// A stage is compiled as one string: this file, then the constants, structs and formulas that
// backends/cuda/program_builder.py generates from their Python definitions, then tree.cuh and the
// stage. A file's "Variants" are the types, constants and formulas that Python defines differently
// for each program. backends/protocol.py defines the terms tree group, batch, task and slot.
//
// Grids are one-dimensional, and every kernel is correct for any number of blocks. A kernel's
// header lists the direction, element type and shape of each array. Shapes are row-major.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef int i32;
typedef long long i64;
typedef float f32;
typedef double f64;

#define DEVICE static __device__ __forceinline__
// Registers are capped so that two blocks fit on a multiprocessor. A lower cap would cause spills.
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads, 2)
#ifndef DYNAMIC_SHARED
#define DYNAMIC_SHARED(type, name) extern __shared__ __align__(16) type name[]
#endif

constexpr int WARP_SIZE = 32;  // threads per warp
constexpr u32 ALL_LANES = 0xffffffffu;

template <class To, class From>
DEVICE To bit_cast(From source) {
  static_assert(sizeof(To) == sizeof(From), "To and From must have the same size");
  To result;
  memcpy(&result, &source, sizeof(To));
  return result;
}

template <class T>
DEVICE T minimum(T a, T b) {
  return a < b ? a : b;
}

template <class T>
DEVICE T maximum(T a, T b) {
  return a > b ? a : b;
}

DEVICE i64 divide_rounding_up(i64 dividend, i64 divisor) {
  return (dividend + divisor - 1) / divisor;
}

// An integer that several threads add to. It has no `+=`, so a non-atomic add does not compile.
// `load` and `store` are valid only where a barrier or a kernel boundary excludes concurrent adds.
template <class T>
class Atomic {
  T value;

 public:
  // Returns the previous value.
  __device__ T add(T amount) {
    if constexpr (sizeof(T) == 8) {
      return (T)atomicAdd((u64*)&value, (u64)amount);
    } else {
      return (T)atomicAdd((u32*)&value, (u32)amount);
    }
  }
  __device__ T load() const { return value; }
  __device__ void store(T new_value) { value = new_value; }
};

DEVICE int get_lane_index() { return threadIdx.x % WARP_SIZE; }
DEVICE i64 get_thread_index() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }
DEVICE i64 get_thread_count() { return (i64)gridDim.x * blockDim.x; }

// Return the number of lanes below this one whose bit is set in `ballot`.
DEVICE int count_lower_lanes(u32 ballot) { return __popc(ballot & ((1u << get_lane_index()) - 1)); }

// Return the sum of `value` over this lane and all lower lanes. All lanes must call it.
template <class T>
DEVICE T warp_inclusive_scan(T value) {
  for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
    const T lower_sum = __shfl_up_sync(ALL_LANES, value, distance);
    if (get_lane_index() >= distance) {
      value += lower_sum;
    }
  }
  return value;
}

// Return the warp's maximum of `value` to every lane. All lanes must call it.
template <class T>
DEVICE T warp_reduce_max(T value) {
  for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
    value = maximum(value, __shfl_xor_sync(ALL_LANES, value, distance));
  }
  return value;
}

// Return `total` plus the sum of `value` over lower threads, and add the block's sum to `total`.
// Repeated calls therefore scan a list of any length. All threads of the block must call it.
DEVICE i64 block_exclusive_scan(i64 value, i64& total) {
  __shared__ i64 warp_sums[WARP_SIZE];
  const int warp_index = threadIdx.x / WARP_SIZE;
  const i64 inclusive_sum = warp_inclusive_scan(value);
  if (get_lane_index() == WARP_SIZE - 1) {
    warp_sums[warp_index] = inclusive_sum;
  }
  __syncthreads();
  i64 offset = total + inclusive_sum - value;
  for (int other_warp = 0; other_warp < (int)blockDim.x / WARP_SIZE; ++other_warp) {
    if (other_warp < warp_index) {
      offset += warp_sums[other_warp];
    }
    total += warp_sums[other_warp];
  }
  __syncthreads();
  return offset;
}

// Return the last index below `count` with `sorted_values[index] <= value`, or 0 if there is none.
template <class T>
DEVICE int find_floor_index(const T* sorted_values, int count, T value) {
  int index = 0;
  while (count > 1) {
    const int half = count / 2;
    if (sorted_values[index + half] <= value) {
      index += half;
    }
    count -= half;
  }
  return index;
}

// Sort `count` items in shared memory by `operator<`. `count` is a power of two, and at least 2.
// All threads of the block must call it. It begins and ends with a barrier.
template <class T>
DEVICE void bitonic_sort(T* items, i32 count) {
  for (i32 size = 2; size <= count; size *= 2) {
    for (i32 stride = size / 2; stride > 0; stride /= 2) {
      __syncthreads();
      for (i32 pair_index = threadIdx.x; pair_index < count / 2; pair_index += blockDim.x) {
        const i32 index = 2 * pair_index - (pair_index & (stride - 1));
        const T first = items[index];
        const T second = items[index + stride];
        if ((second < first) == !(index & size)) {
          items[index] = second;
          items[index + stride] = first;
        }
      }
    }
  }
  __syncthreads();
}
