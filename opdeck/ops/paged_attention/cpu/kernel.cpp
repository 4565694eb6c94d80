// Paged attention on the CPU: argument checks and threading. The arithmetic is ops/attention's.
#include <opdeck/binding.h>

#include <cstring>

#include "../../_common/in_place.h"
#include "../../attention/cpu/tensors.h"
#include "pages.h"
#include "schedule.h"

namespace opdeck::attention {
namespace {

Indices indices_of(const Tensor& matrix) {
  return {data<int64_t>(matrix), matrix.stride(0), matrix.stride(1)};
}

template <class Stored>
Pages<Stored> pages_of(const Strided& pages, int64_t size) {
  return {{data<Stored>(pages.tensor), pages.strides[2], size}, pages.strides[0], pages.strides[1]};
}

Tensor run(const Tensor& query, const Tensor& keys, const Tensor& values, const Paging& paging,
           float scale, float cap, const OptionalTensor& given_sinks) {
  const int64_t batch = query.size(0), heads = query.size(1), length = query.size(2);
  const int64_t kv_heads = keys.size(1), group = heads / kv_heads, rows = length * group;
  const int64_t key_size = head_size(keys), value_size = head_size(values);
  const Tensor output = empty({batch, length, heads * value_size}, query.scalar_type());
  if (!output.numel()) {
    launch([paging] { paging.check(); });
    return output;
  }

  const Scratch<Schedule> schedule_memory(1);
  const Scratch<Sequence> order_memory(batch);
  const Scratch<HeadRange> pieces_memory(batch * kv_heads);
  Schedule* schedule = schedule_memory.get();
  HeadRange* pieces = pieces_memory.get();
  const int64_t threads = thread_count();
  launch([=, order = order_memory.get()] {
    paging.check();
    new (schedule) Schedule(paging, kv_heads, rows, threads, order, pieces);
  });
  // A graph takes all threads: they are already running, and the lengths are unknown at capture.
  int64_t parts = std::min(threads, batch * kv_heads * divide_up(rows, kRows));
  if (!recorder) {
    const int64_t worthwhile = schedule->scores / grain_for(heads * (key_size + value_size));
    parts = std::min(parts, worthwhile + 1);
  }
  const Strided q(query), k(keys), v(values);
  const Sinks sinks(given_sinks);

  with_types(query, keys, [&]<class T, class Stored>(T, Stored) {
    const auto query_at = [=, outputs = mutable_data<T>(output), queries = q.rows<T>(),
                           sink_of = sinks.of_queries<T>(heads, length)](int64_t b, int64_t h,
                                                                         int64_t t) -> Query<T> {
      const Range seen = paging.visible(b, t);
      T* into = outputs + ((b * length + t) * heads + h) * value_size;
      const float sink = seen.end ? sink_of(b, h, t) : kNoSink;
      return {queries(b, h, t), nullptr, nullptr, into, seen, sink};
    };
    const auto all_keys = pages_of<Stored>(k, key_size);
    const auto all_values = pages_of<Stored>(v, value_size);
    launch(parts, 1, [=](int64_t, int64_t) {
      const int64_t panel = schedule->panel, panels = divide_up(rows, panel);
      const int64_t items = schedule->pieces * panels;
      int64_t item = schedule->take();
      if (item >= items) return;
      // Allocated here, so that its size follows the actual lengths and not the table's width.
      const Sizes sizes{key_size, value_size, schedule->widest, scale, cap};
      const Scratch<float> scratch(sizes.scratch(schedule->max_heads * panel));
      for (; item < items; item = schedule->take()) {
        const auto [b, first_head, head_count] = pieces[item / panels];
        const int64_t first = (panels - 1 - item % panels) * panel;  // later queries see more
        const int64_t count = std::min(panel, rows - first);
        Query<T> queries[kMaxQueries], *next = queries;
        for (int64_t kv_head = first_head; kv_head < first_head + head_count; ++kv_head) {
          for (int64_t r = first; r < first + count; ++r) {
            *next++ = query_at(b, kv_head * group + r % group, r / group);
          }
        }
        const PagedHeads<Stored> own{paging, all_keys, all_values, b, first_head, head_count};
        attend(queries, count, own, sizes, scratch.get());
      }
    });
  });
  return output;
}

void check_pages(const Tensor& keys, const Tensor& values) {
  const Dtype stored = keys.scalar_type();
  OPDECK_CHECK(is_float(stored) || is_packed(keys),
               "keys must be float32, bfloat16, float16 or uint8, not ", stored);
  check_dtype(keys, stored, "keys"), check_dtype(values, stored, "values");
  OPDECK_CHECK(keys.dim() == 4 && keys.size(0) > 0 && keys.size(1) > 0 && keys.size(2) > 0,
               "keys must be [pages, kv_heads, page_size, size], with at least one token, not ",
               describe(keys.sizes()));
  const int64_t size = values.dim() == 4 ? values.size(3) : keys.size(3);
  check_shape(values, {keys.size(0), keys.size(1), keys.size(2), size}, "values");
  check_packing(keys), check_packing(values);
}

void check_matrix(const Tensor& indices, const char* name) {
  check_dtype(indices, Dtype::Long, name);
  OPDECK_CHECK(indices.dim() == 2, name, " must have two dimensions, not ",
               describe(indices.sizes()));
}

Tensor paged_attention(Tensor query, Tensor keys, Tensor values, Tensor table, Tensor starts,
                       Tensor ends, double scale, double cap, OptionalTensor sinks) {
  check_floats(query, "query");
  check_pages(keys, values);
  OPDECK_CHECK(keys.scalar_type() != Dtype::Float || query.scalar_type() == Dtype::Float,
               "float32 keys need a query in float32, not in ", query.scalar_type());
  OPDECK_CHECK(query.dim() == 4, "query must have four dimensions, not ", describe(query.sizes()));
  const int64_t batch = query.size(0), heads = query.size(1), length = query.size(2);
  OPDECK_CHECK(heads % keys.size(1) == 0, "the keys' ", keys.size(1),
               " heads must divide query's ", heads);
  check_shape(query, {batch, heads, length, head_size(keys)}, "query");
  check_matrix(table, "table"), check_shape(table, {batch, table.size(1)}, "table");
  check_dtype(starts, Dtype::Long, "starts"), check_shape(starts, {batch, length}, "starts");
  check_dtype(ends, Dtype::Long, "ends"), check_shape(ends, {batch, length}, "ends");
  OPDECK_CHECK(cap >= 0, "softcap must not be negative");
  check_sinks(query, sinks);
  const Paging paging{indices_of(table), indices_of(starts), indices_of(ends), batch,
                    length,            table.size(1),      keys.size(0),     keys.size(2)};
  return run(query, keys, values, paging, float(scale), float(cap), sinks);
}

struct Slot {
  int64_t page, place;
};

// Copies new tokens into pages, with strides in bytes.
struct Writer {
  Tensor source;
  char* pages;
  const char* tokens;
  int64_t to[4], from[4], width, unit;

