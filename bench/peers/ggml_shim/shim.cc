// An expert layer on ggml's CPU back end, behind a C interface for ctypes.

#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml-cpp.h"
#include "ggml-cpu.h"
#include "ggml.h"

struct Layer {
  ggml_context_ptr context;
  ggml_backend_buffer_ptr buffer;
  ggml_tensor* gate_up;
  ggml_tensor* down;
};

// The graph for one token count. It serves every layer of the same shape and type.
struct Graph {
  ggml_context_ptr context;
  ggml_gallocr_ptr allocator;
  ggml_cgraph* nodes;
  ggml_tensor *x, *ids, *weights, *gate_up, *down, *y;
  std::vector<uint8_t> work;
};

namespace {

ggml_backend_buffer_type_t RepackBufferType() {
  ggml_backend_reg_t cpu = ggml_backend_cpu_reg();
  auto extra_types = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(
      ggml_backend_reg_get_proc_address(cpu, "ggml_backend_dev_get_extra_bufts"));
  for (auto* type = extra_types(ggml_backend_reg_dev_get(cpu, 0)); *type; ++type) {
    if (std::strcmp(ggml_backend_buft_name(*type), "CPU_REPACK") == 0) return *type;
  }
  return nullptr;
}

}  // namespace

extern "C" {

void shim_init() {
  ggml_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
  ggml_cpu_init();
}

// `importance` has a value for each column, or is null.
void shim_quantize(ggml_type type, const float* source, void* target, int64_t rows, int64_t columns,
                   const float* importance) {
  ggml_quantize_chunk(type, source, target, 0, rows, columns, importance);
}

// Returns null without memory. Weights are repacked where asked for and ggml has a layout for them.
Layer* shim_layer_new(ggml_type type, bool repack, int64_t experts, int64_t hidden,
                      int64_t intermediate, const void* gate_up, const void* down) {
  auto layer = std::make_unique<Layer>();
  layer->context.reset(ggml_init({2 * ggml_tensor_overhead(), nullptr, true}));
  ggml_context* context = layer->context.get();
  layer->gate_up = ggml_new_tensor_3d(context, type, hidden, 2 * intermediate, experts);
  layer->down = ggml_new_tensor_3d(context, type, intermediate, hidden, experts);
  ggml_backend_buffer_type_t buffer_type = repack ? RepackBufferType() : nullptr;
  layer->buffer.reset(ggml_backend_alloc_ctx_tensors_from_buft(
      context, buffer_type ? buffer_type : ggml_backend_cpu_buffer_type()));
  if (!layer->buffer) return nullptr;
  if (buffer_type && !(layer->gate_up->extra && layer->down->extra)) {
    layer.reset();
    return shim_layer_new(type, false, experts, hidden, intermediate, gate_up, down);
  }
  ggml_backend_tensor_set(layer->gate_up, gate_up, 0, ggml_nbytes(layer->gate_up));
  ggml_backend_tensor_set(layer->down, down, 0, ggml_nbytes(layer->down));
  return layer.release();
}

void shim_layer_free(Layer* layer) { delete layer; }

// Returns null without memory.
Graph* shim_graph_new(const Layer* layer, int64_t tokens, int64_t top_k) {
  auto graph = std::make_unique<Graph>();
  const size_t tensors = 16 + 2 * top_k;
  graph->context.reset(
      ggml_init({tensors * ggml_tensor_overhead() + ggml_graph_overhead_custom(tensors, false),
                 nullptr, true}));
  ggml_context* context = graph->context.get();
  const int64_t hidden = layer->gate_up->ne[0];
  graph->x = ggml_new_tensor_3d(context, GGML_TYPE_F32, hidden, 1, tokens);
  graph->ids = ggml_new_tensor_2d(context, GGML_TYPE_I32, top_k, tokens);
  graph->weights = ggml_new_tensor_3d(context, GGML_TYPE_F32, 1, top_k, tokens);

  // One product for gate and up quantises the activations once.
  graph->gate_up = ggml_mul_mat_id(context, layer->gate_up, graph->x, graph->ids);
  graph->down =
      ggml_mul_mat_id(context, layer->down, ggml_swiglu(context, graph->gate_up), graph->ids);
  ggml_tensor* weighted = ggml_mul(context, graph->down, graph->weights);
  graph->y = weighted;
  for (int64_t k = 0; top_k > 1 && k < top_k; ++k) {
    ggml_tensor* term =
        ggml_view_2d(context, weighted, hidden, tokens, weighted->nb[2], k * weighted->nb[1]);
    graph->y = k == 0 ? term : ggml_add(context, graph->y, term);
  }
  graph->nodes = ggml_new_graph_custom(context, tensors, false);
  ggml_build_forward_expand(graph->nodes, graph->y);

  // The allocator skips tensors that have an address. shim_forward gives these the caller's.
  for (ggml_tensor* tensor : {graph->x, graph->ids, graph->weights, graph->y}) {
    tensor->data = graph.get();
  }
  graph->allocator.reset(ggml_gallocr_new(ggml_backend_cpu_buffer_type()));
  if (!ggml_gallocr_alloc_graph(graph->allocator.get(), graph->nodes)) return nullptr;
  return graph.release();
}

void shim_graph_free(Graph* graph) { delete graph; }

ggml_threadpool* shim_pool_new(int threads) {
  ggml_threadpool_params params = ggml_threadpool_params_default(threads);
  params.paused = true;
  return ggml_threadpool_new(&params);
}

// Stops the workers from polling. The next shim_forward wakes them.
void shim_pool_pause(ggml_threadpool* pool) { ggml_threadpool_pause(pool); }

void shim_pool_free(ggml_threadpool* pool) { ggml_threadpool_free(pool); }

bool shim_forward(Graph* graph, const Layer* layer, ggml_threadpool* pool, int threads, float* x,
                  int32_t* ids, float* weights, float* y) {
  graph->gate_up->src[0] = layer->gate_up;
  graph->down->src[0] = layer->down;
  graph->x->data = x;
  graph->ids->data = ids;
  graph->weights->data = weights;
  graph->y->data = y;
  ggml_cplan plan = ggml_graph_plan(graph->nodes, threads, pool);
  if (graph->work.size() < plan.work_size) graph->work.resize(plan.work_size);
  plan.work_data = graph->work.data();
  return ggml_graph_compute(graph->nodes, &plan) == GGML_STATUS_SUCCESS;
}

}  // extern "C"
