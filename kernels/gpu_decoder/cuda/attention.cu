// One new token's attention. The context's length is read from device memory, so a launch that a
// graph has recorded stays right as the context grows. Blocks share out the keys, and a second
// kernel merges their sums in a fixed order.
#include "kernels/base/cuda/ptx/mma.cuh"
#include "kernels/gpu_decoder/cuda/common.cuh"

namespace moekit::gpu_decoder {
namespace {

constexpr int kWarps = 8;
constexpr int kHeads = 8;  // Of a block. They share one key head.
constexpr int kKeys = 16;  // What a warp takes at once.
constexpr int kMaxSize = 128;
constexpr float kLog2E = 1.4426950408889634f;

struct Attend {
  const void* queries;        // [batch, heads, size]
  const void *keys, *values;  // [batch, kv_heads, capacity, size]
  const void* sinks;          // [heads], or null
  const int64_t* length;      // The new token's position.
  const uint8_t* mask;        // [batch, capacity]
  float* partial;  // [batch, heads, splits, size + 2]: sums, the largest score, the total weight
  void* out;       // [batch, heads, size]
  Dtype dtype;
  int batch, heads, kv_heads, size, capacity, window, splits;
  float scale;

  void run(int, cudaStream_t stream) const;
};

// The keys in sight, in chunks. A short context leaves some of the splits without one.
struct Span {
  int begin, end, chunk, splits;

  __device__ explicit Span(const Attend& call) {
    end = *call.length + 1;
    begin = call.window ? max(end - call.window, 0) : 0;
    chunk = ceil_div(end - begin, call.splits * kWarps * kKeys) * kWarps * kKeys;
    splits = ceil_div(end - begin, chunk);
  }
};

// Subtracting this from scores never gives NaN, even if all of them are masked.
__device__ float or_zero(float largest) { return largest == -INFINITY ? 0 : largest; }

// The heads are the rows of the tensor core's products. Keys and values reach it straight from
// 16-byte loads, which permutes their columns; queries and sums follow the same permutations.
template <typename T, int kSize>
__global__ __launch_bounds__(kWarps* kWarp) void attend_chunk(Attend call) {
  __shared__ float warp_sums[kWarps][kHeads][kSize + 1];
  __shared__ float warp_largest[kWarps][kHeads], warp_total[kWarps][kHeads];
  const int group = call.heads / call.kv_heads, tiles = ceil_div(group, kHeads), size = call.size;
  const int split = blockIdx.x % call.splits, tile = blockIdx.x / call.splits % tiles;
  const int64_t pair = blockIdx.x / call.splits / tiles;  // A sequence and one of its key heads.
  const int64_t first_head = pair * group + tile * kHeads;
  const int heads = min(kHeads, group - tile * kHeads);
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, row = lane / 4, part = lane % 4;
  const T* keys = static_cast<const T*>(call.keys) + pair * call.capacity * size;
  const T* values = static_cast<const T*>(call.values) + pair * call.capacity * size;
  const uint8_t* mask = call.mask + int64_t{static_cast<int>(pair) / call.kv_heads} * call.capacity;
  wait_for_inputs();

  uint4 q[kSize / 32];
#pragma unroll
  for (int i = 0; i < kSize / 32; ++i) {
    const int column = 32 * i + 8 * part;
    q[i] = load_8(static_cast<const T*>(call.queries) + (first_head + row) * size + column,
                  row < heads && column < size);
  }
  const Span span(call);
  if (split >= span.splits) return;
  const int begin = span.begin + split * span.chunk, end = min(begin + span.chunk, span.end);

  float sums[kSize / 64][4][4] = {}, largest = -INFINITY, total = 0;
  for (int first = begin + warp * kKeys; first < end; first += kWarps * kKeys) {
    uint4 k[2][kSize / 32], v[4][kSize / 64];
    bool is_seen[4];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int64_t key = first + row + 8 * j;
#pragma unroll
      for (int i = 0; i < kSize / 32; ++i) {
        const int column = 32 * i + 8 * part;
        k[j][i] = load_8(keys + key * size + column, key < end && column < size);
      }
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int64_t key = first + 2 * part + j % 2 + j / 2 * 8;
      is_seen[j] = key < end && mask[key];
#pragma unroll
      for (int i = 0; i < kSize / 64; ++i) {
        const int column = 64 * i + 8 * row;
        v[j][i] = load_8(values + key * size + column, key < end && column < size);
      }
    }

    float dots[8] = {}, p[4];
#pragma unroll
    for (int i = 0; i < kSize / 32; ++i) {
      ptx::mma_16<T>(dots, {q[i].x, 0, q[i].y, 0}, {k[0][i].x, k[0][i].y, k[1][i].x, k[1][i].y});
      ptx::mma_16<T>(dots, {q[i].z, 0, q[i].w, 0}, {k[0][i].z, k[0][i].w, k[1][i].z, k[1][i].w});
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      p[j] = is_seen[j] ? dots[j % 2 + j / 2 * 4] * call.scale * kLog2E : -INFINITY;
    }
    const float previous = largest;
    largest = fmaxf(largest, lane_max<4>(fmaxf(fmaxf(p[0], p[1]), fmaxf(p[2], p[3]))));
    const float decay = fast_exp2(previous - or_zero(largest));
    total *= decay;
#pragma unroll
    for (float& weight : p) total += weight = fast_exp2(weight - or_zero(largest));

    const uint32_t weights[4] = {pack<T>(p[0], p[1]), 0, pack<T>(p[2], p[3]), 0};
#pragma unroll
    for (int i = 0; i < kSize / 64; ++i) {
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        // Two keys' values in the even or the odd column of this word.
        const auto across = [&](int j, int bytes) {
          return __byte_perm((&v[j][i].x)[word], (&v[j + 1][i].x)[word], bytes);
        };
        float (&own)[4] = sums[i][word];
        float d[8] = {own[0] * decay, own[1] * decay, 0, 0, own[2] * decay, own[3] * decay, 0, 0};
        ptx::mma_16<T>(
            d, weights,
            {across(0, 0x5410), across(2, 0x5410), across(0, 0x7632), across(2, 0x7632)});
        own[0] = d[0], own[1] = d[1], own[2] = d[4], own[3] = d[5];
      }
    }
  }

#pragma unroll
  for (int n = 0; n < kSize / 4; ++n) {
    const int i = n / 16, word = n / 4 % 4, j = n % 4;
    warp_sums[warp][row][64 * i + 8 * (2 * part + j % 2) + 2 * word + j / 2] = sums[i][word][j];
  }
  total = lane_sum<4>(total);
  if (part == 0) warp_largest[warp][row] = largest, warp_total[warp][row] = total;
  __syncthreads();

