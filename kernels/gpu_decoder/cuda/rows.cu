// What happens to each token by itself: norms, the rotary embedding and routing.
#include "kernels/gpu_decoder/cuda/common.cuh"

namespace moekit::gpu_decoder {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kQuadsPerThread = 2;
constexpr int kHeadsPerBlock = 4;

// stream += multiplier * (first + second), where either may be null, and then out = norm(stream).
struct AddNorm {
  float* stream;
  const void *first, *second, *weight;
  void* out;
  Dtype dtype;
  int tokens, hidden;
  float multiplier, epsilon, weight_offset;

  void run(int, cudaStream_t queue) const;
};

template <typename T>
__device__ float4 load_4(const void* values, int64_t quad) {
  const uint2 bits = values ? static_cast<const uint2*>(values)[quad] : uint2{};
  const float2 low = unpack<T>(bits.x), high = unpack<T>(bits.y);
  return {low.x, low.y, high.x, high.y};
}

template <typename T>
__global__ __launch_bounds__(kMaxThreads) void add_norm(AddNorm call) {
  __shared__ float partial[kWarp];
  const int quads = call.hidden / 4, lane = threadIdx.x % kWarp;
  const int64_t row = int64_t{blockIdx.x} * quads;
  float4 weights[kQuadsPerThread], values[kQuadsPerThread];
#pragma unroll
  for (int i = 0; i < kQuadsPerThread; ++i) {
    const int quad = threadIdx.x + i * blockDim.x;
    if (quad < quads) weights[i] = load_4<T>(call.weight, quad);
  }
  wait_for_inputs();

  float4* stream = reinterpret_cast<float4*>(call.stream) + row;
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kQuadsPerThread; ++i) {
    const int quad = threadIdx.x + i * blockDim.x;
    if (quad >= quads) break;
    const float4 a = load_4<T>(call.first, row + quad), b = load_4<T>(call.second, row + quad);
    const float4 old = stream[quad];
    const float m = call.multiplier;
    const float4 x{old.x + m * (a.x + b.x), old.y + m * (a.y + b.y), old.z + m * (a.z + b.z),
                   old.w + m * (a.w + b.w)};
    stream[quad] = values[i] = x;
    squares += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
  }
  squares = lane_sum(squares);
  if (lane == 0) partial[threadIdx.x / kWarp] = squares;
  __syncthreads();
  squares = lane_sum(lane < blockDim.x / kWarp ? partial[lane] : 0);
  const float factor = rsqrtf(squares / call.hidden + call.epsilon), offset = call.weight_offset;
#pragma unroll
  for (int i = 0; i < kQuadsPerThread; ++i) {
    const int quad = threadIdx.x + i * blockDim.x;
    if (quad >= quads) break;
    const float4 x = values[i], w = weights[i];
    static_cast<uint2*>(call.out)[row + quad] = {
        pack<T>(x.x * factor * (w.x + offset), x.y * factor * (w.y + offset)),
        pack<T>(x.z * factor * (w.z + offset), x.w * factor * (w.w + offset))};
  }
}

void AddNorm::run(int, cudaStream_t queue) const {
  if (hidden % 4 || hidden > 4 * kQuadsPerThread * kMaxThreads) {
    throw std::runtime_error("the hidden size is not supported");
  }
  const int threads = ceil_div(hidden, 4 * kQuadsPerThread * kWarp) * kWarp;
  with_type(dtype, [&](auto type) {
    launch_early(add_norm<decltype(type)>, tokens, threads, 0, queue, *this, kAnyShared);
  });
}

// Normalises, clips and rotates the projections, which are [batch * tokens, heads * size]. Keys and
// values go to [batch, kv_heads, capacity, size] from position `*length` on, or from 0 without one.
struct PlaceHeads {
  const void *q, *k, *v, *q_weight, *k_weight;
  const float *cos, *sin;
  const int64_t* length;
  void *queries, *keys, *values;
  Dtype dtype;
  int batch, tokens, heads, kv_heads, size, capacity;
  int q_stride;  // A gated head's query is followed by its gate.
  int q_norm_size, k_norm_size, rotary_size, is_interleaved, angles;
  float q_epsilon, k_epsilon, q_offset, k_offset, clip;

