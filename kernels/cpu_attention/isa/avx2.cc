#include "kernels/base/cpu/simd/avx2.h"
// The width comes first.
#include "kernels/cpu_attention/isa/install.h"

namespace moekit::cpu_attention {

const Kernels kAvx2Kernels = kernels_with</*kRegisters=*/16>();

}  // namespace moekit::cpu_attention
