// The kernel for a few query rows. A vector holds neighbouring columns, so keys and values go from
// the cache straight into registers. Logits are stored by key, then by row.
#pragma once

#include "kernels/cpu_attention/isa/prefetch.h"
#include "kernels/cpu_attention/isa/rows.h"

namespace moekit::cpu_attention {
namespace {

constexpr int kNarrowRows = kLanes < 8 ? kLanes : 8;

// GCC would load a query again for each key, and 64-byte loads would then bound the loop.
MOEKIT_INLINE F32 in_register(F32 v) {
#if defined(__AVX512F__)
  asm("" : "+v"(v));
#endif
  return v;
}

// kRows is a power of two. Rows past the tile's last repeat it.
template <int kRows>
class Narrow {
 public:
  MOEKIT_INLINE Narrow(const Problem& p, float* memory)
      : p_(p),
        softmax_(*reinterpret_cast<Softmax*>(memory)),
        logits_(reinterpret_cast<F32*>(memory) + 2),
        q_(logits_ + kBlockKeys / kKeys),
        sums_(q_ + key_columns(p) / kLanes * kRows),
        value_vectors_(divide_up(p.value_dim, kLanes)) {}

  void start(const Tile& tile) {
    const uint8_t* queries[kRows];
    for (int r = 0; r < kRows; ++r)
      queries[r] = query_at(p_, tile.rows[smaller(r, tile.count - 1)]);
    for (int i = 0; i < key_columns(p_) / kLanes; ++i) {
      load_queries(p_, queries, i * kLanes, reinterpret_cast<F32(*)[kRows]>(q_)[i]);
    }
    for (int i = 0; i < value_vectors_ * kRows; ++i) sums_[i] = F32{};
    float sinks[kLanes];
    for (int i = 0; i < kLanes; ++i) sinks[i] = tile.sinks[smaller(i % kRows, tile.count - 1)];
    softmax_ = Softmax::of_sinks(load<F32>(sinks));
    // A row's sum is spread over its lanes, of which one counts the sink.
    for (int i = kRows; i < kLanes; ++i) softmax_.sum[i] = 0;
  }

  template <Dtype kType>
  __attribute__((noinline)) void add(const Block& block, const Block& next) {
    const int groups = divide_up(block.count, kKeys);
    const int passes = value_vectors_ / kWidth + value_vectors_ % kWidth;
    Prefetcher ahead(p_, next, groups + passes * divide_up(block.count, kStepKeys));
    for (int group = 0; group < groups; ++group) {
      ahead.step();
      F32 dots[kLanes] = {};
      const F32* q = q_;
      add_dots<kType>(dots, q, block.keys + group * kKeys, p_.key_dim);
      if (p_.tail_dim) add_dots<kType>(dots, q, block.tails + group * kKeys, p_.tail_dim);
      logits_[group] = sum_each(dots);
    }
    const F32 decay = weigh(block.count);
    int vector = 0;
    for (; vector + kWidth <= value_vectors_; vector += kWidth) {
      add_values<kType, kWidth>(block, vector, decay, ahead);
    }
    for (; vector < value_vectors_; ++vector) add_values<kType, 1>(block, vector, decay, ahead);
  }

  void finish(const Results& results) {
    const F32 sum = sum_lanes<kRows>(softmax_.sum), inverse = inverse_or_zero(sum);
    for (int r = 0; r < results.count; ++r) {
      results.set_softmax(r, softmax_.largest[r], sum[r]);
      for (int i = 0; i < value_vectors_; ++i) {
        results.set(r, i * kLanes, sums_[i * kRows + r] * inverse[r]);
      }
    }
  }

 private:
  // The keys whose logits fill a vector, the sums that fit in registers, and the vectors of a value
  // that one pass therefore takes.
  static constexpr int kKeys = kLanes / kRows, kSums = kLanes < 8 ? 8 : kLanes;
  static constexpr int kWidth = kSums / kRows < 4 ? kSums / kRows : 4;
  // A pass takes this many keys for each step of the prefetcher. Those past the block's end have no
  // weight, and repeat a key that every row sees.
  static constexpr int kStepKeys = 4;

