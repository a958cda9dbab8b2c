// Build the row-major tiles that histograms.cu reads. Variants: Bin, TileBin and FEATURES_PER_TILE.

#include "tiles.cuh"

// Copy features from columns to tiles. A thread writes one row segment.
//   columns        in   Bin (n_features, n_rows)
//   tile_features  in   i32 (n_tiles, FEATURES_PER_TILE); -1 pads a tile with bin 0
//   tiles          out  TileBin (n_tiles, n_rows, FEATURES_PER_TILE)
KERNEL(BLOCK_THREADS) fill_tiles(
    const Bin* columns, const i32* tile_features, TileBin* tiles, i64 n_rows, i32 n_tiles) {
  constexpr int BINS_PER_WORD = 4 / sizeof(TileBin);
  constexpr int BINS_PER_SEGMENT = SEGMENT_WORDS * BINS_PER_WORD;
  for (i64 item = get_thread_index(); item < n_tiles * n_rows * SEGMENTS_PER_ROW;
       item += get_thread_count()) {
    const i64 row = item / SEGMENTS_PER_ROW % n_rows;
    const i64 tile = item / SEGMENTS_PER_ROW / n_rows;
    const i32* segment_features =
        tile_features + tile * FEATURES_PER_TILE + item % SEGMENTS_PER_ROW * BINS_PER_SEGMENT;
    RowSegment segment = {};
#pragma unroll
    for (int index = 0; index < BINS_PER_SEGMENT; ++index) {
      const u32 bin =
          segment_features[index] < 0 ? 0 : columns[segment_features[index] * n_rows + row];
      segment.words[index / BINS_PER_WORD] |= bin << (index % BINS_PER_WORD * 8 * sizeof(TileBin));
    }
    ((RowSegment*)tiles)[item] = segment;
  }
}
