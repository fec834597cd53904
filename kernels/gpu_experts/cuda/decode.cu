// The layer for a token or two, as two launches of one kernel, with no sort and no other pass.
//
// A team of warps has one strip of one slot. Each warp starts to copy its weights to a ring of its
// own, helps to round the input while they come, and multiplies its share of the steps. For gate
// and up, a block's teams have neighbouring strips and share a record. For down they have the same
// strip of each of a token's slots, and the block sums them. Instructions limit both more than
// memory does, so there is about one block for each multiprocessor, and no record is made more
// often than that.
//
// For down, a block may take half a strip, so that there are blocks enough for the whole GPU. The
// two halves of a warp then work on different steps. Each gives the mma four columns of its own
// step's token, and keeps the sums of its rows with those. That needs an even number of steps.

#include "kernels/gpu_experts/cuda/gate.cuh"
#include "kernels/gpu_experts/cuda/tokens.cuh"

namespace moekit::gpu_experts {
namespace {

constexpr int kMaxWarps = 16;
// As in _mma.py.
constexpr int kMaxStages = 6;

struct DecodeCall {
  Matrix matrix;
  const uint16_t* input;  // [tokens, columns] for gate and up, and [slots, stride] for down
  const void* expert_ids;
  void* weights;  // The routing weights for down. Null for gate and up.
  void* output;   // [slots, stride] for gate and up, and [tokens, rows] for down
  Dtype input_dtype, weights_dtype, output_dtype;
  Activation activation;
  int id_bytes, tokens, top_k, experts, stride, teams, team_warps, splits, stages;
  float scale, gate_limit, up_limit, up_offset, gate_cap, up_cap;

