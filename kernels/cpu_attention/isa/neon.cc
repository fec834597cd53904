#include "kernels/base/cpu/simd/neon.h"
// The width comes first.
#include "kernels/cpu_attention/isa/install.h"

namespace moekit::cpu_attention {

const Kernels kNeonKernels = kernels_with</*kRegisters=*/32>();

}  // namespace moekit::cpu_attention
