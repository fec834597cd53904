// Runs a decoder's blocks and its head as one job of a pool.
#pragma once

#include "kernels/decoder/description.h"

namespace moekit::decoder {

struct Step {
  // Both [tokens][hidden]. Each block reads x and adds to y, so several need them to be the same.
  const float* x;
  float* y;
  cpu_attention::Queries tokens;
  // [tokens][angles_stride].
  const float *cos, *sin;
  int64_t angles_stride;
  // One for each attention block, with room for the tokens.
  std::vector<cpu_attention::Cache*> caches;
  // With a head: the ascending tokens whose logits are wanted, and [outputs][vocabulary] for them.
  // y is then left in no useful state.
  const int32_t* output_tokens;
  int outputs;
  float* logits;
};

// Returns false if a key or a value did not fit its cache's dtype, which spoils the results.
bool run(Pool& pool, const Path& path, const Decoder& decoder, const Step& step);

}  // namespace moekit::decoder
