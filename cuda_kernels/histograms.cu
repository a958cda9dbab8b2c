// Sum gradient pairs by (feature, bin) for all tasks of a histogram batch in one launch.
// Variants: TileBin, FEATURES_PER_TILE and HAS_ROW_LISTS. Without row lists, the tasks are roots
// that hold every row, and gradient pairs are quantized as they are read.
//
// A block sums a slice of a tile's rows in 64 KB of shared memory, with 32-bit atomics (64-bit
// atomics would be compare-and-swap loops), then adds the slice to the 64-bit global histogram:
//
//     word = bin * 64 + statistic * 32 + column          so that bank = column
//
// A thread loads one segment of a row: 16 bytes, or the whole row of a narrower tile. The lanes of
// a *lane group* cover the 32 columns together: either the two halves of a 32-wide row, or one row
// each, with a separate copy of the tile's columns. At step k, lane group g handles byte k ^ g. The
// 32 lanes then access 32 different banks for any data, and no lane is idle on narrow tiles.
//
// Tiles of u16 bins have too many bins for one bank per feature: see `add_wide_slice`.
//
// To prevent overflow, each thread has an equal budget for the magnitudes that it adds in a slice.
// A row that exceeds the remaining budget is added directly to the global histogram. Budgets are at
// least 2^22, typical magnitudes are below 2^14, and a thread reads at most 128 rows of a slice.
// On a fine scale (see formulas/quantize.py), the large rows exceed the budget.

#include "histogram_tasks.cuh"
#include "tiles.cuh"

constexpr int LANE_GROUP_SIZE = TILE_WIDTH / SEGMENT_BYTES;
constexpr i32 MAX_SHARED_SUM = 0x7fffffff;
constexpr i64 MAX_SLICE_ROWS = 32768;
constexpr i64 MIN_SHARED_ROWS = 128;  // fewer rows do not amortize clearing and flushing 64 KB
constexpr i64 MIN_BLOCK_COST = 2048;
constexpr int SHARED_WORDS = TILE_BINS * 2 * TILE_WIDTH;

// The overflow check. Unpack `gradient_pair` into `grad` and `hess`. If their magnitude is within
// `budget`, subtract it from `budget` and return true.
DEVICE bool try_consume_budget(i64 gradient_pair, i32& budget, i32& grad, i32& hess) {
  i64 wide_grad;
  i64 wide_hess;
  unpack_gradient_pair(gradient_pair, wide_grad, wide_hess);
  grad = wide_grad;
  hess = wide_hess;
  const i32 magnitude = maximum(maximum(grad, -grad), hess);
  if (magnitude > budget) {
    return false;
  }
  budget -= magnitude;
  return true;
}

DEVICE void clear_shared_histogram(Atomic<i32>* shared_histogram, i32 n_words) {
  for (int index = threadIdx.x; index < (n_words + 3) / 4; index += HISTOGRAM_THREADS) {
    ((uint4*)shared_histogram)[index] = make_uint4(0, 0, 0, 0);
  }
  __syncthreads();
}

// Add one row's `grad` and `hess` to the bin of each u8 feature in `segment`.
DEVICE void add_to_shared_histogram(Atomic<i32>* shared_histogram, RowSegment segment, i32 grad,
                                    i32 hess) {
  const u32 lane_group = get_lane_index() / LANE_GROUP_SIZE;
  const u32 column = get_lane_index() % LANE_GROUP_SIZE * SEGMENT_BYTES + lane_group;
  // Move byte k ^ lane_group to position k: permute whole words first, then bytes within them.
#pragma unroll
  for (int bit = 1; bit < SEGMENT_WORDS; bit *= 2) {
    const RowSegment previous = segment;
#pragma unroll
    for (int index = 0; index < SEGMENT_WORDS; ++index) {
      segment.words[index] =
          lane_group / 4 & bit ? previous.words[index ^ bit] : previous.words[index];
    }
  }
#pragma unroll
  for (u32 k = 0; k < SEGMENT_BYTES; ++k) {
    const u32 word = __byte_perm(segment.words[k / 4], 0, 0x3210 ^ lane_group % 4 * 0x1111);
    // One register holds (column ^ k) * 4 for three steps, and a zero byte. One instruction then
    // forms the byte offset, bin * 256 + (column ^ k) * 4.
    const u32 column_offsets = (column * 0x010101 ^ (k / 3 * 0x030303 + 0x020100)) * 4;
    const u32 byte_offset = __byte_perm(word, column_offsets, 0x7704 + k % 3 + k % 4 * 16);
    Atomic<i32>* bin_sums = (Atomic<i32>*)((u8*)shared_histogram + byte_offset);
    bin_sums[0].add(grad);
    bin_sums[TILE_WIDTH].add(hess);
  }
}