  void run(int, cudaStream_t stream) const;
};

// A warp takes one head of one token.
template <typename T>
__global__ __launch_bounds__(kHeadsPerBlock* kWarp) void place_heads(PlaceHeads call) {
  wait_for_inputs();
  const int all_heads = call.heads + 2 * call.kv_heads, size = call.size;
  const int blocks = ceil_div(all_heads, kHeadsPerBlock), lane = threadIdx.x % kWarp;
  const int64_t token = blockIdx.x / blocks;
  int head = blockIdx.x % blocks * kHeadsPerBlock + threadIdx.x / kWarp;
  if (head >= all_heads) return;
  const bool is_q = head < call.heads, is_v = head >= call.heads + call.kv_heads;
  head -= is_q ? 0 : is_v ? call.heads + call.kv_heads : call.heads;

  const int stride = is_q ? call.q_stride : size;
  const T* row = static_cast<const T*>(is_q ? call.q : is_v ? call.v : call.k);
  row += token * (is_q ? call.heads : call.kv_heads) * stride;
  const T* x = row + head * stride;
  T* out = static_cast<T*>(call.queries) + (token * call.heads + head) * size;
  if (!is_q) {
    const int sequence = blockIdx.x / blocks / call.tokens;
    const int64_t position = token - sequence * call.tokens + (call.length ? *call.length : 0);
    out = static_cast<T*>(is_v ? call.values : call.keys);
    out += ((int64_t{sequence} * call.kv_heads + head) * call.capacity + position) * size;
  }

  const int norm_size = is_q ? call.q_norm_size : is_v ? 0 : call.k_norm_size;
  const bool covers_all = norm_size > size;
  const T* weight = static_cast<const T*>(is_q ? call.q_weight : call.k_weight);
  weight += covers_all ? head * size : 0;
  float squares = 0;
#pragma unroll 4
  for (int i = lane; i < norm_size; i += kWarp) {
    const float value = (covers_all ? row : x)[i];
    squares += value * value;
  }
  const float epsilon = is_q ? call.q_epsilon : call.k_epsilon;
  const float factor = rsqrtf(lane_sum(squares) / max(norm_size, 1) + epsilon);
  const auto read = [&](int i) {
    float value = x[i];
    if (norm_size)
      value *= factor * (static_cast<float>(weight[i]) + (is_q ? call.q_offset : call.k_offset));
    return fabsf(value) > call.clip ? copysignf(call.clip, value) : value;
  };

  const int half = is_v ? 0 : call.rotary_size / 2;
#pragma unroll 2
  for (int i = lane; i < half; i += kWarp) {
    const float cos = call.cos[token * call.angles + i], sin = call.sin[token * call.angles + i];
    const float a = read(call.is_interleaved ? 2 * i : i);
    const float b = read(call.is_interleaved ? 2 * i + 1 : half + i);
    out[i] = a * cos - b * sin;
    out[half + i] = b * cos + a * sin;
  }
#pragma unroll 4
  for (int i = 2 * half + lane; i < size; i += kWarp) out[i] = read(i);
}

void PlaceHeads::run(int, cudaStream_t stream) const {
  const int64_t blocks = int64_t{batch} * tokens * ceil_div(heads + 2 * kv_heads, kHeadsPerBlock);
  with_type(dtype, [&](auto type) {
    launch_early(place_heads<decltype(type)>, blocks, kHeadsPerBlock * kWarp, 0, stream, *this,
                 kAnyShared);
  });
}

// `Router` in decoder/description.py says what the settings mean.
struct Route {
  const float *logits, *selection_bias;
  int64_t* ids;
  float* weights;
  int tokens, experts, top_k, uses_sigmoid, normalizes, groups, kept_groups;
  float scale;

  void run(int, cudaStream_t stream) const;
};

// Marks a choice as made. As a key, it is below every float, NaN included.
constexpr int kTaken = INT32_MIN;

// Integers in the order of the floats.
__device__ int key_of(float value) {
  const int bits = __float_as_int(value);
  return bits < 0 ? max(bits ^ INT32_MAX, kTaken + 1) : bits;
}

