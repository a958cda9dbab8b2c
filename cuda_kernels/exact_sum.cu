// Order-independent sums of float64 values, in the buckets of formulas/exact_sum.py.

constexpr int CHUNK_SIZE = 2048;

// Add `values` to an exact sum.
// A block first sums a chunk in shared memory. It adds each amount as two 16-bit halves, so that
// 32-bit atomics cannot overflow.
//   values   in      f64 (count)
//   buckets  in/out  i64 (N_BUCKETS)
KERNEL(BLOCK_THREADS) accumulate_exact_sum(const f64* values, i64 count, Atomic<i64>* buckets) {
  static_assert(BLOCK_THREADS == N_BUCKETS, "each thread clears and flushes one bucket");
  __shared__ Atomic<i32> high_sums[N_BUCKETS];
  __shared__ Atomic<i32> low_sums[N_BUCKETS];
  for (i64 begin = (i64)blockIdx.x * CHUNK_SIZE; begin < count;
       begin += (i64)gridDim.x * CHUNK_SIZE) {
    high_sums[threadIdx.x].store(0);
    low_sums[threadIdx.x].store(0);
    __syncthreads();
    for (i64 index = begin + threadIdx.x; index < minimum(begin + CHUNK_SIZE, count);
         index += BLOCK_THREADS) {
      i64 bucket;
      i64 amount;
      compute_sum_bucket(values[index], bucket, amount);
      high_sums[bucket].add(amount >> 16);
      low_sums[bucket].add(amount & 0xffff);
    }
    __syncthreads();
    const i64 sum = high_sums[threadIdx.x].load() * 65536LL + low_sums[threadIdx.x].load();
    if (sum) {
      buckets[threadIdx.x].add(sum);
    }
  }
}

// Return the correctly rounded value of an exact sum with no negative bucket, as `math.fsum` does.
// Buckets are carried into base-256 digits. The top eight digits and a sticky bit determine the
// result.
DEVICE f64 round_exact_sum(const i64* buckets) {
  if (buckets[N_BUCKETS - 1]) {
    return bit_cast<f64>(0x7ffULL << 52);  // infinity
  }
  u64 carry = 0;
  u64 window = 0;
  u64 sticky_bits = 0;
  u64 top_window = 0;
  i64 top_position = 0;
#pragma unroll 8
  for (i32 position = 0; position < N_BUCKETS + 8; ++position) {
    const i64 amount = position < N_BUCKETS ? buckets[position] : 0;
    carry += amount >> 53 ? (u64)(f64)amount : amount;
    sticky_bits |= window & 255;
    window = window >> 8 | carry << 56;
    if (carry & 255) {
      top_window = window | (sticky_bits != 0);
      top_position = position;
    }
    carry >>= 8;
  }
  // Where the exponent is clamped, `residual_scale` underflows or overflows in any case.
  const i64 biased_exponent = minimum(maximum(8 * (top_position - 7) - 23, 1LL), 2046LL);
  return (f64)top_window * bit_cast<f64>(biased_exponent << 52);
}

// Set each output's `residual_scale` to (exact sum / weight_total)^2. A thread takes an output.
//   buckets      in   i64 (n_outputs, N_BUCKETS)
//   loss_params  out  LossParams (n_outputs)
KERNEL(WARP_SIZE) write_residual_scales(
    const i64* buckets, i32 n_outputs, f64 weight_total, LossParams* loss_params) {
  for (i64 output = get_thread_index(); output < n_outputs; output += get_thread_count()) {
    const f64 mean = round_exact_sum(buckets + output * N_BUCKETS) / weight_total;
    loss_params[output].residual_scale = mean * mean;
  }
}
