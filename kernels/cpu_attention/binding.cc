#include "kernels/base/cpu/binding.h"

#include "kernels/base/cpu/pool.h"
#include "kernels/cpu_attention/attention.h"

namespace moekit::cpu_attention {
namespace {

// Calls `use(sequence, head, position, key, value)` for float32 [batch, kv_heads, tokens, dim].
template <typename Function>
void for_each_slot(const Cache& cache, int begin, int end, uintptr_t keys, uintptr_t values,
                   Function&& use) {
  for (int sequence = 0; sequence < cache.batch(); ++sequence) {
    for (int head = 0; head < cache.kv_heads; ++head) {
      for (int position = begin; position < end; ++position) {
        use(sequence, head, position, at<float>(keys), at<float>(values));
        keys += cache.key_dim * sizeof(float);
        values += cache.value_dim * sizeof(float);
      }
    }
  }
}

// Stores nothing unless everything fits.
bool write(Cache& cache, int begin, int end, uintptr_t keys, uintptr_t values) {
  std::vector<uint8_t> trial(cache.row_bytes);
  bool fits = true;
  for_each_slot(cache, begin, end, keys, values, [&](int, int, int, float* key, float* value) {
    fits &= cache.encode(key, value, trial.data());
  });
  if (!fits) return false;
  cache.make_writable(begin, end);
  for_each_slot(cache, begin, end, keys, values, [&](auto... slot) { cache.store(slot...); });
  return true;
}

void read(const Cache& cache, int begin, int end, uintptr_t keys, uintptr_t values) {
  for_each_slot(cache, begin, end, keys, values, [&](auto... slot) { cache.load(slot...); });
}

void attend_at(Pool& pool, const InstructionSet& isa, const Cache& cache, int heads, float scale,
               int window, uintptr_t sinks, int count, uintptr_t sequences, uintptr_t positions,
               uintptr_t mask, int64_t mask_stride, uintptr_t q, uintptr_t out) {
  const Attention op{heads, scale, window, at(sinks)};
  const Queries queries{count, at<int32_t>(sequences), at<int32_t>(positions), at<uint8_t>(mask),
                        mask_stride};
  const ScratchSize size = scratch_for(op, cache, queries, pool.threads());
  Pool::Lease lease(pool);
  uint8_t* memory = lease.scratch(size.bytes(pool.threads()));
  lease.run_team([&](Team& team) {
    attend(team, size.of_thread(memory, team.thread), isa, op, cache, queries, at<float>(q),
           at<float>(out));
  });
}

}  // namespace

void bind(py::module_ m) {
  py::class_<Cache, std::shared_ptr<Cache>>(m, "Cache")
      .def(py::init([](int batch, int kv_heads, int key_dim, int value_dim, bool is_latent,
                       int dtype, const InstructionSet& isa) {
        return Cache(batch, kv_heads, key_dim, value_dim, is_latent, Dtype(dtype), isa);
      }))
      .def("start", &Cache::start)
      .def("length", &Cache::length)
      .def("nbytes", &Cache::nbytes)
      .def("resize", &Cache::resize)
      .def("release_before", &Cache::release_before)
      .def("select", &Cache::select)
      .def("write", &write)
      .def("read", &read);
  m.def("attend", &attend_at, WithoutGil());
}

}  // namespace moekit::cpu_attention
