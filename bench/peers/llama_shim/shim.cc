// Sequences of equal length on llama.cpp, for ctypes. Functions that return int give 0 on success.

#include <cstdint>
#include <cstdio>
#include <cstring>

#include "ggml-backend.h"
#include "ggml.h"
#include "gguf.h"
#include "llama.h"

namespace {

struct Session {
  llama_model* model = nullptr;
  llama_context* context = nullptr;
  llama_batch_ext* batch = nullptr;
  llama_pos position = 0;
};

void Start() {
  llama_log_set(
      [](ggml_log_level level, const char* text, void*) {
        if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
      },
      nullptr);
  llama_backend_init();
}

}  // namespace

extern "C" {

int shim_quantize(const char* source, const char* target, int file_type, int threads) {
  Start();
  llama_model_quantize_params params = llama_model_quantize_default_params();
  params.ftype = static_cast<llama_ftype>(file_type);
  params.nthread = threads;
  return static_cast<int>(llama_model_quantize(source, target, &params));
}

// Returns the bytes written, which are fewer than those read.
size_t shim_quantize_rows(int type, const float* values, void* blocks, int rows, int columns) {
  return ggml_quantize_chunk(static_cast<ggml_type>(type), values, blocks, 0, rows, columns,
                             nullptr);
}

// Calls `visit` with the name, the bytes and the number of stacked matrices of each tensor.
int shim_tensors(const char* path, void (*visit)(const char*, size_t, int64_t)) {
  ggml_context* tensors = nullptr;
  gguf_context* file = gguf_init_from_file(path, {/*no_alloc=*/true, &tensors});
  if (!file) return 1;
  for (auto* t = ggml_get_first_tensor(tensors); t; t = ggml_get_next_tensor(tensors, t)) {
    visit(t->name, ggml_nbytes(t), t->ne[2]);
  }
  gguf_free(file);
  ggml_free(tensors);
  return 0;
}

// With `repack`, weights move to the buffers that suit this CPU: interleaved rows, or AMX's tiles.
// With a GPU, only the tensors that match `on_cpu` stay on the CPU; without one it is null.
Session* shim_open(const char* path, int repack, const char* on_cpu) {
  Start();
  llama_model_params params = llama_model_default_params();
  params.use_extra_bufts = repack;
  const llama_model_tensor_buft_override overrides[] = {{on_cpu, ggml_backend_cpu_buffer_type()},
                                                        {}};
  if (on_cpu) {
    params.tensor_buft_overrides = overrides;
    params.split_mode = LLAMA_SPLIT_MODE_NONE;
    // Weights that are neither mapped nor repacked are page-locked, and reach the GPU fastest.
    params.load_mode = LLAMA_LOAD_MODE_NONE;
    params.no_host = repack;
  }
  llama_model* model = llama_model_load_from_file(path, params);
  return model ? new Session{model} : nullptr;
}

void shim_release_context(Session* session) {
  if (session->batch) llama_batch_ext_free(session->batch);
  if (session->context) llama_free(session->context);
  *session = {session->model};
}

// Gives the session an empty context, for `sequences` of `tokens` each.
int shim_configure(Session* session, int sequences, int tokens, int micro_batch,
                   int flash_attention) {
  shim_release_context(session);
  llama_context_params params = llama_context_default_params();
  params.n_ctx = params.n_batch = static_cast<uint32_t>(sequences * tokens);
  params.n_seq_max = static_cast<uint32_t>(sequences);
  params.n_ubatch = static_cast<uint32_t>(micro_batch);
  params.flash_attn_type =
      flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  session->context = llama_init_from_model(session->model, params);
  session->batch = session->context ? llama_batch_ext_init(session->context) : nullptr;
  return session->batch ? 0 : 1;
}

int shim_set_threads(Session* session, int threads) {
  llama_set_n_threads(session->context, threads, threads);
  return 0;
}

int shim_vocabulary(Session* session) {
  return llama_vocab_n_tokens(llama_model_get_vocab(session->model));
}

// Forgets all but the first `length` tokens of each sequence.
int shim_rewind(Session* session, int length) {
  session->position = length;
  return llama_memory_seq_rm(llama_get_memory(session->context), -1, length, -1) ? 0 : 1;
}

// The state is the cache of the first sequence.
size_t shim_state_bytes(Session* session) { return llama_state_seq_get_size(session->context, 0); }

int shim_save_state(Session* session, uint8_t* state, size_t bytes) {
  return llama_state_seq_get_data(session->context, state, bytes, 0) == bytes ? 0 : 1;
}

int shim_restore_state(Session* session, const uint8_t* state, size_t bytes, int sequence) {
  return llama_state_seq_set_data(session->context, state, bytes, sequence) == bytes ? 0 : 1;
}

// Appends `count` tokens to each sequence, and writes the logits of the last `outputs` of each.
int shim_run(Session* session, const int32_t* tokens, int sequences, int count, int outputs,
             float* logits) {
  llama_batch_ext_clear(session->batch);
  for (int sequence = 0; sequence < sequences; ++sequence) {
    for (int i = 0; i < count; ++i) {
      const int32_t index = llama_batch_ext_add_token(session->batch, sequence, *tokens++);
      if (index < 0) return index;
      const llama_pos position = session->position + i;
      llama_batch_ext_set_pos(session->batch, index, &position);
      llama_batch_ext_set_output_logits(session->batch, index, i >= count - outputs);
    }
  }
  session->position += count;
  if (int status = llama_process(session->context, LLAMA_PROCESS_TYPE_DECODE, session->batch)) {
    return status;
  }
  const size_t values = static_cast<size_t>(sequences) * outputs * shim_vocabulary(session);
  std::memcpy(logits, llama_get_logits(session->context), values * sizeof(float));
  return 0;
}

}  // extern "C"
