#include "kernels/base/cpu/simd/portable.h"
// The width comes first.
#include "kernels/cpu_attention/isa/install.h"

namespace moekit::cpu_attention {

const Kernels kPortableKernels = kernels_with</*kRegisters=*/16>();

}  // namespace moekit::cpu_attention
