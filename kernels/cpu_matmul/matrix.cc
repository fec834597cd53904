#include "kernels/cpu_matmul/matrix.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "kernels/formats/read_float.h"

namespace moekit::cpu_matmul {
namespace {

const MatrixSpec& checked(const MatrixSpec& spec) {
  if (spec.experts < 1) throw std::invalid_argument("num_experts must be positive");
  if (spec.rows < 1 || spec.columns < 1 || spec.columns > kMaxDepth) {
    throw std::invalid_argument("the sides of a matrix must be from 1 to " +
                                std::to_string(kMaxDepth) + ", got " + std::to_string(spec.rows) +
                                " x " + std::to_string(spec.columns));
  }
  if (!kFormatRows[int(spec.format)].packs_floats && (spec.rows | spec.columns) % kGroupSize) {
    throw std::invalid_argument(kFormatRows[int(spec.format)].name +
                                std::string(" needs sides that are multiples of 32"));
  }
  return spec;
}

// An expert spans few huge pages, so the threads that pack it would queue for their faults.
void touch(const Pages& pages, Pool& pool) {
  Pool::Lease(pool).for_each(divide_up(pages.size(), kHugePage), [&](size_t index, int) {
    const size_t end = std::min(pages.size(), (index + 1) * kHugePage);
    for (size_t offset = index * kHugePage; offset < end; offset += 4096) pages.data()[offset] = 0;
  });
}

// Nibbles 0 1 2 3 4 5 6 7 become 0 4 1 5 2 6 3 7.
uint32_t interleave_nibbles(uint32_t word) {
  uint32_t swapped = (word ^ word >> 8) & 0x0000ff00;
  word ^= swapped | swapped << 8;
  swapped = (word ^ word >> 4) & 0x00f000f0;
  return word ^ (swapped | swapped << 4);
}

// Returns whether they are finite, unless they are pairs of bytes.
bool pack_words(const uint16_t* words, int count, bool are_bytes, Dtype type, uint8_t* target) {
  for (int i = 0; i < count; ++i) {
    if (!are_bytes && !std::isfinite(read_float(words, type, i))) return false;
    std::memcpy(target + i * kStripRows * sizeof *words, words + i, sizeof *words);
  }
  return true;
}

// Writes `source_row` as `row` of a zeroed strip, changing no value. Returns whether its scales are
// finite.
bool pack_group4_row(Group4Matrix source, int64_t source_row, int columns, Format format,
                     Dtype scale_type, uint8_t* strip, int row) {
  const int groups = columns / kGroupSize, extras = extra_words(format, columns);
  const int depth = depth_of(columns);
  const bool has_units = format == Format::kGroup4K, has_zeros = format == Format::kGroup4Zero;
  const Dtype type = has_units ? Dtype::kFloat16 : scale_type;
  uint8_t* head = strip + row * sizeof(uint16_t);
  if (!pack_words(source.scales + source_row * groups, groups, has_units, type, head) ||
      !pack_words(source.extras + source_row * extras, extras, has_zeros, type,
                  head + extras_offset(depth))) {
    return false;
  }
  const uint8_t* codes = source.codes + source_row * (columns / 2);
  uint8_t* target = strip + lines_offset(format, depth) + row * 4;
  for (int line = 0; line < columns / 8; ++line) {
    uint32_t word;
    std::memcpy(&word, codes + line * 4, 4);
    word = interleave_nibbles(word);
    std::memcpy(target + line * kLineBytes, &word, 4);
  }
  return true;
}

}  // namespace

int extra_words(Format format, int columns) {
  const auto& row = kFormatRows[int(format)];
  return divide_up(columns / kGroupSize * (row.group_bits - 16), 16) +
         divide_up(columns, kScaleBlock) * row.block_bits / 16;
}

Blocking default_blocking(const FormatKernels& kernels, int depth) {
  // A panel of tokens takes up to half the L2 cache, and a block of lines half the L1.
  const int tokens = std::clamp<int64_t>(caches().l2 / 2 / (depth * kernels.value_bytes), 64, 256);
  const int fitting = caches().l1 / 2 / (kStripRows * kernels.value_bytes);
  return {tokens, depth_of(kernels.takes_whole_rows ? depth : std::max(fitting, 1))};
}

Matrix::Matrix(const MatrixSpec& spec, const Path& path, std::shared_ptr<Pool> pool,
               uint8_t* borrowed)
    : MatrixSpec(checked(spec)),
      path(path),
      kernels(path.of(format)),
      pool(pool),
      depth(depth_of(columns)),
      strips_(strips()),
      strip_bytes_(strip_bytes(format, depth)) {
  if (borrowed) {
    slices_.push_back({0, strips_, borrowed, {}});
    return;
  }
  if (expert_bytes() > size_t{PTRDIFF_MAX} / 2 / experts) throw std::bad_alloc();
  for (int node = 0, threads = 0, begin = 0; node < int(pool->nodes().size()); ++node) {
    threads += pool->threads_on(node);
    const int end = int64_t{strips_} * threads / pool->threads();
    Pages pages(size_t(experts) * (end - begin) * strip_bytes_, pool->nodes()[node]);
    touch(pages, *pool);
    slices_.push_back({begin, end, pages.data(), std::move(pages)});
    begin = end;
  }
}

void Matrix::for_each_strip(int expert, size_t work_bytes,
                            FunctionRef<void(int, uint8_t*, uint8_t*)> visit) const {
  if (expert < 0 || expert >= experts) {
    throw std::invalid_argument("expert must be from 0 to " + std::to_string(experts - 1) +
                                ", got " + std::to_string(expert));
  }
  work_bytes = round_up(work_bytes, kLineBytes);
  Pool::Lease lease(*pool);
  uint8_t* work = lease.scratch(work_bytes * pool->threads());
  lease.for_each(strips_, [&](int64_t index, int thread) {
    visit(index, data_of(expert, index), work + thread * work_bytes);
  });
}

int Matrix::pack(int expert, const FloatMatrix* sources) {
  if (!kernels.pack) throw std::invalid_argument("this format takes codes and scales, not floats");
  std::atomic<int> bad_part{-1};
  for_each_strip(expert, pack_work_bytes(depth), [&](int index, uint8_t* strip, uint8_t* work) {
    Row values[kStripRows];
    for (int i = 0; i < kStripRows; ++i) {
      const auto [part, row] = origin(index, i);
      values[i] = row < rows ? sources[part].row(row) : Row{nullptr, sources[part].dtype};
    }
    const int bad = kernels.pack(values, columns, work, strip);
    if (bad >= 0) bad_part = origin(index, bad).part;
  });
  return bad_part;
}

int Matrix::pack(int expert, const Group4Matrix* sources) {
  if (kernels.pack) throw std::invalid_argument("this format takes floats, not codes");
  std::atomic<int> bad_part{-1};
  for_each_strip(expert, 0, [&](int index, uint8_t* strip, uint8_t*) {
    for (int i = 0; i < kStripRows; ++i) {
      const auto [part, row] = origin(index, i);
      if (!pack_group4_row(sources[part], row, columns, format, code.scale_type, strip, i)) {
        bad_part = part;
      }
    }
  });
  return bad_part;
}

void Matrix::unpack(int expert, float* const* targets) const {
  for_each_strip(expert, depth * sizeof(float), [&](int index, uint8_t* strip, uint8_t* work) {
    float* values = reinterpret_cast<float*>(work);
    for (int i = 0; i < kStripRows; ++i) {
      const auto [part, row] = origin(index, i);
      if (row >= rows) continue;
      kernels.unpack(strip, code, depth, i, values);
      std::copy_n(values, columns, targets[part] + int64_t{row} * columns);
    }
  });
}

void Matrix::set_bias(const float* const* sources) {
  bias_.clear();
  if (std::count(sources, sources + parts, nullptr) == parts) return;
  bias_.reserve(size_t(experts) * strips_ * kStripRows);
  for (int64_t expert = 0; expert < experts; ++expert) {
    for (int i = 0; i < strips_ * kStripRows; ++i) {
      const auto [part, row] = origin(i / kStripRows, i % kStripRows);
      bias_.push_back(row < rows && sources[part] ? sources[part][expert * rows + row] : 0);
    }
  }
}

void Matrix::export_expert(int expert, uint8_t* target) const {
  for_each_strip(expert, 0, [&](int index, uint8_t* strip, uint8_t*) {
    std::memcpy(target + index * strip_bytes_, strip, strip_bytes_);
  });
}

void Matrix::import_expert(int expert, const uint8_t* source) {
  for_each_strip(expert, 0, [&](int index, uint8_t* strip, uint8_t*) {
    std::memcpy(strip, source + index * strip_bytes_, strip_bytes_);
  });
}

}  // namespace moekit::cpu_matmul
