// Choose bin edges from sorted keys, exactly as data/quantile_sketch.py does. Variant: Key.
//
// A segment holds the keys of one column. Segment s is [key_offsets[s], key_offsets[s + 1]) of the
// keys. `distinct_offsets` and `edge_offsets` delimit its distinct keys and its edges likewise.

// Return the end of the run of equal keys that contains `index`, by exponential search.
DEVICE i64 find_run_end(const Key* keys, i64 index, i64 n_keys) {
  const Key key = keys[index];
  i64 step = 1;
  for (; index + step < n_keys && keys[index + step] == key; step *= 2) {
    index += step;
  }
  for (step /= 2; step; step /= 2) {
    if (index + step < n_keys && keys[index + step] == key) {
      index += step;
    }
  }
  return index + 1;
}

// Call `visit(key, run_length)` for each run that starts in this thread's range of the keys, except
// the run of key 0, which is the missing value.
template <class Visitor>
DEVICE void visit_runs(const Key* keys, i64 n_keys, Visitor visit) {
  const i64 end = n_keys * (threadIdx.x + 1) / blockDim.x;
  i64 index = n_keys * threadIdx.x / blockDim.x;
  if (index && index < end) {
    index = find_run_end(keys, index - 1, n_keys);
  }
  while (index < end) {
    const i64 run_end = find_run_end(keys, index, n_keys);
    if (keys[index]) {
      visit(keys[index], run_end - index);
    }
    index = run_end;
  }
}

// Count each segment's distinct keys. With `writes_runs`, also store them and their run lengths.
// A block takes a segment, and a thread a contiguous range of its keys.
//   sorted_keys       in   Key (n_keys), ascending within each segment
//   key_offsets       in   i64 (n_segments + 1)
//   distinct_counts   out  i64 (n_segments)
//   distinct_offsets  in   i64 (n_segments + 1), if `writes_runs`
//   distinct          out  Key (n_distinct), if `writes_runs`
//   integer_weights   out  i64 (n_distinct): the run lengths, if `writes_runs`
KERNEL(BLOCK_THREADS) find_distinct_keys(
    const Key* sorted_keys, const i64* key_offsets, i32 n_segments, i64* distinct_counts,
    i32 writes_runs, const i64* distinct_offsets, Key* distinct, i64* integer_weights) {
  for (i32 segment = blockIdx.x; segment < n_segments; segment += gridDim.x) {
    const Key* keys = sorted_keys + key_offsets[segment];
    const i64 n_keys = key_offsets[segment + 1] - key_offsets[segment];
    i64 n_thread_runs = 0;
    i64 n_runs = 0;
    visit_runs(keys, n_keys, [&](Key key, i64 run_length) { ++n_thread_runs; });
    i64 output_index = block_exclusive_scan(n_thread_runs, n_runs);
    if (threadIdx.x == 0) {
      distinct_counts[segment] = n_runs;
    }
    if (!writes_runs) {
      continue;
    }
    output_index += distinct_offsets[segment];
    visit_runs(keys, n_keys, [&](Key key, i64 run_length) {
      distinct[output_index] = key;
      integer_weights[output_index++] = run_length;
    });
  }
}

// Add each row's integer weight to that of its distinct key.
// A thread takes up to 32 strided rows of one segment. It sums consecutive equal keys first, so
// that a dominant value does not serialize the atomics.
//   keys              in      Key (n_segments, n_rows), in row order
//   row_weights       in      i64 (n_rows)
//   distinct_offsets  in      i64 (n_segments + 1)
//   distinct          in      Key (n_distinct)
//   integer_weights   in/out  i64 (n_distinct)
KERNEL(BLOCK_THREADS) add_row_weights(
    const Key* keys, const i64* row_weights, i64 n_rows, i32 n_segments,
    const i64* distinct_offsets, const Key* distinct, Atomic<i64>* integer_weights) {
  const i64 row_stride = divide_rounding_up(n_rows, WARP_SIZE);
  for (i64 item = get_thread_index(); item < n_segments * row_stride; item += get_thread_count()) {
    const i64 segment = item / row_stride;
    const i64 offset = distinct_offsets[segment];
    const i32 n_distinct = distinct_offsets[segment + 1] - offset;
    const Key* column = keys + segment * n_rows;
    i64 weight_sum = 0;
    for (i64 row = item % row_stride; row < n_rows; row += row_stride) {
      weight_sum += row_weights[row];
      if (row + row_stride < n_rows && column[row + row_stride] == column[row]) {
        continue;
      }
      if (column[row]) {
        integer_weights[offset + find_floor_index(distinct + offset, n_distinct, column[row])].add(
            weight_sum);
      }
      weight_sum = 0;
    }
  }
}

DEVICE i64 block_reduce_sum(i64 value) {
  i64 total = 0;
  block_exclusive_scan(value, total);
  return total;
}