  static_assert(kWarps == kHeads, "each warp now sums up one head");
  if (warp >= heads) return;
  const float own = warp_largest[lane % kWarps][warp];
  largest = lane_max<kWarps>(own);
  const float factor = fast_exp2(own - or_zero(largest));
  total = lane_sum<kWarps>(factor * warp_total[lane % kWarps][warp]);
  float* partial = call.partial + ((first_head + warp) * call.splits + split) * (size + 2);
#pragma unroll
  for (int start = 0; start < kSize; start += kWarp) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      sum += __shfl_sync(kAllLanes, factor, i) * warp_sums[i][warp][start + lane];
    }
    if (start + lane < size) partial[start + lane] = sum;
  }
  if (lane == 0) partial[size] = largest, partial[size + 1] = total;
}

// A block takes one head, and a thread one column. Each lane holds the weight of one split.
template <typename T>
__global__ __launch_bounds__(kMaxSize) void merge(Attend call) {
  const int size = call.size, lane = threadIdx.x % kWarp, column = threadIdx.x;
  const float* partial = call.partial + int64_t{blockIdx.x} * call.splits * (size + 2);
  const T* sinks = static_cast<const T*>(call.sinks);
  const float sink =
      sinks ? static_cast<float>(sinks[blockIdx.x % call.heads]) * kLog2E : -INFINITY;
  wait_for_inputs();

  const int splits = Span(call).splits;
  float sums[kWarp];
#pragma unroll
  for (int i = 0; i < kWarp; ++i) {
    sums[i] = i < splits && column < size ? partial[i * (size + 2) + column] : 0;
  }
  const float own = lane < splits ? partial[lane * (size + 2) + size] : -INFINITY;
  const float own_total = lane < splits ? partial[lane * (size + 2) + size + 1] : 0;
  const float largest = or_zero(fmaxf(lane_max(own), sink)), factor = fast_exp2(own - largest);
  const float total = lane_sum(factor * own_total) + fast_exp2(sink - largest);
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kWarp; ++i) sum += __shfl_sync(kAllLanes, factor, i) * sums[i];
  if (column < size) {
    static_cast<T*>(call.out)[int64_t{blockIdx.x} * size + column] = total == 0 ? 0 : sum / total;
  }
}

void Attend::run(int, cudaStream_t stream) const {
  if (size % 8 || size > kMaxSize || splits > kWarp) throw std::runtime_error("unsupported sizes");
  const int64_t blocks = int64_t{batch} * kv_heads * ceil_div(heads / kv_heads, kHeads) * splits;
  with_type(dtype, [&](auto type) {
    using T = decltype(type);
    launch_early(size <= 64 ? attend_chunk<T, 64> : attend_chunk<T, kMaxSize>, blocks,
                 kWarps * kWarp, 0, stream, *this, kAnyShared);
    launch_early(merge<T>, int64_t{batch} * heads, kMaxSize, 0, stream, *this, kAnyShared);
  });
}

}  // namespace

MOEKIT_EXPORT(attend, Attend, queries, keys, values, sinks, length, mask, partial, out, dtype,
              batch, heads, kv_heads, size, capacity, window, splits, scale)

}  // namespace moekit::gpu_decoder
