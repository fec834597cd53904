// Causal softmax attention over a paged cache, as an op inside a job that its caller started.
#pragma once

#include "kernels/base/cpu/isa.h"
#include "kernels/base/cpu/scratch.h"
#include "kernels/base/cpu/team.h"
#include "kernels/cpu_attention/cache.h"

namespace moekit::cpu_attention {

struct Attention {
  // A multiple of the cache's KV heads.
  int heads = 0;
  float scale = 1;
  // A query sees this many positions, its own included; 0 for all.
  int window = 0;
  // Null, or a logit for each head that joins the softmax and has no value.
  const void* sinks = nullptr;
  Dtype sinks_type = Dtype::kFloat32;
};

// Ordered by sequence, then by position. Padding is left out, so positions may have gaps, and a
// sequence may have no query. Only the positions that the cache holds are seen.
struct Queries {
  int count = 0;
  const int32_t *sequences = nullptr, *positions = nullptr;
  // Null, or [batch][mask_stride] by position. A key whose entry is 0 is skipped, whatever it
  // holds.
  const uint8_t* mask = nullptr;
  int64_t mask_stride = 0;
};

// Of the queries, only the count matters, and the result also serves any smaller count.
ScratchSize scratch_for(const Attention&, const Cache&, const Queries&, int threads);

// q is [count][heads][key_dim] and out [count][heads][value_dim]. The whole team calls this, after
// a barrier that follows the last `store`, and it ends with a barrier. It takes no lock and
// allocates nothing. The bits do not depend on the number of threads.
void attend(Team&, Scratch, const InstructionSet&, const Attention&, const Cache&, const Queries&,
            const float* q, float* out);

}  // namespace moekit::cpu_attention