// For each segment of more than `n_bins` distinct keys, find the cap on a key's weight and the
// cumulative sums of the capped weights. A block takes a segment.
// The cap is the weight per bin of the keys that do not exceed it. Excluding keys above the cap can
// only lower it, so each iteration excludes all of them.
//   integer_weights     in   i64 (n_distinct)
//   distinct_offsets    in   i64 (n_segments + 1)
//   caps                out  f64 (n_segments)
//   cumulative_weights  out  f64 (n_distinct), inclusive within each segment
KERNEL(BLOCK_THREADS) accumulate_weights(
    const i64* integer_weights, const i64* distinct_offsets, i32 n_segments, i32 n_bins, f64* caps,
    f64* cumulative_weights) {
  for (i32 segment = blockIdx.x; segment < n_segments; segment += gridDim.x) {
    const i64* __restrict__ weights = integer_weights + distinct_offsets[segment];
    f64* __restrict__ prefix_sums = cumulative_weights + distinct_offsets[segment];
    const i64 n_distinct = distinct_offsets[segment + 1] - distinct_offsets[segment];
    if (n_distinct <= n_bins) {
      continue;
    }
    f64 cap = 0x1p64;
    i64 n_capped = -1;
    while (true) {
      i64 n_above_cap = 0;
      i64 uncapped_weight = 0;
      for (i64 index = threadIdx.x; index < n_distinct; index += BLOCK_THREADS) {
        if ((f64)weights[index] > cap) {
          ++n_above_cap;
        } else {
          uncapped_weight += weights[index];
        }
      }
      n_above_cap = block_reduce_sum(n_above_cap);
      if (n_above_cap <= n_capped || n_above_cap >= n_bins) {
        break;
      }
      n_capped = n_above_cap;
      cap = (f64)block_reduce_sum(uncapped_weight) / (f64)(n_bins - n_capped);
    }
    if (threadIdx.x == 0) {
      caps[segment] = cap;
    }
    if (n_capped == 0) {
      i64 total = 0;
      for (i64 first_index = 0; first_index < n_distinct; first_index += BLOCK_THREADS) {
        const i64 index = first_index + threadIdx.x;
        const i64 weight = index < n_distinct ? weights[index] : 0;
        const i64 sum = block_exclusive_scan(weight, total) + weight;
        if (index < n_distinct) {
          prefix_sums[index] = (f64)sum;
        }
      }
    } else if (threadIdx.x == 0) {
      // These sums are rounded, so one thread adds them in NumPy's order.
      f64 sum = 0;
#pragma unroll 8
      for (i64 index = 0; index < n_distinct; ++index) {
        sum += minimum((f64)weights[index], cap);
        prefix_sums[index] = sum;
      }
    }
  }
}

// Return the index of the distinct key that starts `bin`. It may equal `n_distinct`.
DEVICE i64 find_bin_start(const i64* integer_weights, const f64* cumulative_weights, i64 n_distinct,
                          f64 cap, i32 bin, i32 n_bins) {
  const f64 target = (f64)bin * (cumulative_weights[n_distinct - 1] / (f64)n_bins);
  i64 start = 0;
  for (i64 end = n_distinct - 1; start < end;) {
    const i64 middle = (start + end) / 2;
    if (cumulative_weights[middle] < target) {
      start = middle + 1;
    } else {
      end = middle;
    }
  }
  return start +
         (cumulative_weights[start] - minimum((f64)integer_weights[start], cap) / 2 < target);
}

// Find the keys on both sides of each bin edge. A thread takes an edge.
//   distinct            in   Key (n_distinct)
//   integer_weights     in   i64 (n_distinct)
//   cumulative_weights  in   f64 (n_distinct)
//   caps                in   f64 (n_segments)
//   distinct_offsets    in   i64 (n_segments + 1)
//   edge_offsets        in   i64 (n_segments + 1)
//   edge_keys           out  Key (n_edges): each bin's lowest distinct key, or 0 for an empty bin
//   previous_keys       out  Key (n_edges): the distinct key below that one
KERNEL(BLOCK_THREADS) select_edges(
    const Key* distinct, const i64* integer_weights, const f64* cumulative_weights, const f64* caps,
    const i64* distinct_offsets, const i64* edge_offsets, i32 n_segments, i32 n_bins,
    Key* edge_keys, Key* previous_keys) {
  for (i64 edge = get_thread_index(); edge < edge_offsets[n_segments]; edge += get_thread_count()) {
    const i32 segment = find_floor_index(edge_offsets, n_segments, edge);
    const i32 bin = edge - edge_offsets[segment];
    const i64 offset = distinct_offsets[segment];
    const i64 n_distinct = distinct_offsets[segment + 1] - offset;
    i64 start = bin;
    if (n_distinct > n_bins) {
      const auto find_start = [=](i32 bin_index) {
        return find_bin_start(integer_weights + offset, cumulative_weights + offset, n_distinct,
                              caps[segment], bin_index, n_bins);
      };
      start = find_start(bin);
      if (bin && start <= find_start(bin - 1)) {
        start = n_distinct;
      }
    }
    edge_keys[edge] = start < n_distinct ? distinct[offset + start] : 0;
    previous_keys[edge] = distinct[offset + maximum(start - 1, 0LL)];
  }
}
