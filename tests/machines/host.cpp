// Loads an op's library without torch, and runs the calls that hosted.py writes to its input.
// So the real kernels run where torch does not: under an emulator, or a sanitizer.
// Given the replay op's library too, it records each call as a graph, and replays that.
// Each tensor is allocated at its exact size, the gaps between strided values are poisoned, new
// outputs are filled with NaN, and work is split over three threads. There are no torch operators
// here, so a graph's calls through the dispatcher do not run.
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

void* op_library = nullptr;
void* replay_library = nullptr;

// The libraries' own types are opaque pointers here.
template <class Result = void, class... Arguments>
__attribute__((no_sanitize("function"))) Result call(void* library, const char* name, Arguments... arguments) {
  return reinterpret_cast<Result (*)(Arguments...)>(dlsym(library, name))(arguments...);
}

void record_and_replay(BoxedKernel kernel, StableIValue* stack, int64_t inputs, int64_t outputs) {
  const std::shared_ptr<void> program(
      call<void*>(replay_library, "opdeck_new_program"), [](void* ended) {
        call(op_library, "opdeck_record_into", static_cast<void*>(nullptr));
        call(replay_library, "opdeck_delete_program", ended);
      });
  call(replay_library, "opdeck_begin_step", program.get(), static_cast<void*>(nullptr), 0L, 0L);
  call(op_library, "opdeck_record_into", program.get());
  kernel(stack, inputs, outputs);
  call(op_library, "opdeck_record_into", static_cast<void*>(nullptr));
  if (call<int64_t>(replay_library, "opdeck_run", program.get(), 0L) == 1) return;
  for (int64_t i = 0; i < outputs; ++i) {
    aoti_torch_delete_tensor_object(reinterpret_cast<AtenTensorHandle>(stack[i]));
  }
  throw TorchError{"opdeck: the replay stopped at this step"};
}

// The reply is the outcome, the outputs or the error, and then every argument's storage.
void serve_call() {
  const BoxedKernel kernel = kernels.at(read_text());
  const int64_t inputs = read_word(), outputs = read_word();
  std::vector<StableIValue> stack(std::max(inputs, outputs));
  std::vector<Shared> arrays;
  for (int64_t i = 0; i < inputs; ++i) stack[i] = read_value(arrays);
  try {
    replay_library ? record_and_replay(kernel, stack.data(), inputs, outputs)
                   : kernel(stack.data(), inputs, outputs);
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
  } catch (const TorchError& error) {
    write_word(kRefused);
    write_text(error.message);
  }
  for (const Shared& array : arrays) {
    fence(*array, false);
    write_bytes(array->storage, array->bytes);
  }
}

}  // namespace

int main(int count, char** arguments) {
  op_library = dlopen(arguments[1], RTLD_NOW);
  if (count > 2) replay_library = dlopen(arguments[2], RTLD_NOW);
  if (const char* error = dlerror()) return std::fputs(error, stderr), 1;
  void* registration = call<void*>(op_library, "opdeck_register", "opdeck", "CPU");
  while (read_word()) {
    serve_call();
    std::fflush(stdout);
  }
  call(op_library, "opdeck_unregister", registration);
}
