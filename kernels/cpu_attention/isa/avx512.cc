#include "kernels/base/cpu/simd/avx512.h"
// The width comes first.
#include "kernels/cpu_attention/isa/install.h"

namespace moekit::cpu_attention {

const Kernels kAvx512Kernels = kernels_with</*kRegisters=*/32>();

}  // namespace moekit::cpu_attention
