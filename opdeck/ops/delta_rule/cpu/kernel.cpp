// The gated delta rule on the CPU: checks, dtypes and threads around core.h.
#include <opdeck/binding.h>
#include <opdeck/exp.h>

#include "../../_common/in_place.h"
#include "core.h"

namespace opdeck::delta_rule {
namespace {

constexpr int64_t kTokensAtATime = 64;

// A tensor of [batch, tokens, heads] rows or single values, with any dtype and any such strides.
class ByHead {
 public:
  explicit ByHead(const Tensor& source)
      : tensor_(source.dim() == 4 && source.size(3) > 1 && source.stride(3) != 1
                    ? contiguous(source)
                    : source),
        start_(tensor_.const_data_ptr()),
        dtype_(tensor_.scalar_type()),
        strides_{tensor_.stride(0), tensor_.stride(1), tensor_.stride(2)} {}

  // Reads `n` values of each of `count` tokens, from `column` on, into rows `pitch` apart.
  __attribute__((noinline)) void read(int64_t sequence, int64_t token, int64_t head, int64_t column,
                                      int64_t count, int64_t n, float* to, int64_t pitch) const {
    if (n == 0) return;
    const int64_t first =
        sequence * strides_[0] + token * strides_[1] + head * strides_[2] + column;
    with_float_type(dtype_, [&]<class T>(T) {
      const T* from = static_cast<const T*>(start_) + first;
      for (int64_t t = 0; t < count; ++t) convert(from + t * strides_[1], to + t * pitch, n);
    });
  }

 private:
  Tensor tensor_;
  const void* start_;
  Dtype dtype_;
  int64_t strides_[3];
};

struct Sizes {
  int64_t batch, tokens, key_heads, heads, key_size, value_size;
};

Sizes checked_sizes(const Tensor& query, const Tensor& key, const Tensor& value,
                    const Tensor& log_decay, const Tensor& beta, const Tensor& state) {
  check_floats(query, "query");
  check_dtype(key, query.scalar_type(), "key");
  check_dtype(value, query.scalar_type(), "value");
  check_floats(log_decay, "log_decay");
  check_floats(beta, "beta");
  OPDECK_CHECK(query.dim() == 4 && value.dim() == 4,
               "query and value must have four dimensions, not ", describe(query.sizes()), " and ",
               describe(value.sizes()));
  const Sizes n{query.size(0), query.size(1), query.size(2),
                value.size(2), query.size(3), value.size(3)};
  OPDECK_CHECK(n.key_heads > 0 && n.heads % n.key_heads == 0, "value's ", n.heads,
               " heads must be a multiple of query's ", n.key_heads);
  check_shape(key, query.sizes(), "key");
  check_shape(value, {n.batch, n.tokens, n.heads, n.value_size}, "value");
  check_shape(log_decay, {n.batch, n.tokens, n.heads}, "log_decay");
  check_shape(beta, {n.batch, n.tokens, n.heads}, "beta");
  check_dtype(state, Dtype::Float, "state");
  check_shape(state, {n.batch, n.heads, n.key_size, n.value_size}, "state");
  check_writable(state, "state");
  return n;
}

// One call's work. Its items are the tiles of each head of each sequence.
struct Job {
  Sizes n;
  ByHead query, key, value, log_decay, beta;
  float scale;
  bool normalize;
  float* state;
  void* output;
  Dtype dtype;

  int64_t tiles() const { return divide_up(n.value_size, kColumns); }
  int64_t run_length() const { return std::min(n.tokens, kTokensAtATime); }

  // In floats, and in whole cache lines.
  int64_t scratch_size() const {
    const int64_t each_token = tiles() * kColumns + 2 * n.key_size + 2;
    return divide_up(n.key_size * kColumns + run_length() * each_token, 16) * 16;
  }

  void run(int64_t begin, int64_t end, float* memory) const {
    while (begin < end) {
      const int64_t first = begin % tiles(), count = std::min(tiles() - first, end - begin);
      run_head(begin / tiles(), first * kColumns,
               std::min((first + count) * kColumns, n.value_size), memory);
      begin += count;
    }
  }

