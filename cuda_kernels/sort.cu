// Sort each segment of unsigned keys: a bitonic sort of tiles in shared memory, then pairwise
// merges. CuPy's sort allocates and synchronizes, so a graph cannot capture it.
// Variants: Key and MAX_TILE_KEYS.

constexpr int KEYS_PER_THREAD = 8;

// Sort each tile of `tile_size` keys, a power of two up to MAX_TILE_KEYS. A block takes a tile.
//   source  in   Key (n_segments, segment_size)
//   target  out  Key (n_segments, segment_size); may be `source`
KERNEL(HISTOGRAM_THREADS) sort_tiles(
    const Key* source, Key* target, i64 n_segments, i64 segment_size, i32 tile_size) {
  __shared__ Key keys[MAX_TILE_KEYS];
  const i64 n_tiles = divide_rounding_up(segment_size, tile_size);
  for (i64 item = blockIdx.x; item < n_segments * n_tiles; item += gridDim.x) {
    const i64 tile_offset = item % n_tiles * tile_size;
    const i64 offset = item / n_tiles * segment_size + tile_offset;
    const i32 n_keys = minimum(segment_size - tile_offset, (i64)tile_size);
    for (i32 index = threadIdx.x; index < tile_size; index += HISTOGRAM_THREADS) {
      keys[index] = index < n_keys ? source[offset + index] : ~(Key)0;
    }
    bitonic_sort(keys, tile_size);
    for (i32 index = threadIdx.x; index < n_keys; index += HISTOGRAM_THREADS) {
      target[offset + index] = keys[index];
    }
  }
}

// Merge adjacent sorted runs of `run_size` keys, a power of two.
// A thread writes KEYS_PER_THREAD consecutive keys. It finds their start in both runs by a binary
// search on the merge path.
//   source  in   Key (n_segments, segment_size)
//   target  out  Key (n_segments, segment_size); must not overlap `source`
KERNEL(BLOCK_THREADS) merge_runs(
    const Key* source, Key* target, i64 n_segments, i64 segment_size, i64 run_size) {
  const i64 n_chunks = divide_rounding_up(segment_size, KEYS_PER_THREAD);
  for (i64 item = get_thread_index(); item < n_segments * n_chunks; item += get_thread_count()) {
    const i64 segment = item / n_chunks;
    const i64 position = (item - segment * n_chunks) * KEYS_PER_THREAD;
    const i64 pair_offset = position & -(2 * run_size);
    const i64 diagonal = position - pair_offset;
    const i64 n_left = minimum(run_size, segment_size - pair_offset);
    const i64 n_right = minimum(run_size, segment_size - pair_offset - n_left);
    const Key* left = source + segment * segment_size + pair_offset;
    const Key* right = left + n_left;
    i64 left_index = maximum(diagonal - n_right, 0LL);
    for (i64 end = minimum(diagonal, n_left); left_index < end;) {
      const i64 middle = (left_index + end) / 2;
      if (left[middle] <= right[diagonal - 1 - middle]) {
        left_index = middle + 1;
      } else {
        end = middle;
      }
    }
    i64 right_index = diagonal - left_index;
    Key* output = target + segment * segment_size + position;
    for (i32 index = 0; index < minimum((i64)KEYS_PER_THREAD, segment_size - position); ++index) {
      const bool is_left_next =
          right_index == n_right || (left_index < n_left && left[left_index] <= right[right_index]);
      output[index] = is_left_next ? left[left_index++] : right[right_index++];
    }
  }
}
