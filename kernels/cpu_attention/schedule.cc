#include "kernels/cpu_attention/schedule.h"

#include <cmath>

namespace moekit::cpu_attention {
namespace {

// Tiles are cut into about kTasks tasks if those stay long, and otherwise into kFewTasks. This
// cannot follow the number of threads, since the cuts decide the order of the sums.
constexpr int kTasks = kMaxSplits, kFewTasks = 16;
constexpr int kLongKeys = 256;

int choose_splits(const Problem& p, int64_t tiles, int64_t keys) {
  // A smaller task would not repay its start and its merge, and two such would not repay a barrier.
  constexpr int kTaskBytes = 32 << 10, kFewestShort = 3;
  const int64_t key_bytes = p.value_offset + (p.value_dim + p.tail_dim) * size_of(p.cache_type);
  const int64_t short_keys = std::max<int64_t>(kBlockKeys, kTaskBytes / key_bytes);
  if (keys < kFewestShort * short_keys) return 1;
  const int64_t wanted =
      std::max(divide_up(kFewTasks, tiles), std::min(kTasks / tiles, keys / kLongKeys));
  return std::min(wanted, keys / short_keys);
}

// One thread's part in a call. Task `i` is split `i % splits` of tile `i / splits`.
class Runner {
 public:
  Runner(Scratch scratch, const Kernels& kernels, const Problem& problem, Work& work)
      : splits(choose_splits(problem, work.tiles, work.tile_keys)),
        tasks(work.tiles * splits),
        kernels_(kernels),
        problem_(problem),
        work_(work),
        memory_(at(scratch.own, 0)),
        partials_(at(scratch.shared, 0)),
        task_floats_(int64_t{work.tile_rows} * partial_floats(problem.value_dim)) {}

  // `following` is the task that this thread is likely to run next. Its first block is prefetched.
  void run(int64_t task, int64_t following) {
    if (task != listed_) {
      start_listing(task, *block_);
      kernels_.prefetch(problem_, *block_);
    }
    work_.describe(task / splits, tile_);
    if (task % splits) std::fill_n(tile_.sinks, tile_.count, -INFINITY);
    const bool is_narrow = tile_.count <= kernels_.narrow_rows && problem_.is_padded &&
                           tile_.positions[0] == tile_.positions[tile_.count - 1];
    const TileKernel& kernel = is_narrow ? kernels_.narrow : kernels_.wide;
    kernel.start(problem_, tile_, memory_);
    for (bool is_last = block_->count == 0; !is_last; std::swap(block_, next_)) {
      list_more(*next_);
      is_last = next_->count == 0;
      if (is_last && following < tasks) start_listing(following, *next_);
      kernel.add(problem_, tile_, memory_, *block_, *next_);
    }
    kernel.finish(problem_, tile_, memory_, splits > 1 ? partials_ + task * task_floats_ : nullptr);
  }

  void merge(const Team& team) {
    const int64_t rows = work_.tiles * work_.tile_rows, first = rows * team.thread / team.size;
    for (int64_t i = first; i < rows * (team.thread + 1) / team.size; ++i) {
      const int64_t index = i / work_.tile_rows, row = i % work_.tile_rows;
      if (i == first || row == 0) work_.describe(index, tile_);
      if (row >= tile_.count) continue;
      const float* partials = partials_ + index * splits * task_floats_;
      kernels_.merge(problem_, partials + row * partial_floats(problem_.value_dim), splits,
                     task_floats_, tile_.rows[row]);
    }
  }

  const int splits;
  const int64_t tasks;

 private:
  void start_listing(int64_t task, Block& block) {
    listed_ = task;
    const KeyRange all = work_.keys_of(task / splits);
    const auto cut = [&](int64_t split) {
      if (split == 0) return all.begin;
      return std::min(round_up(all.begin + (all.end - all.begin) * split / splits, kGroup),
                      all.end);
    };
    range_ = {cut(task % splits), cut(task % splits + 1)};
    list_more(block);
  }

  void list_more(Block& block) {
    block.count = 0;
    while (block.count == 0 && range_.begin < range_.end) {
      work_.list_keys(listed_ / splits, range_, block);
    }
    for (int i = block.count; i < padded(block.count); ++i) {
      block.keys[i] = block.keys[i - 1];
      if (problem_.tail_dim) block.tails[i] = block.tails[i - 1];
    }
  }

  const Kernels& kernels_;
  const Problem& problem_;
  Work& work_;
  float *const memory_, *const partials_;
  const int64_t task_floats_;
  Tile tile_;
  Block blocks_[2], *block_ = blocks_, *next_ = blocks_ + 1;
  // The task whose keys are being listed, and those that are left.
  int64_t listed_ = -1;
  KeyRange range_;
};

}  // namespace

const Kernels& kernels_for([[maybe_unused]] const InstructionSet& isa) {
#if defined(__x86_64__)
  if (isa.simd == Simd::kAvx512) return kAvx512Kernels;
  if (isa.simd == Simd::kAvx2) return kAvx2Kernels;
#elif defined(__aarch64__)
  if (isa.simd == Simd::kNeon) return kNeonKernels;
#endif
  return kPortableKernels;
}

int choose_tile_rows(int64_t rows, int64_t keys) {
  for (int size : {kTileRows, kTileRows / 2, kTileRows / 3}) {
    if (rows / size * divide_up(keys, kLongKeys) >= kTasks / 2) return size;
  }
  return kGroup;
}

ScratchSize scratch_for_tiles(const Problem& problem, int64_t rows) {
  const size_t partials = kTasks * std::min<int64_t>(rows, kTileRows);
  return {tile_bytes(problem), partials * partial_floats(problem.value_dim) * sizeof(float)};
}

void run_tiles(Team& team, Scratch scratch, const Kernels& kernels, const Problem& problem,
               Work& work) {
  if (work.tiles == 0) return team.barrier();
  Runner runner(scratch, kernels, problem, work);
  // Tasks are dealt like cards, so that each thread's range goes from costly to cheap.
  const int64_t rounds = divide_up(runner.tasks, team.size);
  const auto run = [&](int64_t slot) {
    const int64_t task = slot % rounds * team.size + slot / rounds;
    if (task < runner.tasks) runner.run(task, task + team.size);
  };
  if (rounds == 1) {
    run(team.thread);
    team.barrier();
  } else {
    team.for_each(rounds * team.size, run);
  }
  if (runner.splits == 1) return;
  runner.merge(team);
  team.barrier();
}

}  // namespace moekit::cpu_attention