// Takes the largest key; the first, if several tie. A lane touches only the keys that it owns.
__device__ int take_largest(int* keys, int count) {
  int best = kTaken, index = count;
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += kWarp) {
    if (keys[i] > best) best = keys[i], index = i;
  }
  const int largest = __reduce_max_sync(kAllLanes, best);
  index = __reduce_min_sync(kAllLanes, best == largest ? index : count);
  if (index % kWarp == threadIdx.x) keys[index] = kTaken;
  return index;
}

// A warp takes one token.
__global__ __launch_bounds__(kWarp) void route(Route call) {
  extern __shared__ float scores[];
  const int experts = call.experts, lane = threadIdx.x;
  int *keys = reinterpret_cast<int*>(scores + experts), *group_keys = keys + experts;
  const auto bias = [&](int i) { return call.selection_bias ? call.selection_bias[i] : 0.0f; };
  wait_for_inputs();

  float largest = -INFINITY, total = 0;
#pragma unroll 4
  for (int i = lane; i < experts; i += kWarp) {
    largest = fmaxf(largest, scores[i] = call.logits[int64_t{blockIdx.x} * experts + i]);
  }
  largest = lane_max(largest);
#pragma unroll 4
  for (int i = lane; i < experts; i += kWarp) {
    const float logit = scores[i];
    const float score = call.uses_sigmoid ? 1 / (1 + __expf(-logit)) : __expf(logit - largest);
    // Softmax keeps the order of the logits, which tell apart even those whose scores are zero.
    keys[i] = key_of((call.uses_sigmoid ? score : logit) + bias(i));
    total += scores[i] = score;
  }
  __syncwarp();

  if (call.kept_groups < call.groups) {
    const int size = experts / call.groups;
    for (int group = lane; group < call.groups; group += kWarp) {
      float best = -INFINITY, second = -INFINITY;
      for (int i = group * size; i < (group + 1) * size; ++i) {
        second = fmaxf(second, fminf(best, scores[i] + bias(i)));
        best = fmaxf(best, scores[i] + bias(i));
      }
      group_keys[group] = key_of(best + second);
    }
    for (int i = 0; i < call.kept_groups; ++i) take_largest(group_keys, call.groups);
    __syncwarp();
    for (int i = lane; i < experts; i += kWarp) {
      if (group_keys[i / size] != kTaken) keys[i] = key_of(-INFINITY);
    }
  }

  int id = 0;
  for (int k = 0; k < call.top_k; ++k) {
    const int taken = take_largest(keys, experts);
    if (k == lane) id = taken;
  }
  const float score = lane < call.top_k ? scores[id] : 0;
  total = call.normalizes ? lane_sum(score) + 1e-20f : call.uses_sigmoid ? 1 : lane_sum(total);
  if (lane >= call.top_k) return;
  call.ids[int64_t{blockIdx.x} * call.top_k + lane] = id;
  call.weights[int64_t{blockIdx.x} * call.top_k + lane] = score / total * call.scale;
}

void Route::run(int, cudaStream_t stream) const {
  if (top_k > kWarp || top_k > experts) throw std::runtime_error("top_k is too large");
  launch_early(route, tokens, kWarp, (2 * experts + groups) * sizeof(float), stream, *this,
               kAnyShared);
}

}  // namespace

MOEKIT_EXPORT(add_norm, AddNorm, stream, first, second, weight, out, dtype, tokens, hidden,
              multiplier, epsilon, weight_offset)
MOEKIT_EXPORT(place_heads, PlaceHeads, q, k, v, q_weight, k_weight, cos, sin, length, queries, keys,
              values, dtype, batch, tokens, heads, kv_heads, size, capacity, q_stride, q_norm_size,
              k_norm_size, rotary_size, is_interleaved, angles, q_epsilon, k_epsilon, q_offset,
              k_offset, clip)
MOEKIT_EXPORT(route, Route, logits, selection_bias, ids, weights, tokens, experts, top_k,
              uses_sigmoid, normalizes, groups, kept_groups, scale)

}  // namespace moekit::gpu_decoder
