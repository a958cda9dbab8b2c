// The segment of a tile's row that one thread loads. Variants: TileBin and FEATURES_PER_TILE.
// A tile of u8 bins is 4, 8, 16 or 32 features wide, and a tile of u16 bins 2, 4 or 8.

constexpr int ROW_BYTES = FEATURES_PER_TILE * sizeof(TileBin);
constexpr int SEGMENT_BYTES = ROW_BYTES < 16 ? ROW_BYTES : 16;
constexpr int SEGMENT_WORDS = SEGMENT_BYTES / 4;
constexpr int SEGMENTS_PER_ROW = ROW_BYTES / SEGMENT_BYTES;

struct alignas(SEGMENT_BYTES) RowSegment {
  u32 words[SEGMENT_WORDS];
};
