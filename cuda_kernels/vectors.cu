// Reductions and conversions of labels and weights, with the same results as data/reductions.py.
// Variants: Value, OtherValue and N_DIGITS.
//
// Every kernel is a grid-stride loop over `count` elements. A kernel with `partial_results` writes
// one row of them per warp, and the host combines the rows.

DEVICE i64 get_warp_index() { return get_thread_index() / WARP_SIZE; }

// Return the warp's sum of `value` to every lane.
DEVICE i64 warp_reduce_sum(i64 value) {
  return __shfl_sync(ALL_LANES, warp_inclusive_scan(value), WARP_SIZE - 1);
}

// Round up, as `quantize_weights` does. `bound` is a power of two above every weight.
DEVICE i64 compute_integer_weight(f64 weight, f64 bound) {
  const f64 scaled = weight / bound * 0x1p30;
  const f64 nearest = rint(scaled);
  return (i64)nearest + (nearest < scaled);
}

// Find the extreme keys. NaN has the lowest key, 0.
//   values    in   Value (count)
//   partial_results  out  u64 (n_warps, 3): the complement of the lowest key, the highest key,
//                         and the highest key of a non-integer value
KERNEL(BLOCK_THREADS) find_extremes(const Value* values, i64 count, u64* partial_results) {
  u64 extremes[3] = {};
  for (i64 index = get_thread_index(); index < count; index += get_thread_count()) {
    const f64 value = values[index];
    const u64 key = encode_key64(value, false);
    extremes[0] = maximum(extremes[0], ~key);
    extremes[1] = maximum(extremes[1], key);
    if (rint(value) != value) {
      extremes[2] = maximum(extremes[2], key);
    }
  }
#pragma unroll
  for (int index = 0; index < 3; ++index) {
    const u64 extreme = warp_reduce_max(extremes[index]);
    if (get_lane_index() == 0) {
      partial_results[3 * get_warp_index() + index] = extreme;
    }
  }
}

// Sum `values / bound` in fixed point, as two integer limbs, so that the order is irrelevant.
//   values    in   Value (count)
//   partial_results  out  i64 (n_warps, 2): the sums of the high and of the low limbs
KERNEL(BLOCK_THREADS) sum_limbs(
    const Value* values, i64 count, f64 bound, f64 limb_scale, i64* partial_results) {
  i64 high_sum = 0;
  i64 low_sum = 0;
  for (i64 index = get_thread_index(); index < count; index += get_thread_count()) {
    const f64 scaled = (f64)values[index] / bound * limb_scale;
    const f64 high_limb = rint(scaled);
    high_sum += (i64)high_limb;
    low_sum += (i64)rint((scaled - high_limb) * limb_scale);
  }
  high_sum = warp_reduce_sum(high_sum);
  low_sum = warp_reduce_sum(low_sum);
  if (get_lane_index() == 0) {
    partial_results[2 * get_warp_index()] = high_sum;
    partial_results[2 * get_warp_index() + 1] = low_sum;
  }
}

// Quantize weights to integers of at most 2^30, and sum them.
//   values           in      Value (count)
//   integer_weights  out     i64 (count)
//   total            in/out  i64 (1), added to
KERNEL(BLOCK_THREADS) compute_integer_weights(
    const Value* values, i64 count, f64 bound, i64* integer_weights, Atomic<i64>* total) {
  i64 sum = 0;
  for (i64 index = get_thread_index(); index < count; index += get_thread_count()) {
    const i64 weight = compute_integer_weight(values[index], bound);
    integer_weights[index] = weight;
    sum += weight;
  }
  sum = warp_reduce_sum(sum);
  if (get_lane_index() == 0) {
    total->add(sum);
  }
}

// Add to `totals[digit]` the weight of the keys below `prefix + (digit << shift)`.
//   values           in      Value (count)
//   integer_weights  in      i64 (count), if `has_weights`; otherwise each weight is 1
//   totals           in/out  i64 (N_DIGITS)
KERNEL(BLOCK_THREADS) sum_weights_below(
    const Value* values, i64 count, const i64* integer_weights, i32 has_weights, u64 prefix,
    i32 shift, Atomic<i64>* totals) {
  i64 sums[N_DIGITS] = {};
  for (i64 index = get_thread_index(); index < count; index += get_thread_count()) {
    const u64 key = encode_key64(values[index], false);
    const i64 weight = has_weights ? integer_weights[index] : 1;
#pragma unroll
    for (int digit = 0; digit < N_DIGITS; ++digit) {
      sums[digit] += key < prefix + ((u64)digit << shift) ? weight : 0;
    }
  }
#pragma unroll
  for (int digit = 0; digit < N_DIGITS; ++digit) {
    const i64 sum = warp_reduce_sum(sums[digit]);
    if (get_lane_index() == 0 && sum) {
      totals[digit].add(sum);
    }
  }
}

// Append the rows of a weighted sample to `sample`, in unspecified order.
//   integer_weights  in      i64 (count)
//   sample           out     i64 (capacity, 2): a row index, and the weight that it represents
//   n_sampled        in/out  i64 (1): the number of sampled rows, including any beyond `capacity`
KERNEL(BLOCK_THREADS) sample_by_weight(
    const i64* integer_weights, i64 count, i64 max_period, i64 uniform_period, i64 capacity,
    i64* sample, Atomic<i64>* n_sampled) {
  for (i64 row = get_thread_index(); row < count; row += get_thread_count()) {
    const i64 weight = integer_weights[row];
    const i64 period = minimum(max_period, weight * uniform_period);
    if (!weight || (i64)(hash_counter(row) >> 1) % period >= weight) {
      continue;
    }
    const i64 index = n_sampled->add(1);
    if (index >= capacity) {
      continue;
    }
    sample[2 * index] = row;
    sample[2 * index + 1] = maximum(weight, period);
  }
}

// Encode the values as order-preserving float64 keys.
//   values  in   Value (count)
//   keys    out  u64 (count)
KERNEL(BLOCK_THREADS) compute_keys(const Value* values, i64 count, u64* keys) {
  for (i64 index = get_thread_index(); index < count; index += get_thread_count()) {
    keys[index] = encode_key64(values[index], false);
  }
}

// Find each value's index in `sorted_values`.
//   values         in   Value (count)
//   sorted_values  in   f64 (n_sorted); must contain every value
//   indices        out  f32 (count)
KERNEL(BLOCK_THREADS) find_indices(
    const Value* values, i64 count, const f64* sorted_values, i32 n_sorted, f32* indices) {
  for (i64 index = get_thread_index(); index < count; index += get_thread_count()) {
    indices[index] = find_floor_index(sorted_values, n_sorted, (f64)values[index]);
  }
}

// Convert float32 to float64, or the reverse.
//   values  in   Value (count)
//   output  out  OtherValue (count)
KERNEL(BLOCK_THREADS) convert_values(const Value* values, i64 count, OtherValue* output) {
  for (i64 index = get_thread_index(); index < count; index += get_thread_count()) {
    output[index] = values[index];
  }
}