  void run(int, cudaStream_t stream) const;
};

struct Decode : DecodeCall {
  Strips m;
  Gate gate;
};

// The instruction takes only a constant.
template <int kLeast = 1, int kMost = kMaxStages>
__device__ __forceinline__ void wait_for_oldest_of(int commits) {
  if constexpr (kLeast == kMost) {
    wait_for_commits<kLeast - 1>();
  } else if (constexpr int kMiddle = (kLeast + kMost) / 2; commits <= kMiddle) {
    wait_for_oldest_of<kLeast, kMiddle>(commits);
  } else {
    wait_for_oldest_of<kMiddle + 1, kMost>(commits);
  }
}

// With this few registers, a block of down fits beside one of gate and up.
template <typename F>
__global__ void __maxnreg__(72) decode_kernel(const Decode p) {
  extern __shared__ __align__(128) uint8_t shared[];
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
  const auto quad_of = [&](int lane) { return (first_row + (lane & (rows - 1))) / kQuadRows; };
  const int quad = quad_of(lane);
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

  // Neighbouring lanes copy neighbouring bytes, so each copies for another.
  const int reader = F::kByRows ? lane : lane % kQuads * 4 + lane / kQuads;
  const int real_strip = min(strip, m.strips - 1);
  const Cursor<F> cursor(m, expert, real_strip, quad_of(reader), reader % 4);
  // In the end, the lane has this row of the strip.
  const int own_row = quad * kQuadRows + part;
  const bool is_first = first_step + own_step == 0;
  float row_scale = 1.0f;
  if constexpr (F::kRounding == Rounding::kRotated)
    row_scale = read<float>(cursor.strip + own_row * 4);

  const int ring_bytes = p.stages * kWarpStageBytes<F>;
  const uint8_t* ring = shared + warp * ring_bytes;
  const int head_place = F::kLoads * kPieceBytes + own_step * kHeadAndExtras<F>;
  const int head_byte = (lane & (rows - 1)) * (F::kByRows ? 1 : 16);
  const bool is_extra = F::kHasExtras && head_byte >= F::kHeadBytes;
  const Cursor<F> own_rows(m, expert, real_strip, quad, 0);
  const uint8_t* heads = pinned((is_extra ? own_rows.extras(m, 0) : own_rows.head(0)) +
                                (F::kByRows ? 0 : head_byte % 128));
  int next = first_step;
  const auto copy_next = [&](int stage) {
    if (next < steps) {
      const uint32_t start = ptx::shared_address(ring) + stage;
      const LaneAddress to(start + piece_place<F>(reader / 4, reader % 4));
      const uint32_t step = next + (reader >= rows), own = next + own_step;
#pragma unroll
      for (int i = 0; i < F::kLoads; ++i) {
        copy_once_if(cursor.has_piece(i), to, i * kPieceBytes, cursor.piece(step, i));
      }
      if constexpr (F::kByRows) {
        copy_4_if(part == 0, start + head_place + head_byte, heads + own / 2 * sizeof(float));
      } else if constexpr (F::kHeadBytes > 0) {
        const uint32_t offset =
            is_extra ? (own >> m.extras_shift) * m.extras_stride : own * F::kHeadBytes;
        copy_16_if(head_byte < kHeadAndExtras<F>, start + head_place + head_byte, heads + offset);
      }
    }
    commit_copies();
    next += stride;
  };
#pragma unroll 1
  for (int stage = 0; stage < ring_bytes; stage += kWarpStageBytes<F>) copy_next(stage);
  const float bias = has_work && is_first ? m.bias_of(expert, strip, own_row) : 0.0f;
  const float factor = is_down ? Floats{p.weights, p.weights_dtype}[slot] : 1.0f;

  uint8_t* record = shared + p.teams * p.team_warps * ring_bytes;
  if (is_down) record += member * (record_bytes<F>(m.depth) + work_bytes<F>(m.depth));
  if constexpr (F::kRounding == Rounding::kRotated) {
    // The codebook was copied before any stage.
    if (warp == 0) wait_for_oldest_of<2, kMaxStages + 1>(p.stages + 1);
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
  const uint8_t* pieces = ring + piece_place<F>(lane / 4, part);
  const uint8_t* head = ring + head_place + (F::kByRows ? head_byte - part : 0);
  const uint8_t* values = record + own_step * F::kValueBytes * kRunBytes + part * 16;
#pragma unroll 1
  for (int step = first_step, stage = 0; step < steps; step += stride) {
    wait_for_oldest_of(p.stages);
    __syncwarp();
    WeightStep<F> bytes;
#pragma unroll
    for (int i = 0; i < F::kLoads; ++i)
      bytes.pieces[i] = read<uint4>(pieces + stage + i * kPieceBytes);
    bytes.head = F::read_head(head + stage, head + stage + F::kHeadBytes, quad, part);
    TokenStep<F> token{};
#pragma unroll
    for (int run = 0; run < F::kValueBytes; ++run) {
      token.values[run] = read<uint4>(values + (step * F::kValueBytes + run) * kRunBytes);
    }
    if constexpr (F::kRounding == Rounding::kGroups)
      token.groups[0] = read<float4>(scales + (step + own_step) * 16);
    F::multiply(F::decode(bytes, m, book, quad), token, sums);
    __syncwarp();
    copy_next(stage);
    stage = stage + kWarpStageBytes<F> == ring_bytes ? 0 : stage + kWarpStageBytes<F>;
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
  if (stages > kMaxStages) throw std::runtime_error("a ring has too many stages");
  const Strips m(matrix);
  const Gate gate{activation, {scale, gate_limit, up_limit, up_offset, gate_cap, up_cap}};
  const dim3 blocks =
      weights ? dim3(m.strips * splits, 1, tokens) : dim3(ceil_div(m.strips, teams), top_k, tokens);
  with_format(m.format, [&](auto tag) {
    using F = std::conditional_t<decltype(tag)::kByRows, Fp8, decltype(tag)>;
    const int team_bytes = record_bytes<F>(m.depth) + work_bytes<F>(m.depth);
    const int ring_bytes = teams * team_warps * stages * kWarpStageBytes<F>;
    launch_early(decode_kernel<F>, blocks, dim3(team_warps * kWarp, teams),
                 ring_bytes + (weights ? teams : 1) * team_bytes, stream, Decode{*this, m, gate});
  });
}

}  // namespace

MOEKIT_EXPORT_EXPANDED(decode, DecodeCall, MOEKIT_MATRIX_FIELDS(matrix), input, expert_ids, weights,
                       output, input_dtype, weights_dtype, output_dtype, activation, id_bytes,
                       tokens, top_k, experts, stride, teams, team_warps, splits, stages, scale,
                       gate_limit, up_limit, up_offset, gate_cap, up_cap)

}  // namespace moekit::gpu_experts