// Add the shared histogram of a u8 tile to the global `histogram`. A warp takes 2 bins of 8
// columns, which causes 4-way bank conflicts but writes whole 32-byte global sectors.
DEVICE void flush_shared_histogram(const Atomic<i32>* shared_histogram, const i32* feature_indices,
                                   const Feature* features, Atomic<i64>* histogram) {
  const int column = threadIdx.x / 4 % FEATURES_PER_TILE;
  if (feature_indices[column] < 0) {
    return;
  }
  const Feature feature = features[feature_indices[column]];
  const int first_word = threadIdx.x / (4 * FEATURES_PER_TILE) * 4 + threadIdx.x % 4;
  for (int word = first_word; word < 2 * feature.n_bins;
       word += HISTOGRAM_THREADS / FEATURES_PER_TILE) {
    i64 sum = 0;
#pragma unroll
    for (int copy_offset = 0; copy_offset < TILE_WIDTH; copy_offset += FEATURES_PER_TILE) {
      sum += shared_histogram[word * TILE_WIDTH + copy_offset + column].load();
    }
    if (sum) {
      histogram[2 * (i64)feature.bin_offset + word].add(sum);
    }
  }
}

// Positions [begin, end) of a node's row list. Positions from `end` on repeat the last entry.
struct RowSlice {
  const i32* rows;            // if HAS_ROW_LISTS
  const i64* gradient_pairs;  // if HAS_ROW_LISTS
  const f32* gradients;       // unless HAS_ROW_LISTS
  const f32* hessians;        // unless HAS_ROW_LISTS
  TreeParams tree_params;
  i32 begin;
  i32 end;
  Atomic<i64>* histogram;  // of the node, in global memory

  struct FloatPair {
    f32 grad;
    f32 hess;
  };

  __device__ i32 get_row(i32 position) const {
    position = minimum(position, end - 1);
    return HAS_ROW_LISTS ? rows[position] : position;
  }

  // Loading is separate from `quantize_raw_pair`, so that a prefetch does not stall on its data.
  __device__ i64 load_raw_pair(i32 position) const {
    position = minimum(position, end - 1);
    return HAS_ROW_LISTS ? gradient_pairs[position]
                         : bit_cast<i64>(FloatPair{gradients[position], hessians[position]});
  }

  __device__ i64 quantize_raw_pair(i64 raw_pair) const {
    const FloatPair values = bit_cast<FloatPair>(raw_pair);
    return HAS_ROW_LISTS ? raw_pair : quantize_gradient_pair(values.grad, values.hess, tree_params);
  }
};

