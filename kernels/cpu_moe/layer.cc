#include "kernels/cpu_moe/layer.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>

#include "kernels/cpu_moe/unpack.h"

namespace moekit::cpu_moe {
namespace {

enum Projection { kGate, kUp, kDown };
constexpr const char* kProjectionNames[] = {"gate", "up", "down"};

// Which row of which projection a row of a strip is.
struct Origin {
  Projection projection;
  int64_t row;
  bool is_padding;
};

struct StripAt {
  const LayerSpec& spec;
  const Matrix& matrix;
  bool is_down;
  int index;
  uint8_t* data;

  Origin origin(int row) const {
    if (is_down) return {kDown, index * kStripRows + row, index * kStripRows + row >= spec.hidden};
    const int source = index * kGateRows + row % kGateRows;
    return {row < kGateRows ? kGate : kUp, source, source >= spec.intermediate};
  }
};

const LayerSpec& checked(const LayerSpec& spec) {
  if (spec.experts < 1) throw std::invalid_argument("num_experts must be positive");
  for (int size : {spec.hidden, spec.intermediate}) {
    if (size < 1 || size > kMaxDepth) {
      throw std::invalid_argument("the sides of gate, up and down must be from 1 to " +
                                  std::to_string(kMaxDepth) + ", got " + std::to_string(size));
    }
    if (spec.format == Format::kGroup4 && size % kGroupSize) {
      throw std::invalid_argument("group4 needs sides that are multiples of 32");
    }
  }
  return spec;
}

int gate_up_strips(int intermediate) { return divide_up(intermediate, kGateRows); }
int down_strips(int hidden) { return divide_up(hidden, kStripRows); }

}  // namespace

size_t gate_up_bytes(Format format, int hidden, int intermediate) {
  return gate_up_strips(intermediate) * strip_bytes(format, depth_of(hidden));
}

size_t down_bytes(Format format, int hidden, int intermediate) {
  return down_strips(hidden) * strip_bytes(format, depth_of(intermediate));
}

Layer::Layer(const LayerSpec& spec, const Path& path, std::shared_ptr<Pool> pool,
             uint8_t* borrowed_gate_up, uint8_t* borrowed_down)
    : spec(checked(spec)),
      path(path),
      pool(pool),
      gate_up(spec.format, spec.experts, gate_up_strips(spec.intermediate), spec.hidden, *pool,
              borrowed_gate_up),
      down(spec.format, spec.experts, down_strips(spec.hidden), spec.intermediate, *pool,
           borrowed_down) {}

template <typename Visit>
void Layer::for_each_strip(int expert, size_t work_bytes, Visit&& visit) const {
  if (expert < 0 || expert >= spec.experts) {
    throw std::invalid_argument("expert must be from 0 to " + std::to_string(spec.experts - 1) +
                                ", got " + std::to_string(expert));
  }
  work_bytes = round_up(work_bytes, kLineBytes);
  Pool::Lease lease(*pool);
  uint8_t* work = lease.scratch(work_bytes * lease.threads());
  lease.for_each(gate_up.strips + down.strips, [&](int task, int seat) {
    const bool is_down = task >= gate_up.strips;
    const Matrix& matrix = is_down ? down : gate_up;
    const int index = is_down ? task - gate_up.strips : task;
    visit(StripAt{spec, matrix, is_down, index, matrix.strip(expert, index)},
          work + seat * work_bytes);
  });
}

// `pack` returns the strip's first row that is not finite, or -1.
template <typename Source, typename Pack>
void Layer::pack_strips(int expert, const Source (&sources)[3], size_t work_bytes, Pack&& pack) {
  std::atomic<int> spoilt{-1};
  for_each_strip(expert, work_bytes, [&](const StripAt& strip, uint8_t* work) {
    const int row = pack(strip, sources, work);
    if (row >= 0) spoilt = strip.origin(row).projection;
  });
  if (spoilt >= 0) {
    throw std::invalid_argument(std::string(kProjectionNames[spoilt]) + " of expert " +
                                std::to_string(expert) + " has a weight that is not finite");
  }
}

void Layer::pack(int expert, FloatMatrix gate, FloatMatrix up, FloatMatrix down) {
  if (!kernels().pack) throw std::invalid_argument("group4 takes codes and scales, not floats");
  const size_t work_bytes = pack_work_bytes(std::max(gate_up.depth, this->down.depth));
  auto pack_strip = [&](const StripAt& strip, const FloatMatrix* sources, uint8_t* work) {
    Row rows[kStripRows];
    for (int i = 0; i < kStripRows; ++i) {
      const Origin origin = strip.origin(i);
      const FloatMatrix& source = sources[origin.projection];
      const auto* data = static_cast<const uint8_t*>(source.data);
      rows[i].dtype = source.dtype;
      rows[i].data =
          origin.is_padding ? nullptr : data + origin.row * source.stride * size_of(source.dtype);
    }
    return kernels().pack(rows, strip.matrix.columns, work, strip.data);
  };
  pack_strips<FloatMatrix>(expert, {gate, up, down}, work_bytes, pack_strip);
}

void Layer::pack(int expert, Group4Matrix gate, Group4Matrix up, Group4Matrix down) {
  if (spec.format != Format::kGroup4) throw std::invalid_argument("only group4 takes codes");
  auto pack_strip = [&](const StripAt& strip, const Group4Matrix* sources, uint8_t*) {
    for (int i = 0; i < kStripRows; ++i) {
      const Origin origin = strip.origin(i);
      if (!pack_group4_row(sources[origin.projection], origin.row, strip.matrix.columns,
                           spec.code.scale_type, strip.data, i)) {
        return i;
      }
    }
    return -1;
  };
  pack_strips<Group4Matrix>(expert, {gate, up, down}, 0, pack_strip);
}

void Layer::unpack(int expert, float* gate, float* up, float* down) const {
  float* const targets[] = {gate, up, down};
  const size_t work_bytes = std::max(gate_up.depth, this->down.depth) * sizeof(float);
  for_each_strip(expert, work_bytes, [&](const StripAt& strip, uint8_t* work) {
    const int columns = strip.matrix.columns;
    for (int i = 0; i < kStripRows; ++i) {
      const Origin origin = strip.origin(i);
      if (origin.is_padding) continue;
      float* row = reinterpret_cast<float*>(work);
      unpack_row(spec.format, spec.code, strip.data, strip.matrix.depth, i, row);
      std::copy_n(row, columns, targets[origin.projection] + origin.row * columns);
    }
  });
}

void Layer::set_biases(const float* gate, const float* up, const float* down) {
  const float* const sources[] = {gate, up, down};
  for (Matrix* matrix : {&gate_up, &this->down}) {
    const bool is_down = matrix != &gate_up;
    matrix->bias.clear();
    if (is_down ? !down : !gate && !up) continue;
    matrix->bias.reserve(size_t(spec.experts) * matrix->strips * kStripRows);
    const int64_t size = is_down ? spec.hidden : spec.intermediate;
    for (int expert = 0; expert < spec.experts; ++expert) {
      for (int i = 0; i < matrix->strips * kStripRows; ++i) {
        const StripAt strip{spec, *matrix, is_down, i / kStripRows, nullptr};
        const Origin origin = strip.origin(i % kStripRows);
        const float* source = origin.is_padding ? nullptr : sources[origin.projection];
        matrix->bias.push_back(source ? source[expert * size + origin.row] : 0);
      }
    }
  }
}

void Layer::export_expert(int expert, uint8_t* gate_up, uint8_t* down) const {
  for_each_strip(expert, 0, [&](const StripAt& strip, uint8_t*) {
    const size_t bytes = strip.matrix.strip_bytes;
    if (uint8_t* target = strip.is_down ? down : gate_up) {
      std::memcpy(target + strip.index * bytes, strip.data, bytes);
    }
  });
}

void Layer::import_expert(int expert, const uint8_t* gate_up, const uint8_t* down) {
  for_each_strip(expert, 0, [&](const StripAt& strip, uint8_t*) {
    const size_t bytes = strip.matrix.strip_bytes;
    std::memcpy(strip.data, (strip.is_down ? down : gate_up) + strip.index * bytes, bytes);
  });
}

size_t Layer::nbytes() const {
  return spec.experts * (gate_up.expert_bytes() + down.expert_bytes()) +
         (gate_up.bias.size() + down.bias.size()) * sizeof(float);
}

}  // namespace moekit::cpu_moe
