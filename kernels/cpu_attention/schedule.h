// Runs tiles on a team. When they are few, each one's keys are split and the results merged.
#pragma once

#include "kernels/base/cpu/isa.h"
#include "kernels/base/cpu/scratch.h"
#include "kernels/base/cpu/team.h"
#include "kernels/cpu_attention/tile.h"

namespace moekit::cpu_attention {

const Kernels& kernels_for(const InstructionSet& isa);

// A stretch of a tile's candidate keys, in whatever numbering its Work uses.
struct KeyRange {
  int64_t begin, end;
};

// A call's tiles. The most costly should come first.
class Work {
 public:
  int64_t tiles = 0;
  // The most rows that a tile has, and about the most keys.
  int tile_rows = 0;
  int64_t tile_keys = 0;

  virtual void describe(int64_t index, Tile& tile) = 0;
  virtual KeyRange keys_of(int64_t index) = 0;
  // Lists the first keys of a range in an empty block, and moves the range's start past them. It
  // may list none, and need not pad the lists.
  virtual void list_keys(int64_t index, KeyRange& range, Block& block) = 0;

 protected:
  ~Work() = default;
};

// The rows for each tile of a call that has `rows` in all, each of which sees about `keys`. Large
// tiles are more efficient, but there must be enough to share out.
int choose_tile_rows(int64_t rows, int64_t keys);

// The size that cuts `rows` into nearly equal tiles of whole groups, with at most `most` rows each.
inline int even_tile_rows(int64_t rows, int most) {
  return padded(divide_up(rows, divide_up(rows, most)));
}

// `rows` is the most that one tile can have.
ScratchSize scratch_for_tiles(const Problem& problem, int64_t rows);

// The whole team calls this, and it ends with a barrier.
void run_tiles(Team& team, Scratch scratch, const Kernels& kernels, const Problem& problem,
               Work& work);

}  // namespace moekit::cpu_attention
