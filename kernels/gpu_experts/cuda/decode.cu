// The layer for a token or two, as two launches of one kernel, with no sort and no other pass.
//
// A team of warps has one strip of one slot. It asks for its first weights, helps to round the
// input while they come, and splits the steps among its lanes. For gate and up, a block's teams
// have neighbouring strips and share a record. For down they have the same strip of each of a
// token's slots, and the block sums them. Instructions limit both more than memory does, so there
// is about one block for each multiprocessor, and no record is made more often than that.
//
// For down, a block may take half a strip, so that there are blocks enough for the whole GPU. The
// two halves of a warp then work on different steps. Each gives the mma four columns of its own
// step's token, and keeps the sums of its rows with those.

#include "kernels/gpu_experts/cuda/gate.cuh"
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
  Dtype input_dtype, weights_dtype, output_dtype;
  Activation activation;
  int id_bytes, tokens, top_k, experts, stride, teams, team_warps, splits;
  float scale, gate_limit, up_limit, up_offset, gate_cap, up_cap;

  void run(int, cudaStream_t stream) const;
};

struct Decode : DecodeCall {
  Strips m;
  Gate gate;
};

template <typename F>
__global__ void __maxnreg__(128) decode_kernel(const Decode p) {
  // The steps that a lane has in flight.
  constexpr int kAhead = F::kHasExtras || F::kLoads == 4 ? 3 : 4;
  extern __shared__ uint4 shared[];
  __shared__ Codebook book;
  __shared__ float partial[kMaxWarps][kWarp];
  const Strips& m = p.m;
  const bool is_down = p.weights != nullptr;
  const int lane = threadIdx.x % kWarp, part = lane % 4;
  const int member = uniform(threadIdx.y), team_warp = uniform(threadIdx.x / kWarp);
  const int warp = member * p.team_warps + team_warp;
  const Team team = is_down ? Team{int(threadIdx.x), int(blockDim.x)}
                            : Team{warp * kWarp + lane, int(blockDim.x * blockDim.y)};
  const int token_index = blockIdx.z,
            slot = token_index * p.top_k + (is_down ? member : blockIdx.y);
  const bool is_split = p.splits == 2;
  const int strip = is_down ? blockIdx.x >> is_split : blockIdx.x * p.teams + member;
  const int rows = kStripRows >> is_split, first_row = (blockIdx.x & is_split) * rows;
  const int quad = (first_row + (lane & (rows - 1))) / kQuadRows;
  const int first_step = team_warp << is_split, own_step = lane >= rows;
  const int stride = p.team_warps << is_split;
  InputRow row{p.input + (is_down ? slot * p.stride : token_index * m.columns), m.columns,
               p.input_dtype};

  if constexpr (F::kRounding == Rounding::kRotated) copy_codebook(book);
  commit_copies();
  if (!is_down) wait_for_previous_kernel();
  allow_next_kernel();
  if (!is_down) row.start(team);
  const int id = uniform(Ids{p.expert_ids, p.id_bytes, p.experts}[slot]);
  const bool is_routed = id != p.experts, has_work = is_routed && strip < m.strips;
  const int expert = is_routed ? id : 0, steps = has_work ? m.steps : 0;
  if (!is_routed) row.columns = 0;

  const Cursor<F> cursor(m, expert, min(strip, m.strips - 1), quad, part);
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
  const bool is_first = first_step + own_step == 0;
  WeightStep<F> ahead[kAhead] = {};
#pragma unroll
  for (int i = 0; i < kAhead; ++i) load(ahead[i], first_step + own_step + i * stride);
  const float bias = has_work && is_first ? m.bias_of(expert, strip, own_row) : 0.0f;
  float row_scale = 1.0f;
  if constexpr (F::kRounding == Rounding::kRotated)
    row_scale = read<float>(cursor.strip + own_row * 4);
  const float factor = is_down ? Floats{p.weights, p.weights_dtype}[slot] : 1.0f;

  const int team_bytes = record_bytes<F>(m.depth) + work_bytes<F>(m.depth);
  uint8_t* record = reinterpret_cast<uint8_t*>(shared) + (is_down ? member * team_bytes : 0);
  if constexpr (F::kRounding == Rounding::kRotated) {
    wait_for_commits<0>();
    __syncthreads();
  }
  if (is_down) {
    wait_for_previous_kernel();
    row.start(team);
  }
  prepare<F>(row, m.depth, m.zero, book, team, record + record_bytes<F>(m.depth), record);
  __syncthreads();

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

  // Of a quad's lanes, this one has a column from the same half of the warp.
  const int holder = lane - part + lane / 8;
  typename F::Sum own_sum = 0;
#pragma unroll
  for (int i = 0; i < kQuadRows; ++i) {
    const auto value = __shfl_sync(kAllLanes, sums[2 * i], holder);
    if (part == i) own_sum = value;
  }
  float sum = own_sum;
  if constexpr (F::kRounding != Rounding::kGroups) {
    const RowTrailer trailer = read<RowTrailer>(scales);
    sum = row_scale * scaled(own_sum, {trailer.scale, is_first ? trailer.excess : 0});
  }
  partial[warp][lane] = has_work ? (sum + bias) * factor : 0.0f;
  __syncthreads();
  if ((is_down ? warp : team_warp) != 0) return;

  float total[1] = {};
#pragma unroll
  for (int i = 0; i < kMaxWarps; ++i) {
    if (i < p.team_warps * (is_down ? p.teams : 1)) total[0] += partial[warp + i][lane];
  }
  const float other[] = {__shfl_xor_sync(kAllLanes, total[0], kGateRows)};
  if (is_split) total[0] += other[0];
  if (!is_down) p.gate.apply(other, total);
  const bool is_gated = m.parts == 2;
  const int column = is_gated ? strip * kGateRows + lane - kGateRows : strip * kStripRows + own_row;
  if ((is_gated ? lane >= kGateRows : lane < rows) && column < m.rows) {
    Floats{p.output, p.output_dtype}.set(
        (is_down ? token_index * m.rows : slot * p.stride) + column, total[0]);
  }
}

void DecodeCall::run(int, cudaStream_t stream) const {
  if (teams * team_warps > kMaxWarps) throw std::runtime_error("a block has too many warps");
  const Strips m(matrix);
  const Gate gate{activation, {scale, gate_limit, up_limit, up_offset, gate_cap, up_cap}};
  const dim3 blocks =
      weights ? dim3(m.strips * splits, 1, tokens) : dim3(ceil_div(m.strips, teams), top_k, tokens);
  with_format(m.format, [&](auto tag) {
    using F = std::conditional_t<decltype(tag)::kByRows, Fp8, decltype(tag)>;
    const int team_bytes = record_bytes<F>(m.depth) + work_bytes<F>(m.depth);
    launch_early(decode_kernel<F>, blocks, dim3(team_warps * kWarp, teams),
                 (weights ? teams : 1) * team_bytes, stream, Decode{*this, m, gate},
                 kSharedPercent);
  });
}

}  // namespace

MOEKIT_EXPORT_EXPANDED(decode, DecodeCall, MOEKIT_MATRIX_FIELDS(matrix), input, expert_ids, weights,
                       output, input_dtype, weights_dtype, output_dtype, activation, id_bytes,
                       tokens, top_k, experts, stride, teams, team_warps, splits, scale, gate_limit,
                       up_limit, up_offset, gate_cap, up_cap)

}  // namespace moekit::gpu_experts