  Writer(const Tensor& into, const Tensor& new_tokens)
      : source(new_tokens), pages(mutable_data<char>(into)), tokens(data<char>(source)) {
    width = into.size(3), unit = into.element_size();
    for (int d = 0; d < 4; ++d) to[d] = into.stride(d) * unit, from[d] = source.stride(d) * unit;
  }

  void write_head(int64_t head, const Slot* slots, int64_t batch, int64_t length) const {
    if (width == 0) return;
    const bool is_dense = to[3] == unit && from[3] == unit;
    for (int64_t b = 0; b < batch; ++b) {
      for (int64_t t = 0; t < length; ++t, ++slots) {
        char* row = pages + slots->page * to[0] + head * to[1] + slots->place * to[2];
        const char* token = tokens + b * from[0] + head * from[1] + t * from[2];
        if (is_dense) {
          std::memmove(row, token, width * unit);
          continue;
        }
        for (int64_t i = 0; i < width; ++i) {
          std::memmove(row + i * to[3], token + i * from[3], unit);
        }
      }
    }
  }
};

bool may_overlap(const Tensor& first, const Tensor& second) {
  const auto span = [](const Tensor& tensor) {
    int64_t last = 0;
    for (int d = 0; d < 4; ++d) last += (tensor.size(d) - 1) * tensor.stride(d);
    const auto begin = reinterpret_cast<uintptr_t>(data<char>(tensor));
    return std::pair(begin, begin + (last + 1) * tensor.element_size());
  };
  if (!first.numel() || !second.numel()) return false;
  const auto a = span(first), b = span(second);
  return a.first < b.second && b.first < a.second;
}

// New tokens that are a view of the pages are read before any slot is written.
Tensor copy_if_overlapping(const Tensor& tokens, const Tensor& keys, const Tensor& values) {
  if (!may_overlap(tokens, keys) && !may_overlap(tokens, values)) return tokens;
  const Tensor copy = allocate(tokens.sizes(), tokens.scalar_type());
  copy_into(copy, tokens);
  return copy;
}

void write_pages_(Tensor keys, Tensor values, Tensor new_keys, Tensor new_values, Tensor slots) {
  check_pages(keys, values);
  check_writable(keys, "keys"), check_writable(values, "values");
  check_matrix(slots, "slots");
  const int64_t batch = slots.size(0), length = slots.size(1), heads = keys.size(1);
  check_dtype(new_keys, keys.scalar_type(), "new_keys");
  check_shape(new_keys, {batch, heads, length, keys.size(3)}, "new_keys");
  check_dtype(new_values, keys.scalar_type(), "new_values");
  check_shape(new_values, {batch, heads, length, values.size(3)}, "new_values");

  // All slots are checked before any is written, and what is used is the copy that was checked.
  const Scratch<Slot> memory(batch * length);
  Slot* checked = memory.get();
  const int64_t page_size = keys.size(2), places = keys.size(0) * page_size;
  launch([=, given = indices_of(slots)] {
    for (int64_t b = 0; b < batch; ++b) {
      for (int64_t t = 0; t < length; ++t) {
        const int64_t slot = given(b, t);
        OPDECK_CHECK(0 <= slot && slot < places, "index ", slot, " is out of range for ", places,
                     " slots");
        checked[b * length + t] = {slot / page_size, slot % page_size};
      }
    }
  });
  // Each head is written by one thread, so two tokens with the same slot do not race.
  const Writer key_writer(keys, copy_if_overlapping(new_keys, keys, values));
  const Writer value_writer(values, copy_if_overlapping(new_values, keys, values));
  const int64_t grain = grain_for(batch * length * (keys.size(3) + values.size(3)));
  launch(heads, grain, [=](int64_t begin, int64_t end) {
    for (int64_t head = begin; head < end; ++head) {
      key_writer.write_head(head, checked, batch, length);
      value_writer.write_head(head, checked, batch, length);
    }
  });
}

}  // namespace
}  // namespace opdeck::attention

OPDECK_KERNELS(m) {
  m.impl("paged_attention", TORCH_BOX(&opdeck::attention::paged_attention));
  m.impl("write_pages_", TORCH_BOX(&opdeck::attention::write_pages_));
}
