// The layer for a token or two, as two launches of one kernel, with no sort and no other pass.
//
// A block has some rows of one strip, and a team of warps for each of its slots: one slot for gate
// and up, and all of a token's for down. A team asks for its first weights, rounds its own copy of
// the input while they come, and splits the steps among its lanes.
//
// A block may take half a strip, so that there are blocks enough for the whole GPU. The two halves
// of a warp then work on different steps. Each gives the mma four columns of its own step's token,
// and keeps the sums of its rows with those.

#include "kernels/gpu_experts/cuda/gate.cuh"
#include "kernels/gpu_experts/cuda/launch.cuh"
#include "kernels/gpu_experts/cuda/tokens.cuh"

namespace moekit::gpu_experts {
namespace {

constexpr int kMaxWarps = 16;
// Loads in flight need their room in L1.
constexpr int kSharedPercent = 44;

struct DecodeCall {
  Matrix matrix;
  const uint16_t* input;  // [tokens, columns] for gate and up, and [slots, stride] for down
  const void* expert_ids;
  void* weights;  // The routing weights for down. Null for gate and up.
  void* output;   // [slots, stride] for gate and up, and [tokens, rows] for down
  // Gate and up bring the same expert's part of these bytes to L2.
  const uint8_t* next;
  int64_t next_bytes;
  Dtype input_dtype, weights_dtype, output_dtype;
  Activation activation;
  int id_bytes, tokens, top_k, experts, stride, team_warps, splits, knobs;
  float scale, gate_limit, up_limit, up_offset, gate_cap, up_cap;

  void run(int, cudaStream_t stream) const;
};

struct Decode : DecodeCall {
  Strips m;
  Gate gate;
};

template <typename F>
__global__ void __maxnreg__(80) decode_kernel(const Decode p) {
  // The steps that a lane has in flight.
  constexpr int kAhead = F::kHasExtras ? 1 : 2;
  extern __shared__ uint4 shared[];
  __shared__ Codebook book;
  __shared__ float partial[kMaxWarps][kWarp];
  const Strips& m = p.m;
  const bool is_down = p.weights != nullptr;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, part = lane % 4;
  const int member = warp / p.team_warps;
  const Team team{int(threadIdx.x) - member * p.team_warps * kWarp, p.team_warps * kWarp};
  const int blocks = m.strips * p.splits, unit = blockIdx.x / blocks, block = blockIdx.x % blocks;
  const int slot = is_down ? unit * p.top_k + member : unit;
  const bool is_split = p.splits == 2;
  const int strip = block >> is_split, rows = kStripRows >> is_split;
  const int first_row = (block & is_split) * rows, quad = (first_row + (lane & (rows - 1))) / 4;
  const int first_step = team.thread / kWarp << is_split, own_step = lane >= rows;
  const int stride = p.team_warps << is_split;
  InputRow row{p.input + (is_down ? slot * p.stride : slot / p.top_k * m.columns), m.columns,
               p.input_dtype};

  if constexpr (F::kRounding == Rounding::kRotated) copy_codebook(book);
  if (!is_down) {
    wait_for_previous_kernel();
    row.start(team);
  }
  allow_next_kernel();
  float factor = is_down ? Floats{p.weights, p.weights_dtype}[slot] : 1.0f;
  const int id = Ids{p.expert_ids, p.id_bytes, p.experts}[slot];
  const bool is_routed = id != p.experts;
  const int expert = is_routed ? id : 0, steps = is_routed ? m.steps : 0;
  if (!is_routed) row.columns = 0;

  const Cursor<F> cursor(m, expert, strip, quad, part);
  const auto load = [&](WeightStep<F>& to, int step) {
    if (step >= steps) return;
#pragma unroll
    for (int i = 0; i < F::kLoads; ++i) {
      to.pieces[i] = __ldcs(reinterpret_cast<const uint4*>(cursor.piece(step, i)));
    }
    to.head = F::read_head(cursor.head(step), cursor.extras(m, step), quad, part);
  };
  // In the end, the lane has this row of the strip.
  const int own_row = quad * kQuadRows + part;
  const float bias = is_routed && first_step + own_step == 0 ? m.bias_of(expert, strip, own_row) : 0;
  float row_scale = 1.0f;
  if constexpr (F::kRounding == Rounding::kRotated) row_scale = read<float>(cursor.strip + own_row * 4);
  WeightStep<F> ahead[kAhead] = {};
#pragma unroll
  for (int i = 0; i < kAhead; ++i) load(ahead[i], first_step + own_step + i * stride);
  if (is_routed && team.thread == 0 && p.knobs >> is_down & 1) {
    if constexpr (F::kByRows) {
      for (int first = first_row; first < first_row + rows; first += kGateRows) {
        const int count = min(kGateRows, m.rows - m.locate(strip, first).y);
        prefetch_range(m.data + m.row_index(expert, strip, first) * m.depth, count * m.depth);
      }
    } else {
      const int bytes = m.strip_bytes >> is_split;
      prefetch_range(cursor.strip + (block & is_split) * bytes, bytes);
    }
  }
  const auto prefetch_next = [&] {
    if (!is_routed || !p.next || threadIdx.x != 0) return;
    const int total = p.next_bytes, share = ceil_div(total / 16, blocks) * 16;
    const int bytes = min(share, total - block * share);
    if (bytes > 0) prefetch_range(p.next + expert * p.next_bytes + block * share, bytes);
  };
  if (p.knobs & 4) prefetch_next();

  const int team_bytes = record_bytes<F>(m.depth) + work_bytes<F>(m.depth);
  uint8_t* record = reinterpret_cast<uint8_t*>(shared) + member * team_bytes;
  if constexpr (F::kRounding == Rounding::kRotated) {
    ptx::wait_for_copies();
    __syncthreads();
  }
  if (is_down) {
    wait_for_previous_kernel();
    row.start(team);
  }
  prepare<F>(row, m.depth, book, team, record + record_bytes<F>(m.depth), record);
  __syncthreads();
  if (p.knobs & 8) prefetch_next();

  const uint8_t* scales = record + m.depth * F::kValueBytes;
  typename F::Sum sums[8] = {};
#pragma unroll 1
  for (int first = first_step; first < steps; first += kAhead * stride) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (first + i * stride >= steps) break;
      const int step = first + i * stride + own_step;
      TokenStep<F> token{};
      if (step < steps) {
#pragma unroll
        for (int run = 0; run < F::kValueBytes; ++run) {
          token.values[run] =
              read<uint4>(record + (step * F::kValueBytes + run) * kRunBytes + part * 16);
        }
        if constexpr (F::kRounding == Rounding::kGroups) {
          token.groups[0] = read<float4>(scales + step * 16);
        }
      }
      F::multiply(F::decode(ahead[i], m, book, quad), token, sums);
      load(ahead[i], step + kAhead * stride);
    }
  }
  if (p.knobs & 16) prefetch_next();

