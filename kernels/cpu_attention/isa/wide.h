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
    for (int r = 0; r < tile.count; ++r) {
      prefetch_row(query_at(p, tile.rows[r]), p.key_dim * size_of(p.query_type));
    }
    for (Panel panel = self.panel_at(0); panel.vectors; panel = self.after(panel)) {
      for (int i = 0; i < panel.vectors; ++i) self.start_vector(panel, i);
      std::memset(panel.sums, 0, sizeof(F32) * panel.vectors * padded(p.value_dim));
    }
  }

  static void add(const Problem& p, const Tile& tile, float* memory, const Block& block,
                  const Block& next) {
    Wide self(p, tile, memory);
    self.widen_block(block);
    const int last = tile.count - 1;
    self.may_leak_ =
        self.hides_some(block, 0, block.count, tile.positions[0], tile.positions[last]) &&
        !self.are_values_finite(block.count);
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
    const Results results(p, tile, partials);
    for (Panel panel = self.panel_at(0); panel.vectors; panel = self.after(panel)) {
      for (int i = 0; i < panel.vectors; ++i) self.finish_vector(panel, i, results);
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
    const uint8_t* queries[kLanes];
    for (int i = 0; i < kLanes; ++i) queries[i] = query_at(p_, tile_.rows[row_at(first + i)]);
    for (int column = 0; column < key_columns(p_); column += kLanes) {
      F32 v[kLanes];
      load_queries(p_, queries, column, v);
      transpose(v);
      MOEKIT_UNROLL
      for (int i = 0; i < kLanes; ++i) panel.q[(column + i) * panel.vectors + vector] = v[i];
    }
  }

  void finish_vector(const Panel& panel, int vector, const Results& results) const {
    const int first = panel.first_row + vector * kLanes,
              rows = smaller(kLanes, tile_.count - first);
    const Softmax& softmax = panel.softmax[vector];
    for (int i = 0; i < rows; ++i)
      results.set_softmax(first + i, softmax.largest[i], softmax.sum[i]);
    const F32 inverse = inverse_or_zero(softmax.sum);
    for (int column = 0; column < p_.value_dim; column += kLanes) {
      F32 v[kLanes];
      MOEKIT_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        v[i] = panel.sums[(column + i) * panel.vectors + vector] * inverse;
      }
      transpose(v);
      results.set(first, column, v);
    }
  }

  void widen_block(const Block& block) const {
    const auto convert = p_.cache_type == Dtype::kFloat16    ? widen<Dtype::kFloat16>
                         : p_.cache_type == Dtype::kBfloat16 ? widen<Dtype::kBfloat16>
                                                             : widen<Dtype::kFloat32>;
    const int count = padded(block.count);
    convert(block.keys, count, 0, p_.key_dim, keys_);
    if (p_.tail_dim) {
      convert(block.tails, count, 0, p_.tail_dim,
              keys_ + padded(p_.key_dim) / kGroup * kGroupFloats);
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
        MOEKIT_UNROLL
        for (int i = 0; i < kGroup; ++i) add_products<kGroup>(sums, q + i * kVectors, keys + i);
        q += kGroup * kVectors;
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
      for (; last - weights >= kGroup * kVectors; weights += kGroup * kVectors) {
        ahead.step();
        MOEKIT_UNROLL
        for (int i = 0; i < kGroup; ++i, values += kGroup) {
          add_products<1>(sums, weights + i * kVectors, values);
        }
      }
      if (weights < last) ahead.step();
      for (; weights < last; weights += kVectors, values += kGroup) {
        add_products<1>(sums, weights, values);
      }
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

  // Whether any of these keys is hidden from a row between the two positions.
  MOEKIT_INLINE bool hides_some(const Block& block, int begin, int end, int32_t earliest,
                                int32_t latest) const {
    return block.positions[end - 1] > earliest || latest - block.positions[begin] >= p_.window;
  }

  bool are_values_finite(int count) const {
    I32 largest = {};
    for (int column = 0; column < p_.value_dim; column += kGroup) {
      for (const float* at = value_at(0, column); at < value_at(count, column); at += kGroup) {
        MOEKIT_UNROLL
        for (int i = 0; i < kGroup; i += kLanes) {
          largest = larger(largest, magnitude_bits(load<F32>(at + i)));
        }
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
          const F32 value =
              sees(positions, block.positions[key]) ? splat(*value_at(key, column)) : 0;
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

    const bool is_edge = hides_some(block, begin, end, earliest, latest);
    for (int i = 0; is_edge && i < kVectors; ++i) {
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
      for (int i = 0; i < kVectors; ++i) sums[i] += at[i] = weight_of(at[i] - largest[i]);
    }
    MOEKIT_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      Softmax& softmax = panel.softmax[i];
      decay[i] = weight_of(softmax.largest - largest[i]);
      softmax = {largest[i], multiply_add(softmax.sum, decay[i], sums[i])};
    }

    if (is_edge && may_leak_) return add_seen_values(panel, block, begin, end, decay);
    add_values<kVectors>(panel, begin, end, decay, ahead);
  }

  const Problem& p_;
  const Tile& tile_;
  F32* const logits_;
  float *const keys_, *const values_, *const panels_;
  // Whether the block has a value that is not finite, and a key that some row must not see.
  bool may_leak_ = false;
};

}  // namespace
}  // namespace moekit::cpu_attention
