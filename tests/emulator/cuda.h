// The subset of CUDA that g++ needs to compile cuda_kernels/ unchanged. runtime.cpp runs threads.
#pragma once

extern "C" {
void* memcpy(void*, const void*, __SIZE_TYPE__);
void emulator_barrier(int line);
// Synchronize the warp, then return the `word` that each of its 32 lanes passed.
const unsigned long long* emulator_exchange(unsigned mask, unsigned long long word, int line);
}

struct Dim {
  unsigned x;
};
extern Dim threadIdx, blockIdx, blockDim, gridDim;
extern unsigned char* emulator_dynamic_shared;

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
// One section, so that the runtime can poison all of it before each block.
#define __shared__ static __attribute__((section("emulated_shared")))
#define DYNAMIC_SHARED(type, name) type* name = (type*)emulator_dynamic_shared

extern "C" __attribute__((weak, visibility("hidden"))) char __start_emulated_shared[],
    __stop_emulated_shared[];
extern "C" void get_static_shared_bounds(char** bounds) {
  bounds[0] = __start_emulated_shared;
  bounds[1] = __stop_emulated_shared;
}

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }

#define fabs __builtin_fabs
#define fabsf __builtin_fabsf
#define rint __builtin_rint
#define rintf __builtin_rintf
#define sqrt __builtin_sqrt
#define sqrtf __builtin_sqrtf
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int k = 0; k < 4; ++k) {
    result |= (bytes >> 8 * (selector >> 4 * k & 7) & 255) << 8 * k;
  }
  return result;
}

// Fibers are never preempted, so this is atomic. `Atomic` in common.cuh rejects a plain `+=`.
template <class T>
T atomicAdd(T* address, T amount) {
  const T previous = *address;
  *address = previous + amount;
  return previous;
}

// A handle is the address of its value: see driver_api.py.
extern "C" void cudaGraphSetConditional(unsigned long long handle, unsigned value) {
  *(unsigned*)handle = value;
}

#define __syncthreads() emulator_barrier(__LINE__)
#define __syncwarp() emulator_exchange(~0u, 0, __LINE__)

template <class T>
T __shfl_sync(unsigned mask, T value, int lane, int line = __builtin_LINE()) {
  unsigned long long word = 0;
  memcpy(&word, &value, sizeof value);
  memcpy(&value, emulator_exchange(mask, word, line) + lane % 32, sizeof value);
  return value;
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
  const int lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane >= distance ? lane - distance : lane, line);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask, int line = __builtin_LINE()) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ lane_mask, line);
}

inline unsigned __ballot_sync(unsigned mask, bool predicate, int line = __builtin_LINE()) {
  const unsigned long long* predicates = emulator_exchange(mask, predicate, line);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) {
    bits |= (unsigned)predicates[lane] << lane;
  }
  return bits;
}

// Call a kernel as cuLaunchKernel does: each argument is read as the type the kernel declares.
template <class... Parameters>
void call_kernel(void (*kernel)(Parameters...), void** arguments) {
  struct Call {
    Call(void (*kernel)(Parameters...), Parameters... values) { kernel(values...); }
  };
  Call{kernel, *(Parameters*)*arguments++...};  // braces evaluate left to right
}
