// Up to 16 tokens times several matrices in one launch, at the speed of reading the weights.
#include "kernels/base/cuda/ptx/copy.cuh"
#include "kernels/base/cuda/ptx/mma.cuh"
#include "kernels/gpu_decoder/cuda/common.cuh"

namespace moekit::gpu_decoder {
namespace {

constexpr int kTile = 16;  // A block's rows, and the most tokens.
constexpr int kStep = 32;  // The columns that a warp loads at once.
constexpr int kUnroll = 4;
constexpr int kMaxWarps = 16;
constexpr int kMaxProducts = 4;
constexpr int kLineValues = 64;

// Python passes these as five int64s.
struct Product {
  const void* weight;
  const void* bias;
  void* out;
  int64_t rows;
  int64_t is_float32;
};
static_assert(sizeof(Product) == 5 * sizeof(int64_t));

struct Products {
  Product list[kMaxProducts];
  const void* x;
  int tokens, columns;
};

// A block's warps share out the columns of 16 rows. A dot product may take its columns in any
// order, so each lane gives the tensor core 8 adjacent ones, straight from a 16-byte load.
template <typename T>
__global__ __launch_bounds__(kMaxWarps* kWarp,
                             2) void multiply(const __grid_constant__ Products call) {
  __shared__ float partial[kMaxWarps][kTile][kTile + 1];
  int index = 0, first = blockIdx.x * kTile;
  while (first >= call.list[index].rows) first -= ceil_div(call.list[index++].rows, kTile) * kTile;
  const Product& product = call.list[index];
  const int rows = min(kTile, static_cast<int>(product.rows) - first), columns = call.columns;
  const T* weight = static_cast<const T*>(product.weight) + int64_t{first} * columns;
  for (int i = threadIdx.x * kLineValues; i < rows * columns; i += blockDim.x * kLineValues) {
    ptx::prefetch_to_l2(weight + i);
  }
  wait_for_inputs();

  const int warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const int row = threadIdx.x % kWarp / 4, part = threadIdx.x % 4;
  const T* x = static_cast<const T*>(call.x);
  float sums[8] = {};
  for (int start = warp * kUnroll * kStep; start < columns; start += warps * kUnroll * kStep) {
    uint4 low[kUnroll], high[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const int column = start + i * kStep + 8 * part, at = row * columns + column;
      low[i] = load_8(weight + at, column < columns && row < rows);
      high[i] = load_8(weight + at + 8 * columns, column < columns && row + 8 < rows);
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const int column = start + i * kStep + 8 * part, at = row * columns + column;
      const uint4 a = load_8(x + at, column < columns && row < call.tokens);
      const uint4 b = load_8(x + at + 8 * columns, column < columns && row + 8 < call.tokens);
      ptx::mma_16<T>(sums, {a.x, b.x, a.y, b.y}, {low[i].x, low[i].y, high[i].x, high[i].y});
      ptx::mma_16<T>(sums, {a.z, b.z, a.w, b.w}, {low[i].z, low[i].w, high[i].z, high[i].w});
    }
  }
#pragma unroll
  for (int i = 0; i < 8; ++i)
    partial[warp][row + i % 4 / 2 * 8][2 * part + i % 2 + i / 4 * 8] = sums[i];
  __syncthreads();

  const int token = threadIdx.x / kTile, own = threadIdx.x % kTile;
  if (token >= call.tokens || own >= rows) return;
  float sum =
      product.bias ? static_cast<float>(static_cast<const T*>(product.bias)[first + own]) : 0;
  for (int i = 0; i < warps; ++i) sum += partial[i][token][own];
  const int64_t at = token * product.rows + first + own;
  if (product.is_float32) {
    static_cast<float*>(product.out)[at] = sum;
  } else {
    static_cast<T*>(product.out)[at] = sum;
  }
}

struct Project {
  const void* x;
  const Product* products;  // On the host.
  Dtype dtype;
  int count, tokens, columns;

  void run(int, cudaStream_t stream) const {
    if (count > kMaxProducts || tokens > kTile) throw std::runtime_error("too many operands");
    Products call{{}, x, tokens, columns};
    int blocks = 0;
    for (int i = 0; i < count; ++i) blocks += ceil_div((call.list[i] = products[i]).rows, kTile);
    // Few blocks need more warps each to keep enough loads in flight.
    const int warps = blocks <= 256 ? kMaxWarps : kMaxWarps / 2;
    with_type(dtype, [&](auto type) {
      launch_early(multiply<decltype(type)>, blocks, warps * kWarp, 0, stream, call, kAnyShared);
    });
  }
};

// Fails if this GPU or its driver cannot load the library's kernels.
struct Probe {
  int arch;

  void run(int, cudaStream_t) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, multiply<half>));
    arch = attributes.binaryVersion;
  }
};

}  // namespace

MOEKIT_EXPORT(project, Project, x, products, dtype, count, tokens, columns)
MOEKIT_EXPORT(probe, Probe, arch)

}  // namespace moekit::gpu_decoder
