// The kernel for many query rows. Each lane is a row, so the softmax has no step across lanes, and
// both products broadcast from a block of keys and values that is widened to float32 once.
#pragma once

#include "kernels/cpu_attention/isa/prefetch.h"
#include "kernels/cpu_attention/isa/rows.h"

namespace moekit::cpu_attention {
namespace {

// A widened block is stored by group of columns, then by key, which makes the strides of both
// products constant. One spare key keeps the groups out of each other's cache sets.
constexpr int kGroupFloats = (kBlockKeys + 1) * kGroup;

template <Dtype kType>
void widen(const uint8_t* const* rows, int count, int offset, int dim, float* target) {
  for (int key = 0; key < count; ++key) {
    const uint8_t* row = rows[key] + offset;
    float* to = target + key * kGroup;
    int column = 0;
    for (; column + kGroup <= dim; column += kGroup, to += kGroupFloats) {
      MOEKIT_UNROLL
      for (int i = 0; i < kGroup; i += kLanes) {
        store(to + i, load_floats(row + (column + i) * size_of(kType), kType));
      }
    }
    for (int i = 0; column < dim && i < kGroup; i += kLanes) {
      store(to + i, load_part(row, column + i, dim, kType));
    }
  }
}

// The rows of a tile go in panels of up to three vectors. A panel's queries, logits and sums are
// each stored by column, then by row.
template <int kRegisters>
class Wide {
 public:
  static void start(const Problem& p, const Tile& tile, float* memory) {
    const Wide self(p, tile, memory);
    for (Panel panel = self.panel_at(0); panel.vectors; panel = self.after(panel)) {
      for (int i = 0; i < panel.vectors; ++i) self.start_vector(panel, i);
      std::memset(panel.sums, 0, sizeof(F32) * panel.vectors * padded(p.value_dim));
    }
  }

  static void add(const Problem& p, const Tile& tile, float* memory, const Block& block,
                  const Block& next) {
    const Wide self(p, tile, memory);
    self.widen_block(block);
    int steps = 0;
    for (Panel panel = self.panel_at(0); panel.vectors; panel = self.after(panel)) {
      const int columns = columns_for(panel.vectors);
      steps += divide_up(block.count, columns) * (key_columns(p) / kGroup);
      steps += divide_up(p.value_dim, columns) * divide_up(block.count, kGroup);
    }
    Prefetcher ahead(p, next, steps);
    for (Panel panel = self.panel_at(0); panel.vectors; panel = self.after(panel)) {
      if (panel.vectors == 3) self.add_panel<3>(panel, block, ahead);
      if (panel.vectors == 2) self.add_panel<2>(panel, block, ahead);
      if (panel.vectors == 1) self.add_panel<1>(panel, block, ahead);
    }
  }

  static void finish(const Problem& p, const Tile& tile, float* memory, float* partials) {
    const Wide self(p, tile, memory);
    for (Panel panel = self.panel_at(0); panel.vectors; panel = self.after(panel)) {
      for (int i = 0; i < panel.vectors; ++i) self.finish_vector(panel, i, {p, tile, partials});
    }
  }

 private:
  struct Panel {
    int first_row, vectors;
    Softmax* softmax;
    F32 *q, *sums;
  };

  // The columns whose sums stay in registers.
  static constexpr int columns_for(int vectors) { return kRegisters / (vectors == 1 ? 2 : 4); }

  Wide(const Problem& p, const Tile& tile, float* memory)
      : p_(p),
        tile_(tile),
        logits_(reinterpret_cast<F32*>(memory)),
        keys_(memory + kBlockKeys * kTileRows),
        values_(keys_ + (p.value_offset ? key_columns(p) / kGroup * kGroupFloats : 0)),
        panels_(keys_ + (key_columns(p) + padded(p.value_dim)) / kGroup * kGroupFloats) {}

  MOEKIT_INLINE Panel panel_at(int row) const {
    const int left = divide_up(tile_.count - row, kLanes);
    const int vectors = row >= tile_.count ? 0 : left == 4 ? 2 : smaller(left, 3);
    F32* at = reinterpret_cast<F32*>(panels_ + row * (2 + key_columns(p_) + padded(p_.value_dim)));
    F32* q = at + 2 * vectors;
    return {row, vectors, reinterpret_cast<Softmax*>(at), q, q + vectors * key_columns(p_)};
  }

  MOEKIT_INLINE Panel after(const Panel& panel) const {
    return panel_at(panel.first_row + panel.vectors * kLanes);
  }

