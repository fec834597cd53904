// What each ISA implements: the online softmax of a tile of query rows over blocks of keys.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/base/cpu/integers.h"
#include "kernels/formats/dtype.h"

namespace moekit::cpu_attention {

constexpr int kTileRows = 96, kBlockKeys = 64, kMaxSplits = 64;
// The lanes of the widest vector. Head sizes and lists of keys are padded to a multiple of it.
constexpr int kGroup = 16;

static constexpr int padded(int count) { return round_up(count, kGroup); }

// What all the tiles of a call share.
struct Problem {
  // Of the keys and values, and of the queries and results.
  Dtype cache_type, query_type;
  // A key is `key_dim` entries in one place, and then `tail_dim` in another.
  int key_dim, tail_dim, value_dim;
  // The bytes from a key to its value; 0 if the value is the start of the key.
  int value_offset;
  // Whether keys and values can be read in whole groups. A key's padding must be zeros.
  bool is_padded;
  float scale;
  // A row sees the keys at its own position and the `window - 1` before it.
  int32_t window;
  // [rows][key_dim + tail_dim] and [rows][value_dim].
  const void* q;
  void* out;
  // As in Caches.
  int read_runs;
};

// Query rows that read the same KV head, in order of position.
struct Tile {
  int count;
  // Indices into `q` and `out`.
  int64_t rows[kTileRows];
  int32_t positions[kTileRows];
  // A logit that joins the row's softmax and has no value, or minus infinity.
  float sinks[kTileRows];
};

// Keys in order of position, each of which some row of the tile sees. After `count`, the lists
// repeat their last entry to the end of the group.
struct Block {
  int count;
  // The bytes from the first key on that are worth prefetching.
  int64_t stretch;
  const uint8_t *keys[kBlockKeys], *tails[kBlockKeys];
  int32_t positions[kBlockKeys];
};

// A row's result over some of its keys: its values, then its largest logit in base 2, and its sum.
static constexpr int partial_floats(int value_dim) { return padded(value_dim) + kGroup; }

// One way to compute a tile. Its state is in `memory`, which has tile_bytes().
struct TileKernel {
  void (*start)(const Problem&, const Tile&, float* memory);
  // Prefetches `next` meanwhile.
  void (*add)(const Problem&, const Tile&, float* memory, const Block&, const Block& next);
  // Writes each row to `partials`, or if that is null to `out`.
  void (*finish)(const Problem&, const Tile&, float* memory, float* partials);
};

static constexpr size_t tile_bytes(const Problem& p) {
  const size_t columns = size_t{0} + padded(p.key_dim) + padded(p.tail_dim) + padded(p.value_dim);
  return sizeof(float) * (columns * (kTileRows + kBlockKeys + 1) + kTileRows * (kBlockKeys + 2));
}

struct Kernels {
  // `narrow` takes at most this many rows, all at one position, and needs `is_padded`.
  int narrow_rows;
  TileKernel narrow, wide;
  void (*prefetch)(const Problem&, const Block&);
  // Joins a row's partial results, which are `stride` floats apart.
  void (*merge)(const Problem&, const float* partials, int splits, int64_t stride, int64_t row);
  // Returns false if a finite value became infinite.
  bool (*encode)(const float* source, int count, Dtype, uint8_t* target);
  void (*decode)(const uint8_t* source, int count, Dtype, float* target);
};

extern const Kernels kPortableKernels, kNeonKernels, kAvx2Kernels, kAvx512Kernels;

}  // namespace moekit::cpu_attention
