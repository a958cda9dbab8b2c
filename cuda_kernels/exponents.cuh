// A block's counts of gradients and of hessians by float32 exponent, in shared memory.

struct ExponentCounts {
  Atomic<i32> counts[2 * N_EXPONENTS];

  // All threads of the block must call `clear` and `flush`. A thread clears the same counts that it
  // flushes, so no barrier is needed between the two.
  __device__ void clear() {
    for (i32 index = threadIdx.x; index < 2 * N_EXPONENTS; index += blockDim.x) {
      counts[index].store(0);
    }
    __syncthreads();
  }

  __device__ void add(f32 grad, f32 hess) {
    counts[get_biased_exponent(grad)].add(1);
    counts[N_EXPONENTS + get_biased_exponent(hess)].add(1);
  }

  // Add the counts to `exponent_counts` (2, N_EXPONENTS), in global memory.
  __device__ void flush(Atomic<i64>* exponent_counts) {
    __syncthreads();
    for (i32 index = threadIdx.x; index < 2 * N_EXPONENTS; index += blockDim.x) {
      if (counts[index].load()) {
        exponent_counts[index].add(counts[index].load());
      }
    }
  }
};
