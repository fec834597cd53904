// The dot-product and tile instructions, in portable C++. x86_model.h gives them their names.
#pragma once

namespace moekit::testing::model {

// Each adds to `lanes` 32-bit sums.
void dot_bytes(void* sums, const void* unsigned_bytes, const void* signed_bytes, int lanes);
void dot_bf16(void* sums, const void* a, const void* b, int lanes);

// Where the hardware would fault, these abort.
void load_tile_config(const void* config);
void release_tiles();
void zero_tile(int tile);
void load_tile(int tile, const void* source, long stride);
void store_tile(int tile, void* target, long stride);
void tile_dot_bytes(int sums, int signed_bytes, int unsigned_bytes);
void tile_dot_bf16(int sums, int a, int b);

// Whether this thread has configured the tiles and not released them.
bool tiles_in_use();

}  // namespace moekit::testing::model