// Call `add_row(segment, grad, hess)` for each of this thread's rows that is within `budget`, and
// add the other rows to the global histogram. A `budget` of -1 sends all rows there.
template <class AddRow>
DEVICE void add_rows(const RowSlice& slice, const TileBin* tile, const i32* feature_indices,
                     const Feature* features, i32 budget, AddRow add_row) {
  constexpr int STRIDE = HISTOGRAM_THREADS / SEGMENTS_PER_ROW;
  constexpr int BINS_PER_SEGMENT = SEGMENT_BYTES / sizeof(TileBin);
  const RowSegment* segments = (const RowSegment*)tile + threadIdx.x % SEGMENTS_PER_ROW;

  // The next row's data, and the index of the row after it, are prefetched while a row is added.
  i32 position = slice.begin + threadIdx.x / SEGMENTS_PER_ROW;
  i64 next_raw_pair = slice.load_raw_pair(position);
  RowSegment next_segment = segments[(i64)slice.get_row(position) * SEGMENTS_PER_ROW];
  for (i32 next_row = slice.get_row(position + STRIDE); position < slice.end; position += STRIDE) {
    const i64 gradient_pair = slice.quantize_raw_pair(next_raw_pair);
    const RowSegment segment = next_segment;
    next_raw_pair = slice.load_raw_pair(position + STRIDE);
    next_segment = segments[(i64)next_row * SEGMENTS_PER_ROW];
    next_row = slice.get_row(position + 2 * STRIDE);
    i32 grad;
    i32 hess;
    if (try_consume_budget(gradient_pair, budget, grad, hess)) {
      add_row(segment, grad, hess);
      continue;
    }
    const i32* segment_features =
        feature_indices + threadIdx.x % SEGMENTS_PER_ROW * BINS_PER_SEGMENT;
    const TileBin* bins =
        (const TileBin*)&segments[(i64)slice.get_row(position) * SEGMENTS_PER_ROW];
#pragma unroll 1
    for (int k = 0; k < BINS_PER_SEGMENT && segment_features[k] >= 0; ++k) {
      add_to_global_histogram(slice.histogram, features[segment_features[k]].bin_offset + bins[k],
                              gradient_pair);
    }
  }
}

// Add a slice of a tile of u8 bins to its node's histogram.
DEVICE void add_narrow_slice(const RowSlice& slice, const TileBin* tile, const i32* feature_indices,
                             const Feature* features, Atomic<i32>* shared_histogram) {
  const bool uses_shared_memory = slice.end - slice.begin >= MIN_SHARED_ROWS;
  if (uses_shared_memory) {
    clear_shared_histogram(shared_histogram, SHARED_WORDS);
  }
  const i32 budget =
      uses_shared_memory ? MAX_SHARED_SUM / (HISTOGRAM_THREADS / LANE_GROUP_SIZE) : -1;
  const auto add_row = [&](RowSegment segment, i32 grad, i32 hess) {
    add_to_shared_histogram(shared_histogram, segment, grad, hess);
  };
  add_rows(slice, tile, feature_indices, features, budget, add_row);
  if (!uses_shared_memory) {
    return;
  }
  __syncthreads();
  flush_shared_histogram(shared_histogram, feature_indices, features, slice.histogram);
  __syncthreads();
}

// Add a slice of a tile of u16 bins to its node's histogram. Shared memory holds the features'
// concatenated bins twice: first the gradient sums, then the hessian sums.
DEVICE void add_wide_slice(const RowSlice& slice, const TileBin* tile, const i32* feature_indices,
                           const Feature* features, Atomic<i32>* shared_histogram) {
  constexpr int N_FEATURES = SEGMENT_BYTES / 2;
  i32 offsets[N_FEATURES + 1] = {};
#pragma unroll
  for (int k = 0; k < N_FEATURES; ++k) {
    offsets[k + 1] =
        offsets[k] + (feature_indices[k] < 0 ? 0 : features[feature_indices[k]].n_bins);
  }
  const i32 n_tile_bins = offsets[N_FEATURES];
  const bool uses_shared_memory =
      slice.end - slice.begin >= MIN_SHARED_ROWS && 2 * n_tile_bins <= SHARED_WORDS;
  if (uses_shared_memory) {
    clear_shared_histogram(shared_histogram, 2 * n_tile_bins);
  }
  const i32 budget = uses_shared_memory ? MAX_SHARED_SUM / HISTOGRAM_THREADS : -1;
  const auto add_row = [&](RowSegment segment, i32 grad, i32 hess) {
#pragma unroll
    for (int k = 0; k < N_FEATURES; ++k) {
      if (offsets[k] == n_tile_bins)
        break;
      const i32 bin_index = offsets[k] + (segment.words[k / 2] >> k % 2 * 16 & 0xffff);
      shared_histogram[bin_index].add(grad);
      shared_histogram[n_tile_bins + bin_index].add(hess);
    }
  };
  add_rows(slice, tile, feature_indices, features, budget, add_row);
  if (!uses_shared_memory) {
    return;
  }
  __syncthreads();
#pragma unroll
  for (int k = 0; k < N_FEATURES; ++k) {
    for (i32 word = threadIdx.x; word < 2 * (offsets[k + 1] - offsets[k]); word += blockDim.x) {
      const i32 sum = shared_histogram[word % 2 * n_tile_bins + offsets[k] + word / 2].load();
      if (sum) {
        slice.histogram[2 * (i64)features[feature_indices[k]].bin_offset + word].add(sum);
      }
    }
  }
  __syncthreads();
}

