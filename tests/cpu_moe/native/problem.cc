#include "tests/cpu_moe/native/problem.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <numeric>

#include "tests/cpu_moe/native/tolerances.h"
#include "tests/golden/golden_reader.h"

namespace moekit::testing {

using namespace cpu_moe;

namespace {

// One matrix of random codes, with scales that keep a product's size near its input's.
struct RandomGroups {
  const Format format;
  const int groups, words;
  const double size;
  Guarded codes, scales, extras;

  RandomGroups(Random& random, const MatrixSpec& spec)
      : format(spec.format),
        groups(spec.rows * spec.columns / kGroupSize),
        words(spec.rows * extra_words(format, spec.columns)),
        size(0.1 / std::sqrt(spec.columns)),
        codes(groups * kGroupSize / 2),
        scales(random.values(groups, format == Format::kGroup4Wide ? size / 8 : size),
               spec.code.scale_type),
        extras(random.values(words, format == Format::kGroup4K ? size / 32 : 8 * size),
               format == Format::kGroup4K ? Dtype::kFloat16 : spec.code.scale_type) {
    auto draw = [&](const Guarded& bytes, int count, int limit) {
      std::generate_n(bytes.data(), count, [&] { return random.below(limit); });
    };
    draw(codes, groups * kGroupSize / 2, 256);
    if (format == Format::kGroup4Zero) draw(extras, 2 * words, 17);
    if (format == Format::kGroup4K) draw(scales, 2 * groups, 64);
  }
  Group4Matrix matrix() const {
    return {codes.data(), scales.data<uint16_t>(), extras.data<uint16_t>()};
  }
};

// The slices of a tensor by source expert, in the order of the slots.
Values by_slot(const std::vector<float>& tensor, int sources, const std::vector<int64_t>& slots) {
  const size_t size = tensor.size() / sources;
  Values values;
  for (const int64_t source : slots) {
    values.insert(values.end(), tensor.begin() + source * size,
                  tensor.begin() + (source + 1) * size);
  }
  return values;
}

Values project(const Values& matrix, const double* input, int columns, const Values& bias,
               int slot) {
  Values output(matrix.size() / columns);
  for (size_t row = 0; row < output.size(); ++row) {
    const double start = bias.empty() ? 0 : bias[slot * output.size() + row];
    output[row] = std::inner_product(input, input + columns, &matrix[row * columns], start);
  }
  return output;
}

}  // namespace

GroupCode group_code(Format format, Dtype scale_type) {
  if (format == Format::kGroup4Wide) {
    return {{0, 255, 128, 24, 232, 48, 208, 72, 184, 88, 168, 104, 152, 120, 136, 144}, scale_type};
  }
  return {{0, 31, 16, 3, 29, 6, 26, 9, 23, 11, 21, 13, 19, 15, 17, 18}, scale_type};
}

Problem random_problem(Format format, Shape shape, uint32_t seed) {
  Random random(seed);
  const int step = has_groups(format) ? kGroupSize : 1;
  const int hidden = round_up(shape.hidden, step),
            intermediate = round_up(shape.intermediate, step);
  Problem p;
  p.seed = seed;
  p.spec = {format,
            shape.experts,
            hidden,
            intermediate,
            Activation(random.below(4)),
            group_code(format, random.among({Dtype::kFloat16, Dtype::kBfloat16}))};
  p.weight_type = kDtypes[random.below(3)];
  p.dtype = kDtypes[random.below(3)];
  for (int slot = 0; slot < shape.experts && !has_groups(format); ++slot) {
    auto draw = [&](int columns) {
      return random.values(hidden * intermediate, 1 / std::sqrt(columns));
    };
    p.experts.push_back({draw(hidden), draw(hidden), draw(intermediate)});
  }
  if (random.below(2)) p.gate_bias = random.values(shape.experts * intermediate, 0.5);
  if (random.below(2)) p.up_bias = random.values(shape.experts * intermediate, 0.5);
  if (random.below(2)) p.down_bias = random.values(shape.experts * hidden, 0.25);

  p.tokens = shape.tokens;
  p.top_k = shape.top_k;
  p.x = rounded(random.values(p.tokens * hidden), p.dtype);
  if (random.below(3) == 0) p.accumulate_into = rounded(random.values(p.x.size(), 0.25), p.dtype);
  for (int i = 0; i < p.tokens * p.top_k; ++i) {
    const bool is_hole = i % p.top_k > 0 && random.below(8) == 0;
    p.ids.push_back(is_hole ? random.among({-1, shape.experts}) : random.below(shape.experts));
    p.routing_weights.push_back(is_hole ? NAN : (1 + random.below(8)) / 8.0);
  }
  return p;
}

Problem golden_problem(Format format, const std::string& name, Values& y) {
  const std::map<std::string, Activation> activations = {{"silu", Activation::kSilu},
                                                         {"gelu", Activation::kGelu},
                                                         {"gelu_tanh", Activation::kGeluTanh},
                                                         {"gpt_oss", Activation::kGptOss},
                                                         {"relu2", Activation::kRelu2}};
  const std::map<std::string, CustomSilu> customs = {
      {"silu(limit=6,gate_limit=5)", {1, 5, 6, 0, 0, 0}},
      {"silu(scale=1.5,up_offset=0.5,gate_cap=4,up_cap=6)", {1.5, INFINITY, INFINITY, 0.5, 4, 6}}};
  const std::map<std::string, Dtype> dtypes = {
      {"float32", Dtype::kFloat32}, {"float16", Dtype::kFloat16}, {"bfloat16", Dtype::kBfloat16}};
  const Golden golden("golden/expert_layer/data/" + name);
  auto floats = [&](const char* tensor) {
    return golden.has(tensor) ? golden.floats(tensor) : std::vector<float>();
  };
  auto whole = [&](const char* tensor) { return by_slot(floats(tensor), 1, {0}); };
  const std::vector<int64_t> shape = golden.shape("up");
  const std::string activation = golden.field("params/activation");
  const bool is_custom = customs.count(activation), is_gated = golden.has("gate");
  const int sources = shape[0];
  std::vector<int64_t> slots(sources);
  std::iota(slots.begin(), slots.end(), 0);
  if (golden.has("expert_map")) slots = golden.integers("expert_map");

  Problem p;
  p.spec = {format,
            int(slots.size()),
            int(shape[2]),
            int(shape[1]),
            is_custom ? Activation::kCustomSilu : activations.at(activation),
            {}};
  if (is_custom) p.spec.custom = customs.at(activation);
  const std::vector<float> gate = floats(is_gated ? "gate" : "up"), up = floats("up"),
                           down = floats("down");
  for (const int64_t source : slots) {
    p.experts.push_back({by_slot(gate, sources, {source}), by_slot(up, sources, {source}),
                         by_slot(down, sources, {source})});
  }
  p.gate_bias = by_slot(floats(is_gated ? "gate_bias" : "up_bias"), sources, slots);
  p.up_bias = by_slot(floats("up_bias"), sources, slots);
  p.down_bias = by_slot(floats("down_bias"), sources, slots);
  p.accumulate_into = whole("accumulate_into");
  p.tokens = golden.shape("expert_ids")[0];
  p.top_k = golden.shape("expert_ids")[1];
  p.dtype = dtypes.at(golden.dtype("x"));
  p.x = whole("x");
  p.routing_weights = whole("routing_weights");
  p.ids = golden.integers("expert_ids");
  y = whole("y");
  return p;
}

std::unique_ptr<Layer> build(const Problem& p, const Path& path, std::shared_ptr<Pool> pool) {
  auto layer = std::make_unique<Layer>(p.spec, path, pool);
  const int hidden = p.spec.hidden, intermediate = p.spec.intermediate;
  Random random(p.seed);
  for (int slot = 0; slot < p.spec.experts; ++slot) {
    if (has_groups(p.spec.format)) {
      const RandomGroups gate(random, layer->gate_up), up(random, layer->gate_up);
      const RandomGroups down(random, layer->down);
      layer->pack(slot, gate.matrix(), up.matrix(), down.matrix());
    } else {
      const Dtype type = p.weight_type;
      const Weights& w = p.experts[slot];
      const Guarded gate(w.gate, type), up(w.up, type), down(w.down, type);
      layer->pack(slot, FloatMatrix{gate.data(), type, hidden},
                  FloatMatrix{up.data(), type, hidden},
                  FloatMatrix{down.data(), type, intermediate});
    }
  }
  const Guarded gate(p.gate_bias, Dtype::kFloat32), up(p.up_bias, Dtype::kFloat32);
  const Guarded down(p.down_bias, Dtype::kFloat32);
  const float* const biases[] = {p.gate_bias.empty() ? nullptr : gate.data<float>(),
                                 p.up_bias.empty() ? nullptr : up.data<float>(),
                                 p.down_bias.empty() ? nullptr : down.data<float>()};
  layer->gate_up.set_bias(biases);
  layer->down.set_bias(biases + 2);
  return layer;
}

Values run(const Layer& layer, const Problem& p, Call call) {
  call.accumulate = !p.accumulate_into.empty();
  const Guarded x(p.x, p.dtype), weights(p.routing_weights, Dtype::kFloat32);
  const Guarded out(call.accumulate ? p.accumulate_into : Values(p.x.size(), NAN), p.dtype);
  const bool is_wide = p.seed % 2 == 0;
  const Guarded ids(p.ids.size() * (is_wide ? 8 : 4));
  if (is_wide) std::copy(p.ids.begin(), p.ids.end(), ids.data<int64_t>());
  if (!is_wide) std::copy(p.ids.begin(), p.ids.end(), ids.data<int32_t>());

  call.x = x.data();
  call.out = out.data();
  call.dtype = p.dtype;
  call.routing.tokens = p.tokens;
  call.routing.top_k = p.top_k;
  call.routing.ids = ids.data();
  call.routing.ids_are_64_bit = is_wide;
  call.routing.weights = weights.data();
  forward(layer, call);
  return out.values(p.dtype);
}

std::vector<Weights> unpacked(const Layer& layer) {
  const size_t bytes = sizeof(float) * layer.spec.hidden * layer.spec.intermediate;
  std::vector<Weights> experts;
  for (int slot = 0; slot < layer.spec.experts; ++slot) {
    const Guarded gate(bytes), up(bytes), down(bytes);
    float* const targets[] = {gate.data<float>(), up.data<float>(), down.data<float>()};
    layer.gate_up.unpack(slot, targets);
    layer.down.unpack(slot, targets + 2);
    experts.push_back(
        {gate.values(Dtype::kFloat32), up.values(Dtype::kFloat32), down.values(Dtype::kFloat32)});
  }
  return experts;
}

std::vector<uint8_t> exported(const Layer& layer) {
  std::vector<uint8_t> bytes;
  for (int slot = 0; slot < layer.spec.experts; ++slot) {
    const size_t gate_up = layer.gate_up.expert_bytes(), both = gate_up + layer.down.expert_bytes();
    const Guarded expert(both);
    layer.gate_up.export_expert(slot, expert.data());
    layer.down.export_expert(slot, expert.data() + gate_up);
    bytes.insert(bytes.end(), expert.data(), expert.data() + both);
  }
  return bytes;
}

double activated(Activation activation, const CustomSilu& custom, double gate, double up) {
  auto sigmoid = [](double z) { return 1 / (1 + std::exp(-z)); };
  auto capped = [](double v, double cap) { return cap == 0 ? v : cap * std::tanh(v / cap); };
  switch (activation) {
    case Activation::kRelu2:  // A problem holds its one projection as the gate too.
      return std::max(gate, 0.0) * gate;
    case Activation::kCustomSilu:
      gate = std::min<double>(gate, custom.gate_limit);
      up = capped(std::clamp<double>(up, -custom.up_limit, custom.up_limit), custom.up_cap);
      return capped(gate, custom.gate_cap) * sigmoid(custom.scale * gate) * (up + custom.up_offset);
    case Activation::kSilu:
      return gate * sigmoid(gate) * up;
    case Activation::kGelu:
      return gate * std::erfc(-gate / std::sqrt(2.0)) / 2 * up;
    case Activation::kGeluTanh:
      return gate * sigmoid(std::sqrt(8 / M_PI) * (gate + 0.044715 * gate * gate * gate)) * up;
    case Activation::kGptOss:
      gate = std::min(gate, 7.0);
      return gate * sigmoid(1.702 * gate) * (std::clamp(up, -7.0, 7.0) + 1);
  }
  return NAN;
}

Values reference(const Problem& p, const std::vector<Weights>& experts) {
  const int hidden = p.spec.hidden, intermediate = p.spec.intermediate;
  Values y = p.accumulate_into.empty() ? Values(p.x.size()) : p.accumulate_into;
  for (size_t i = 0; i < p.ids.size(); ++i) {
    const int slot = p.ids[i], first = i / p.top_k * hidden;
    if (slot < 0 || slot == p.spec.experts) continue;
    Values h = project(experts[slot].gate, &p.x[first], hidden, p.gate_bias, slot);
    const Values up = project(experts[slot].up, &p.x[first], hidden, p.up_bias, slot);
    for (int j = 0; j < intermediate; ++j)
      h[j] = activated(p.spec.activation, p.spec.custom, h[j], up[j]);
    const Values down = project(experts[slot].down, h.data(), intermediate, p.down_bias, slot);
    for (int j = 0; j < hidden; ++j) y[first + j] += p.routing_weights[i] * down[j];
  }
  return y;
}

std::string inaccuracy(const Problem& p, const Values& y, const Values& expected,
                       bool is_of_original_weights) {
  const bool is_narrow = std::min(p.spec.hidden, p.spec.intermediate) < 64;
  const auto& tolerances = kLayerTolerances[int(p.spec.format)][int(p.dtype)];
  return inaccuracy(y, expected, p.spec.hidden, tolerances[is_of_original_weights][is_narrow]);
}

bool same_bits(const Values& a, const Values& b) {
  return a.size() == b.size() &&
         (a.empty() || !std::memcmp(a.data(), b.data(), a.size() * sizeof a[0]));
}

}  // namespace moekit::testing
