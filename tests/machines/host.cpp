// Loads an op's library without torch, and runs the calls that hosted.py writes to its input.
// So the real kernels run where torch does not: under an emulator, or a sanitizer.
#include <dlfcn.h>

#include <cstdio>

#include "stand_in_torch.h"

#if defined(SANITIZED)
#include <sanitizer/asan_interface.h>
#endif

namespace {

enum Kind : int64_t { kWord, kTensor, kList, kOptional, kDtype };
enum Outcome : int64_t { kDone, kRefused };

void read_bytes(void* to, size_t count) {
  if (count && std::fread(to, 1, count, stdin) != count) std::abort();
}
int64_t read_word() {
  int64_t word;
  read_bytes(&word, sizeof word);
  return word;
}
std::string read_text() {
  std::string text(read_word(), ' ');
  read_bytes(text.data(), text.size());
  return text;
}
std::vector<int64_t> read_words() {
  std::vector<int64_t> words(read_word());
  for (int64_t& word : words) word = read_word();
  return words;
}
Dtype read_dtype() {
  const auto found = std::find(kDtypeNames.begin(), kDtypeNames.end(), read_text());
  return Dtype(found - kDtypeNames.begin());
}

void write_word(int64_t word) { std::fwrite(&word, sizeof word, 1, stdout); }
void write_bytes(const void* from, int64_t count) {
  write_word(count);
  if (count) std::fwrite(from, 1, count, stdout);
}
void write_text(const std::string& text) { write_bytes(text.data(), text.size()); }

// Makes it an error to touch the storage before, between or after the tensor's own values.
void fence([[maybe_unused]] const Array& array, [[maybe_unused]] bool on) {
#if defined(SANITIZED)
  if (!on) return ASAN_UNPOISON_MEMORY_REGION(array.storage, array.bytes);
  ASAN_POISON_MEMORY_REGION(array.storage, array.bytes);
  for (int64_t i = 0, count = array.numel(); i < count; ++i) {
    char* value = array.at(i);
    if (value < array.storage + array.bytes) ASAN_UNPOISON_MEMORY_REGION(value, array.item());
  }
#endif
}

StableIValue read_value(std::vector<Shared>& arrays) {
  const int64_t kind = read_word();
  if (kind == kWord) return read_word();
  if (kind == kDtype) return read_dtype();
  if (kind == kOptional) return reinterpret_cast<uintptr_t>(new StableIValue(read_value(arrays)));
  if (kind == kList) {
    auto* items = new List(read_word());
    for (StableIValue& item : *items) item = read_value(arrays);
    return reinterpret_cast<uintptr_t>(items);
  }
  const Shared array(new Array{read_dtype(), read_words(), read_words(), read_word()});
  array->allocate(read_word());
  read_bytes(array->storage, array->bytes);
  fence(*array, true);
  arrays.push_back(array);
  return reinterpret_cast<uintptr_t>(new_handle(array));
}

// The reply is the outcome, the outputs or the error, and then every argument's storage.
void serve_call() {
  const BoxedKernel kernel = kernels.at(read_text());
  const int64_t inputs = read_word(), outputs = read_word();
  std::vector<StableIValue> stack(std::max(inputs, outputs));
  std::vector<Shared> arrays;
  for (int64_t i = 0; i < inputs; ++i) stack[i] = read_value(arrays);
  try {
    kernel(stack.data(), inputs, outputs);
    write_word(kDone);
    for (int64_t i = 0; i < outputs; ++i) {
      const auto handle = reinterpret_cast<AtenTensorHandle>(stack[i]);
      const Array& output = *shared(handle);
      fence(output, false);
      write_text(kDtypeNames[output.dtype]);
      write_bytes(output.sizes.data(), 8 * output.sizes.size());
      write_bytes(output.data(), output.numel() * output.item());
      aoti_torch_delete_tensor_object(handle);
    }
  } catch (const std::runtime_error& error) {
    write_word(kRefused);
    write_text(error.what());
  }
  for (const Shared& array : arrays) {
    fence(*array, false);
    write_bytes(array->storage, array->bytes);
  }
}

}  // namespace

int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return std::fputs(dlerror(), stderr), 1;
  const auto add = reinterpret_cast<void* (*)(const char*, const char*)>(
      dlsym(library, "opdeck_register"));
  const auto remove = reinterpret_cast<void (*)(void*)>(dlsym(library, "opdeck_unregister"));
  void* registration = add("opdeck", "CPU");
  while (read_word()) {
    serve_call();
    std::fflush(stdout);
  }
  remove(registration);
}