  // Of a quad's lanes, this one has a column from the same half of the warp.
  const int holder = lane - part + lane / 8;
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kQuadRows; ++i) {
    const float value = __shfl_sync(kAllLanes, sums[2 * i], holder);
    if (part == i) sum = value;
  }
  if constexpr (F::kRounding != Rounding::kGroups) sum *= row_scale * read<float>(scales);
  partial[warp][lane] = is_routed ? (sum + bias) * factor : 0.0f;
  __syncthreads();
  if (warp != 0) return;

  float total[1] = {};
#pragma unroll
  for (int i = 0; i < kMaxWarps; ++i) total[0] += i * kWarp < blockDim.x ? partial[i][lane] : 0.0f;
  const float other[] = {__shfl_xor_sync(kAllLanes, total[0], kGateRows)};
  if (is_split) total[0] += other[0];
  if (!is_down) p.gate.apply(other, total);
  const bool is_gated = m.parts == 2;
  const int column = is_gated ? strip * kGateRows + lane - kGateRows : strip * kStripRows + own_row;
  if ((is_gated ? lane >= kGateRows : lane < rows) && column < m.rows) {
    Floats{p.output, p.output_dtype}.set(unit * (is_down ? m.rows : p.stride) + column, total[0]);
  }
}

void DecodeCall::run(int, cudaStream_t stream) const {
  const Strips m(matrix);
  const Gate gate{activation, {scale, gate_limit, up_limit, up_offset, gate_cap, up_cap}};
  const int teams = weights ? top_k : 1, units = tokens * top_k / teams;
  with_format(m.format, [&](auto tag) {
    using F = std::conditional_t<decltype(tag)::kByRows, Fp8, decltype(tag)>;
    launch_early(decode_kernel<F>, int64_t{units} * m.strips * splits, teams * team_warps * kWarp,
                 teams * (record_bytes<F>(m.depth) + work_bytes<F>(m.depth)), stream,
                 Decode{*this, m, gate}, kSharedPercent);
  });
}

}  // namespace

MOEKIT_EXPORT_EXPANDED(decode, DecodeCall, MOEKIT_MATRIX_FIELDS(matrix), input, expert_ids, weights,
                       output, next, next_bytes, input_dtype, weights_dtype, output_dtype,
                       activation, id_bytes, tokens, top_k, experts, stride, team_warps, splits, knobs,
                       scale, gate_limit, up_limit, up_offset, gate_cap, up_cap)

}  // namespace moekit::gpu_experts
