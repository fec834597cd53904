"""Flags of every native package. Plain literals only: pip's build reads this file too."""

COPTS = [
    "-std=c++17",
    "-Wall",
    "-Wextra",
    "-fvisibility=hidden",
    "-fvisibility-inlines-hidden",
    "-ffunction-sections",
    "-fdata-sections",
]

LINKOPTS = ["-Wl,--gc-sections", "-lpthread", "-ldl"]

# The first with cudaGetDriverEntryPointByVersion. With an older one, CUDA is left out.
OLDEST_NVCC = (12, 5)

# An nvcc that is older than this leaves the architecture out, and such a GPU runs the PTX.
FIRST_NVCC_FOR_ARCH = {"sm_120": (12, 8)}

# Preprocessing an empty file fails at once if nvcc refuses the C++ compiler or lacks its headers.
NVCC_TRIAL = ["-E", "-x", "cu", "/dev/null"]

NVCC_COPTS = ["-std=c++17", "-O3", "-Xcompiler=-fPIC"]

# With the runtime linked in, the library loads on a machine that has no CUDA.
NVCC_LINKOPTS = ["-shared", "-cudart=static", "-Xlinker=--exclude-libs=ALL"]

# sm_N is machine code; compute_N is PTX, which the driver compiles for newer GPUs.
CUDA_ARCHS = ["sm_80", "sm_90", "compute_90"]