  void run_head(int64_t index, int64_t first_column, int64_t end_column, float* memory) const {
    const int64_t sequence = index / n.heads, head = index % n.heads;
    const int64_t key_head = head / (n.heads / n.key_heads), rows = n.key_size;
    const int64_t columns = end_column - first_column,
                  pitch = divide_up(columns, kColumns) * kColumns;
    Tokens tokens{0, rows, pitch};
    tokens.values = memory + rows * kColumns;
    tokens.queries = tokens.values + run_length() * pitch;
    tokens.keys = tokens.queries + run_length() * rows;
    tokens.decays = tokens.keys + run_length() * rows;
    tokens.betas = tokens.decays + run_length();
    // Lanes past the last column are computed and dropped. Zeros keep slow subnormals out of them.
    if (columns < pitch) std::fill_n(tokens.values, run_length() * pitch, 0.0f);

    for (int64_t start = 0; start < n.tokens; start += kTokensAtATime) {
      const int64_t count = tokens.count = std::min(n.tokens - start, kTokensAtATime);
      query.read(sequence, start, key_head, 0, count, rows, tokens.queries, rows);
      key.read(sequence, start, key_head, 0, count, rows, tokens.keys, rows);
      value.read(sequence, start, head, first_column, count, columns, tokens.values, pitch);
      log_decay.read(sequence, start, head, 0, count, 1, tokens.decays, 1);
      beta.read(sequence, start, head, 0, count, 1, tokens.betas, 1);
      for (int64_t t = 0; t < count; ++t) {
        rescale(tokens.queries + t * rows, rows, scale, normalize);
        rescale(tokens.keys + t * rows, rows, 1, normalize);
        tokens.decays[t] = exp(splat(tokens.decays[t]))[0];
      }

      for (int64_t column = first_column; column < end_column; column += kColumns) {
        // An empty state has no address to add to.
        const int64_t at = rows ? index * rows * n.value_size + column : 0;
        // The next head's state is read in order, which memory serves sooner than a tile's strides.
        const uintptr_t prefetch_at = reinterpret_cast<uintptr_t>(state) +
                                      ((index + 1) * n.value_size + column) * rows * sizeof(float);
        advance(tokens, tokens.values + (column - first_column), state + at, n.value_size,
                std::min(kColumns, end_column - column), reinterpret_cast<Floats*>(memory),
                reinterpret_cast<const void*>(prefetch_at));
      }

      with_float_type(dtype, [&]<class T>(T) {
        for (int64_t t = 0; t < count; ++t) {
          const int64_t row = (sequence * n.tokens + start + t) * n.heads + head;
          T* to = static_cast<T*>(output) + row * n.value_size + first_column;
          convert(tokens.values + t * pitch, to, columns);
        }
      });
    }
  }
};

void run(const Job& job) {
  const Sizes& n = job.n;
  const int64_t items = n.batch * n.heads * job.tiles();
  const int64_t grain = grain_for(n.tokens * n.key_size * kColumns);
  const int64_t parts = std::min(thread_count(), divide_up(items, grain)),
                scratch_size = job.scratch_size();
  const Scratch<float> scratch(parts * scratch_size);
  launch(parts, 1, [=, memory = scratch.get()](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      job.run(items * part / parts, items * (part + 1) / parts, memory + part * scratch_size);
    }
  });
}

Tensor gated_delta_rule_(Tensor query, Tensor key, Tensor value, Tensor log_decay, Tensor beta,
                         double scale, bool normalize, Tensor state) {
  const Sizes n = checked_sizes(query, key, value, log_decay, beta, state);
  const Tensor output = empty(value.sizes(), value.scalar_type());
  if (output.numel() == 0) return output;
  update_in_place(state, Dtype::Float, [&](const Tensor& dense) {
    run({n, ByHead(query), ByHead(key), ByHead(value), ByHead(log_decay), ByHead(beta),
         static_cast<float>(scale), normalize, mutable_data<float>(dense),
         output.mutable_data_ptr(), output.scalar_type()});
  });
  return output;
}

}  // namespace
}  // namespace opdeck::delta_rule

OPDECK_KERNELS(m) {
  m.impl("gated_delta_rule_", TORCH_BOX(&opdeck::delta_rule::gated_delta_rule_));
}