  // Lanes past the last row repeat it.
  MOEKIT_INLINE int row_at(int row) const { return smaller(row, tile_.count - 1); }

  void start_vector(const Panel& panel, int vector) const {
    const int first = panel.first_row + vector * kLanes;
    float sinks[kLanes];
    for (int i = 0; i < kLanes; ++i) sinks[i] = tile_.sinks[row_at(first + i)];
    panel.softmax[vector] = Softmax::of_sinks(load<F32>(sinks));
    for (int column = 0; column < key_columns(p_); column += kLanes) {
      F32 v[kLanes];
      for (int i = 0; i < kLanes; ++i) v[i] = scaled_query(p_, tile_.rows[row_at(first + i)], column);
      transpose(v);
      MOEKIT_UNROLL
      for (int i = 0; i < kLanes; ++i) panel.q[(column + i) * panel.vectors + vector] = v[i];
    }
  }

  void finish_vector(const Panel& panel, int vector, const Results& results) const {
    const int first = panel.first_row + vector * kLanes, rows = smaller(kLanes, tile_.count - first);
    const Softmax& softmax = panel.softmax[vector];
    for (int i = 0; i < rows; ++i) results.set_softmax(first + i, softmax.largest[i], softmax.sum[i]);
    const F32 inverse = inverse_or_zero(softmax.sum);
    for (int column = 0; column < p_.value_dim; column += kLanes) {
      F32 v[kLanes];
      MOEKIT_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        v[i] = panel.sums[(column + i) * panel.vectors + vector] * inverse;
      }
      transpose(v);
      for (int i = 0; i < rows; ++i) results.set(first + i, column, v[i]);
    }
  }

  void widen_block(const Block& block) const {
    const auto convert = p_.cache_type == Dtype::kFloat16    ? widen<Dtype::kFloat16>
                         : p_.cache_type == Dtype::kBfloat16 ? widen<Dtype::kBfloat16>
                                                             : widen<Dtype::kFloat32>;
    const int count = padded(block.count);
    convert(block.keys, count, 0, p_.key_dim, keys_);
    if (p_.tail_dim) {
      convert(block.tails, count, 0, p_.tail_dim, keys_ + padded(p_.key_dim) / kGroup * kGroupFloats);
    }
    if (p_.value_offset) convert(block.keys, block.count, p_.value_offset, p_.value_dim, values_);
  }

  // sums[c] += rows * scalars[c * kStride]
  template <int kStride, int kColumns, int kVectors>
  static MOEKIT_INLINE void add_products(F32 (&sums)[kColumns][kVectors], const F32* rows,
                                         const float* scalars) {
    MOEKIT_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      const F32 scalar = splat(scalars[c * kStride]);
      MOEKIT_UNROLL
      for (int i = 0; i < kVectors; ++i) sums[c][i] = multiply_add(rows[i], scalar, sums[c][i]);
    }
  }

