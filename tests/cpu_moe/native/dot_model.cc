#include "tests/cpu_moe/native/dot_model.h"

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>

namespace moekit::testing::model {
namespace {

constexpr int kTiles = 8, kMaxRows = 16, kMaxRowBytes = 64;

struct Config {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

struct Tile {
  int rows, row_bytes;
  uint8_t data[kMaxRows][kMaxRowBytes];
};

// Each thread has its own, as each must configure its own on the hardware.
thread_local Tile tiles[kTiles];

void require(bool condition, const char* fault) {
  if (condition) return;
  std::fprintf(stderr, "the hardware would fault: %s\n", fault);
  std::abort();
}

Tile& configured(int tile) {
  require(0 <= tile && tile < kTiles && tiles[tile].rows > 0, "the tile is not configured");
  return tiles[tile];
}

float without_subnormals(float value) {
  return std::fabs(value) < 0x1p-126f ? std::copysign(0.0f, value) : value;
}

float widen(uint16_t bf16) {
  const uint32_t bits = uint32_t{bf16} << 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return without_subnormals(value);
}

// Row m of `sums` gains, for each k, word k of row m of `a` times row k of `b`.
void tile_dot(int sums, int a, int b, void (*dot)(void*, const void*, const void*, int)) {
  require(sums != a && sums != b && a != b, "a dot product needs three different tiles");
  Tile& target = configured(sums);
  const Tile &left = configured(a), &right = configured(b);
  require(target.rows == left.rows && target.row_bytes == right.row_bytes &&
              left.row_bytes == 4 * right.rows,
          "the tiles' shapes do not agree");
  for (int m = 0; m < target.rows; ++m) {
    for (int k = 0; k < right.rows; ++k) {
      uint8_t repeated[kMaxRowBytes];
      for (int i = 0; i < kMaxRowBytes; i += 4) std::memcpy(repeated + i, &left.data[m][4 * k], 4);
      dot(target.data[m], right.data[k], repeated, target.row_bytes / 4);
    }
  }
}

}  // namespace

void dot_bytes(void* sums, const void* unsigned_bytes, const void* signed_bytes, int lanes) {
  const auto* a = static_cast<const uint8_t*>(unsigned_bytes);
  const auto* b = static_cast<const int8_t*>(signed_bytes);
  uint32_t words[16];
  std::memcpy(words, sums, 4 * lanes);
  for (int i = 0; i < 4 * lanes; i += 4) {
    words[i / 4] += a[i] * b[i] + a[i + 1] * b[i + 1] + a[i + 2] * b[i + 2] + a[i + 3] * b[i + 3];
  }
  std::memcpy(sums, words, 4 * lanes);
}

void dot_bf16(void* sums, const void* a, const void* b, int lanes) {
  float values[16];
  uint16_t left[32], right[32];
  std::memcpy(values, sums, 4 * lanes);
  std::memcpy(left, a, 4 * lanes);
  std::memcpy(right, b, 4 * lanes);
  for (int i = 0; i < lanes; ++i) {
    for (const int k : {2 * i + 1, 2 * i}) {
      values[i] = without_subnormals(values[i] + widen(left[k]) * widen(right[k]));
    }
  }
  std::memcpy(sums, values, 4 * lanes);
}

void load_tile_config(const void* source) {
  Config config;
  std::memcpy(&config, source, sizeof config);
  require(config.palette == 1 && config.start_row == 0, "the palette or start row is wrong");
  for (const uint8_t byte : config.reserved) require(byte == 0, "a reserved byte is set");
  for (int tile = 0; tile < 16; ++tile) {
    const int rows = config.rows[tile], row_bytes = config.row_bytes[tile];
    require(rows <= (tile < kTiles ? kMaxRows : 0) && row_bytes <= kMaxRowBytes &&
                (rows == 0) == (row_bytes == 0),
            "a tile's shape is impossible");
    if (tile < kTiles) tiles[tile] = Tile{rows, row_bytes, {}};
  }
}

void release_tiles() {
  for (Tile& tile : tiles) tile.rows = 0;
}

bool tiles_in_use() { return tiles[0].rows > 0; }

void zero_tile(int tile) { std::memset(configured(tile).data, 0, sizeof(Tile::data)); }

void load_tile(int tile, const void* source, long stride) {
  Tile& target = configured(tile);
  for (int row = 0; row < target.rows; ++row) {
    std::memcpy(target.data[row], static_cast<const char*>(source) + row * stride,
                target.row_bytes);
  }
}

void store_tile(int tile, void* target, long stride) {
  const Tile& source = configured(tile);
  for (int row = 0; row < source.rows; ++row) {
    std::memcpy(static_cast<char*>(target) + row * stride, source.data[row], source.row_bytes);
  }
}

void tile_dot_bytes(int sums, int signed_bytes, int unsigned_bytes) {
  tile_dot(sums, signed_bytes, unsigned_bytes, dot_bytes);
}

void tile_dot_bf16(int sums, int a, int b) { tile_dot(sums, a, b, dot_bf16); }

}  // namespace moekit::testing::model
