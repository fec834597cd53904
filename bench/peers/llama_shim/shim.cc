// One sequence on llama.cpp, for ctypes. Functions that return int give 0 on success.

#include <cstdint>
#include <cstdio>
#include <cstring>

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

int shim_quantize(const char* source, const char* target, int bits, int threads) {
  Start();
  llama_model_quantize_params params = llama_model_quantize_default_params();
  params.ftype = bits == 8 ? LLAMA_FTYPE_MOSTLY_Q8_0 : LLAMA_FTYPE_MOSTLY_Q4_0;
  params.nthread = threads;
  return static_cast<int>(llama_model_quantize(source, target, &params));
}

Session* shim_open(const char* path) {
  Start();
  llama_model* model = llama_model_load_from_file(path, llama_model_default_params());
  return model ? new Session{model} : nullptr;
}

// Replaces the session's context, and keeps its weights.
int shim_configure(Session* session, int tokens, int threads, int flash_attention) {
  if (session->batch) llama_batch_ext_free(session->batch);
  if (session->context) llama_free(session->context);
  llama_context_params params = llama_context_default_params();
  params.n_ctx = params.n_batch = static_cast<uint32_t>(tokens);
  params.n_threads = params.n_threads_batch = threads;
  params.flash_attn_type =
      flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  session->context = llama_init_from_model(session->model, params);
  session->batch = session->context ? llama_batch_ext_init(session->context) : nullptr;
  session->position = 0;
  return session->batch ? 0 : 1;
}

int shim_vocabulary(Session* session) {
  return llama_vocab_n_tokens(llama_model_get_vocab(session->model));
}

// Forgets all but the first `length` tokens.
int shim_rewind(Session* session, int length) {
  session->position = length;
  return llama_memory_seq_rm(llama_get_memory(session->context), 0, length, -1) ? 0 : 1;
}

// Appends `count` tokens and writes the logits of the last `outputs` of them.
int shim_run(Session* session, const int32_t* tokens, int count, int outputs, float* logits) {
  llama_batch_ext_clear(session->batch);
  for (int i = 0; i < count; ++i, ++session->position) {
    const int32_t index = llama_batch_ext_add_token(session->batch, 0, tokens[i]);
    if (index < 0) return index;
    llama_batch_ext_set_pos(session->batch, index, &session->position);
    llama_batch_ext_set_output_logits(session->batch, index, i >= count - outputs);
  }
  if (int status = llama_process(session->context, LLAMA_PROCESS_TYPE_DECODE, session->batch)) {
    return status;
  }
  const size_t values = static_cast<size_t>(outputs) * shim_vocabulary(session);
  std::memcpy(logits, llama_get_logits(session->context), values * sizeof(float));
  return 0;
}

}  // extern "C"
