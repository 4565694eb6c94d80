"""Records the logits, ids, texts and stop tokens that llama.cpp gives for `tests/gguf_files.py`:

    python record_llama_cpp.py PREFIX

PREFIX has `include/llama.h` and `lib/libllama.so`, as conda-forge's package does. This folder's
records are from its build 9222, and Gemma 4's from the llama.cpp of llama-cpp-python 0.3.38.
"""

import ctypes
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

sys.path.insert(0, str(Path(__file__).parents[3]))
import gguf_files

WORK = Path(tempfile.mkdtemp())
# llama.cpp passes structures by value, and their fields change between its releases.
SHIM = """
#include <llama.h>
#include <string.h>
static struct llama_model *model;
static const struct llama_vocab *vocab;
static void show_errors(enum ggml_log_level level, const char *text, void *unused) {
  if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}
int load(const char *path, int vocab_only) {
  llama_log_set(show_errors, NULL);
  llama_model_free(model);
  struct llama_model_params params = llama_model_default_params();
  params.vocab_only = vocab_only;
  params.n_gpu_layers = 0;
  model = llama_model_load_from_file(path, params);
  return model ? llama_vocab_n_tokens(vocab = llama_model_get_vocab(model)) : 0;
}
int logits(int *ids, int count, float *out) {
  struct llama_context_params params = llama_context_default_params();
  params.n_ctx = 256;
  params.n_threads = params.n_threads_batch = 1;
  params.type_k = params.type_v = GGML_TYPE_F32;
  params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  struct llama_context *context = llama_init_from_model(model, params);
  int error = llama_decode(context, llama_batch_get_one(ids, count));
  memcpy(out, llama_get_logits_ith(context, -1), llama_vocab_n_tokens(vocab) * sizeof(float));
  llama_free(context);
  return error;
}
int encode(const char *text, int length, int *out, int room, int add_special) {
  return llama_tokenize(vocab, text, length, out, room, add_special, true);
}
int piece(int id, char *out, int room) {
  return llama_token_to_piece(vocab, id, out, room, 0, false);
}
int stops(int id) { return llama_vocab_is_eog(vocab, id); }
"""


class LlamaCpp:
    def __init__(self, prefix):
        flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lllama"]
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", WORK / "shim.so", *flags]
        subprocess.run(command, input=SHIM, text=True, check=True)
        self.shim = ctypes.CDLL(str(WORK / "shim.so"))

    def load(self, path, vocab_only):
        self.size = self.shim.load(bytes(path), vocab_only)
        assert self.size, path

    def last_logits(self, ids):
        ids, out = np.array(ids, np.int32), np.zeros(self.size, np.float32)
        assert self.shim.logits(ids.ctypes, len(ids), out.ctypes) == 0
        return out

    def encode(self, text, add_special=True):
        data = text.encode()
        out = np.zeros(4 * len(data) + 8, np.int32)
        return out[: self.shim.encode(data, len(data), out.ctypes, len(out), add_special)].tolist()

    def stream(self, ids):
        """The text that it prints while it generates these."""
        out, data = ctypes.create_string_buffer(1024), b""
        for id in ids:
            length = self.shim.piece(id, out, len(out))
            data += out.raw[:length]
        return data.decode(errors="replace")

    def stop_ids(self):
        return [id for id in range(self.size) if self.shim.stops(id)]


def main(prefix):
    llama, logits, lines = LlamaCpp(prefix), {}, []
    for index, (name, changes) in enumerate(gguf_files.MODELS.items()):
        llama.load(gguf_files.rewrite(WORK / f"{index}.gguf", *changes), vocab_only=False)
        logits[name] = llama.last_logits(gguf_files.IDS)[:64]
    save_file(logits, gguf_files.FOREIGN / "llama-cpp-logits.safetensors")
    for index, (name, keys) in enumerate(gguf_files.vocabularies().items()):
        llama.load(gguf_files.write(WORK / f"tokens-{index}.gguf", keys), vocab_only=True)
        ids = [llama.encode(text) for text in gguf_files.TEXTS]
        record = {"ids": ids, "texts": [*map(llama.stream, ids)], "stops": llama.stop_ids()}
        lines.append(json.dumps({name: record}, ensure_ascii=False, separators=",:")[1:-1])
    text = "{\n" + ",\n".join(lines) + "\n}\n"
    (gguf_files.FOREIGN / "llama-cpp-tokens.json").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