  template <Dtype kType>
  MOEKIT_INLINE void add_dots(F32 (&dots)[kLanes], const F32*& q, const uint8_t* const* keys,
                              int dim) const {
    constexpr int kBytes = kLanes * size_of(kType);
    const int64_t bytes = padded(dim) * size_of(kType);
    int64_t offset = 0;
    do {
      MOEKIT_UNROLL
      for (int i = 0; i < kGroup / kLanes; ++i, offset += kBytes, q += kRows) {
        F32 rows[kRows];
        MOEKIT_UNROLL
        for (int r = 0; r < kRows; ++r) rows[r] = in_register(q[r]);
        MOEKIT_UNROLL
        for (int k = 0; k < kKeys; ++k) {
          const F32 key = load_floats(keys[k] + offset, kType);
          MOEKIT_UNROLL
          for (int r = 0; r < kRows; ++r) {
            dots[k * kRows + r] = multiply_add(key, rows[r], dots[k * kRows + r]);
          }
        }
      }
    } while (offset < bytes);
  }

  // Turns the logits into weights. Returns the factor by which the earlier weights shrink.
  MOEKIT_INLINE F32 weigh(int count) {
    const int groups = divide_up(round_up(count, kStepKeys), kKeys);
    float* const logits = reinterpret_cast<float*>(logits_);
    for (int i = count * kRows; i < groups * kLanes; ++i) logits[i] = -kInfinity;
    F32 largest = softmax_.largest, sum = {};
    for (int i = 0; i < groups; ++i) largest = larger(largest, logits_[i]);
    largest = largest_lanes<kRows>(largest);
    for (int i = 0; i < groups; ++i) sum += logits_[i] = weight_of(logits_[i] - largest);
    const F32 decay = weight_of(softmax_.largest - largest);
    softmax_ = {largest, multiply_add(softmax_.sum, decay, sum)};
    return decay;
  }

  // Not inlined, or what the compiler hoists out of the passes crowds their registers.
  template <Dtype kType, int kVectors>
  __attribute__((noinline)) void add_values(const Block& block, int first, const F32& decay,
                                            Prefetcher& ahead) {
    constexpr int kBytes = kLanes * size_of(kType);
    const int64_t offset = p_.value_offset + first * kBytes;
    const float* weights = reinterpret_cast<const float*>(logits_);
    F32 sums[kVectors][kRows] = {};
    const uint8_t* const* const end = block.keys + block.count;
    for (const uint8_t* const* keys = block.keys; keys < end;) {
      ahead.step();
      MOEKIT_UNROLL
      for (int k = 0; k < kStepKeys; ++k, ++keys, weights += kRows) {
        F32 values[kVectors];
        MOEKIT_UNROLL
        for (int i = 0; i < kVectors; ++i)
          values[i] = load_floats(*keys + offset + i * kBytes, kType);
        MOEKIT_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const F32 weight = splat(weights[r]);
          MOEKIT_UNROLL
          for (int i = 0; i < kVectors; ++i)
            sums[i][r] = multiply_add(values[i], weight, sums[i][r]);
        }
      }
    }
    MOEKIT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      MOEKIT_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        F32& sum = sums_[(first + i) * kRows + r];
        sum = multiply_add(sum, splat(decay[r]), sums[i][r]);
      }
    }
  }

  const Problem& p_;
  Softmax& softmax_;
  // The queries and the sums are stored by vector of columns, then by row.
  F32 *const logits_, *const q_, *const sums_;
  const int value_vectors_;
};

template <int kRows = 1, typename Function>
MOEKIT_INLINE void with_narrow(const Problem& p, const Tile& tile, float* memory, Function&& use) {
  if constexpr (kRows < kNarrowRows) {
    if (tile.count > kRows) return with_narrow<2 * kRows>(p, tile, memory, use);
  }
  use(Narrow<kRows>(p, memory));
}

void start_narrow(const Problem& p, const Tile& tile, float* memory) {
  with_narrow(p, tile, memory, [&](auto kernel) { kernel.start(tile); });
}

void add_narrow(const Problem& p, const Tile& tile, float* memory, const Block& block,
                const Block& next) {
  with_narrow(p, tile, memory, [&](auto kernel) {
    if (p.cache_type == Dtype::kFloat16) return kernel.template add<Dtype::kFloat16>(block, next);
    if (p.cache_type == Dtype::kFloat32) return kernel.template add<Dtype::kFloat32>(block, next);
    kernel.template add<Dtype::kBfloat16>(block, next);
  });
}

void finish_narrow(const Problem& p, const Tile& tile, float* memory, float* partials) {
  with_narrow(p, tile, memory, [&](auto kernel) { kernel.finish({p, tile, partials}); });
}

}  // namespace
}  // namespace moekit::cpu_attention
