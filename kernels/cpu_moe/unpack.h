// Reads packed weights back as floats, straight from the definitions in layout.h and codebook.h.
// It shares no code with the kernels, so that it can be their check.
#pragma once

#include "kernels/cpu_moe/layout.h"

namespace moekit::cpu_moe {

// Writes the `depth` weights of one row of a strip.
void unpack_row(Format format, const GroupCode& code, const uint8_t* strip, int depth, int row,
                float* out);

}  // namespace moekit::cpu_moe