// Add each task's rows to the histogram in slot `first_slot + task`.
// The (tile, task) items are concatenated by cost, and each block takes an equal range of the
// total. Sums are integers, so the result is independent of thread order and equals the CPU
// backends'.
//   batch_offsets          in      i32 (n_batches + 1)
//   task_costs             in      i64 (n_tasks + 1), see histogram_tasks.cuh
//   listed_rows            in      i32 (n_listed_rows), if HAS_ROW_LISTS
//   listed_gradient_pairs  in      i64 (n_listed_rows), if HAS_ROW_LISTS
//   tree_params            in      TreeParams (n_trees)
//   gradients              in      f32 (n_outputs, 2, row_stride), unless HAS_ROW_LISTS
//   features               in      Feature (n_features)
//   tiles                  in      TileBin (n_tiles, n_rows, FEATURES_PER_TILE)
//   tile_features          in      i32 (n_tiles, FEATURES_PER_TILE); -1 pads a tile
//   histograms             in/out  i64 (n_slots, n_histogram_bins, 2), cleared by plan_histograms
KERNEL(HISTOGRAM_THREADS) build_histograms(
    i32 batch, i32 first_task, i32 n_tasks, i32 first_slot, i32 uses_subtraction,
    const i32* batch_offsets, const i64* task_costs, const i32* listed_rows,
    const i64* listed_gradient_pairs, const TreeParams* tree_params, const f32* gradients,
    i64 row_stride, const Feature* features, const TileBin* tiles, const i32* tile_features,
    i32 n_tiles, Atomic<i64>* histograms, i64 n_rows, i64 n_histogram_bins) {
  n_tasks = count_tasks(batch_offsets, batch, first_task, n_tasks, uses_subtraction);
  DYNAMIC_SHARED(Atomic<i32>, shared_histogram);
  const i64 tile_cost = task_costs[n_tasks];
  const i64 total_cost = tile_cost * n_tiles;
  const i64 block_cost = maximum(divide_rounding_up(total_cost, gridDim.x), MIN_BLOCK_COST);
  const i64 end_cost = minimum(block_cost * (blockIdx.x + 1), total_cost);
  for (i64 cost = block_cost * blockIdx.x; cost < end_cost;) {
    const i32 tile_index = cost / tile_cost;
    const i64 tile_offset = cost - tile_index * tile_cost;
    const i32 task = find_floor_index(task_costs, n_tasks, tile_offset);
    const i64 slice_cost =
        minimum(minimum(task_costs[task + 1] - tile_offset, end_cost - cost), MAX_SLICE_ROWS);
    cost += slice_cost;
    const i64 origin = HAS_ROW_LISTS ? task * TASK_COST : task_costs[task];
    const i64 begin = tile_offset - origin;
    const i64 end = minimum(begin + slice_cost, task_costs[task + 1] - TASK_COST - origin);
    if (begin >= end) {
      continue;
    }
    const TreeParams& params = tree_params[HAS_ROW_LISTS ? 0 : first_task + task];
    const f32* tree_gradients = gradients + 2 * params.output * row_stride;
    const RowSlice slice = {
        listed_rows,    listed_gradient_pairs,
        tree_gradients, tree_gradients + row_stride,
        params,         (i32)begin,
        (i32)end,       histograms + 2 * n_histogram_bins * (first_slot + task)};
    const TileBin* tile = tiles + tile_index * n_rows * FEATURES_PER_TILE;
    const i32* feature_indices = tile_features + tile_index * FEATURES_PER_TILE;
    if constexpr (sizeof(TileBin) == 1) {
      add_narrow_slice(slice, tile, feature_indices, features, shared_histogram);
    } else {
      add_wide_slice(slice, tile, feature_indices, features, shared_histogram);
    }
  }
}