  template <int kVectors>
  __attribute__((noinline)) void find_logits(const Panel& panel, int begin, int end,
                                             Prefetcher& ahead) const {
    constexpr int kColumns = columns_for(kVectors);
    const F32* const q_end = panel.q + key_columns(p_) * kVectors;
    for (int key = begin / kColumns * kColumns; key < end; key += kColumns) {
      F32 sums[kColumns][kVectors] = {};
      const float* keys = keys_ + key * kGroup;
      const F32* q = panel.q;
      do {
        ahead.step();
#pragma GCC unroll 2
        for (int i = 0; i < kGroup; ++i, q += kVectors) add_products<kGroup>(sums, q, keys + i);
        keys += kGroupFloats;
      } while (q < q_end);
      MOEKIT_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        MOEKIT_UNROLL
        for (int i = 0; i < kVectors; ++i) logits_[(key + c) * kVectors + i] = sums[c][i];
      }
    }
  }

  template <int kVectors>
  __attribute__((noinline)) void add_values(const Panel& panel, int begin, int end,
                                            const F32* decay, Prefetcher& ahead) const {
    constexpr int kColumns = columns_for(kVectors);
    for (int column = 0; column < p_.value_dim; column += kColumns) {
      F32 sums[kColumns][kVectors] = {};
      const float* values = value_at(begin, column);
      const F32 *weights = logits_ + begin * kVectors, *const last = logits_ + end * kVectors;
      do {
        ahead.step();
        const F32* const stop = smaller(weights + kGroup * kVectors, last);
        do {
          add_products<1>(sums, weights, values);
          values += kGroup;
        } while ((weights += kVectors) < stop);
      } while (weights < last);
      MOEKIT_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        MOEKIT_UNROLL
        for (int i = 0; i < kVectors; ++i) {
          F32& sum = panel.sums[(column + c) * kVectors + i];
          sum = multiply_add(sum, decay[i], sums[c][i]);
        }
      }
    }
  }

  MOEKIT_INLINE const float* value_at(int key, int column) const {
    return values_ + column / kGroup * kGroupFloats + key * kGroup + column % kGroup;
  }

  MOEKIT_INLINE I32 positions_of(const Panel& panel, int vector) const {
    int32_t positions[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      positions[i] = tile_.positions[row_at(panel.first_row + vector * kLanes + i)];
    }
    return load<I32>(positions);
  }

  MOEKIT_INLINE I32 sees(I32 positions, int32_t key) const {
    return (U32)(positions - key) < static_cast<uint32_t>(p_.window);
  }

  bool are_values_finite(int begin, int end) const {
    I32 largest = {};
    for (int column = 0; column < p_.value_dim; column += kGroup) {
      for (const float* at = value_at(begin, column); at < value_at(end, column); at += kLanes) {
        largest = larger(largest, magnitude_bits(load<F32>(at)));
      }
    }
    return largest_lane(largest) < kInfinityBits;
  }

  // As add_values, but slow. A weight of zero would not hide a value that is NaN or infinite.
  void add_seen_values(const Panel& panel, const Block& block, int begin, int end,
                       const F32* decay) const {
    for (int i = 0; i < panel.vectors; ++i) {
      const I32 positions = positions_of(panel, i);
      for (int column = 0; column < p_.value_dim; ++column) {
        F32 part = {}, &sum = panel.sums[column * panel.vectors + i];
        for (int key = begin; key < end; ++key) {
          const F32 value = sees(positions, block.positions[key]) ? splat(*value_at(key, column)) : 0;
          part = multiply_add(logits_[key * panel.vectors + i], value, part);
        }
        sum = multiply_add(sum, decay[i], part);
      }
    }
  }

  template <int kVectors>
  void add_panel(const Panel& panel, const Block& block, Prefetcher& ahead) const {
    const int32_t earliest = tile_.positions[panel.first_row];
    const int32_t latest = tile_.positions[row_at(panel.first_row + kVectors * kLanes - 1)];
    int begin = 0, end = block.count;
    while (begin < end && block.positions[end - 1] > latest) --end;
    while (begin < end && earliest - block.positions[begin] >= p_.window) ++begin;
    if (begin == end) return;
    find_logits<kVectors>(panel, begin, end, ahead);

    const bool hides_some =
        block.positions[end - 1] > earliest || latest - block.positions[begin] >= p_.window;
    for (int i = 0; hides_some && i < kVectors; ++i) {
      const I32 positions = positions_of(panel, i);
      for (int key = begin; key < end; ++key) {
        F32& logit = logits_[key * kVectors + i];
        logit = sees(positions, block.positions[key]) ? logit : -kInfinity;
      }
    }

    F32 largest[kVectors], decay[kVectors], sums[kVectors] = {};
    F32 *const first = logits_ + begin * kVectors, *const last = logits_ + end * kVectors;
    MOEKIT_UNROLL
    for (int i = 0; i < kVectors; ++i) largest[i] = panel.softmax[i].largest;
    for (F32* at = first; at < last; at += kVectors) {
      MOEKIT_UNROLL
      for (int i = 0; i < kVectors; ++i) largest[i] = larger(largest[i], at[i]);
    }
    for (F32* at = first; at < last; at += kVectors) {
      MOEKIT_UNROLL
      for (int i = 0; i < kVectors; ++i) sums[i] += at[i] = exp_of_negative(at[i] - largest[i]);
    }
    MOEKIT_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      Softmax& softmax = panel.softmax[i];
      decay[i] = exp_of_negative(softmax.largest - largest[i]);
      softmax = {largest[i], multiply_add(softmax.sum, decay[i], sums[i])};
    }

    if (hides_some && !are_values_finite(begin, end)) {
      return add_seen_values(panel, block, begin, end, decay);
    }
    add_values<kVectors>(panel, begin, end, decay, ahead);
  }

  const Problem& p_;
  const Tile& tile_;
  F32* const logits_;
  float *const keys_, *const values_, *const panels_;
};

}  // namespace
}  // namespace moekit::cpu_attention
