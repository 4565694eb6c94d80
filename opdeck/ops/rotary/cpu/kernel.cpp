// The rotary position embedding on the CPU.
#include <opdeck/binding.h>

namespace opdeck::rotary {
namespace {

template <class T>
OPDECK_INLINE void rotate_head(const T* x, const float* cos, const float* sin, T* y, int64_t half) {
  for_each_vector(half, [&](int64_t i, auto count) OPDECK_LAMBDA {
    const int64_t j = i + half;
    const Floats first = load(x + i, count), second = load(x + j, count);
    store(y + i, first * load(cos + i, count) - second * load(sin + i, count), count);
    store(y + j, second * load(cos + j, count) + first * load(sin + j, count), count);
  });
}

std::tuple<Tensor, Tensor, Tensor> split_rotary(Tensor qkv, Tensor cos, Tensor sin, int64_t heads,
                                                int64_t kv_heads) {
  check_floats(qkv, "qkv"), check_floats(cos, "cos"), check_floats(sin, "sin");
  OPDECK_CHECK(qkv.dim() == 3 && cos.dim() == 3, "qkv and cos must have three dimensions, not ",
               describe(qkv.sizes()), " and ", describe(cos.sizes()));
  const int64_t batch = qkv.size(0), tokens = qkv.size(1), size = cos.size(2);
  OPDECK_CHECK(size % 2 == 0, "cos must end in an even size, not ", size);
  OPDECK_CHECK(0 < std::min(heads, kv_heads) && std::max(heads, kv_heads) < 1 << 20,
               "heads and kv_heads must be from 1 to 2^20, not ", heads, " and ", kv_heads);
  const int64_t tables = cos.size(0) == 1 ? 1 : batch;
  check_shape(cos, {tables, tokens, size}, "cos");
  check_shape(sin, cos.sizes(), "sin");
  check_shape(qkv, {batch, tokens, (heads + 2 * kv_heads) * size}, "qkv");
  cos = contiguous(cos, Dtype::Float), sin = contiguous(sin, Dtype::Float);
  const Rows x(qkv, "qkv");

  const Dtype dtype = qkv.scalar_type();
  const Tensor query = empty({batch, heads, tokens, size}, dtype);
  const Tensor key = empty({batch, kv_heads, tokens, size}, dtype);
  const Tensor value = empty({batch, kv_heads, tokens, size}, dtype);
  const float *cosines = data<float>(cos), *sines = data<float>(sin);
  with_float_type(dtype, [&]<class T>(T) {
    const T* xs = x.data<T>();
    T* outputs[] = {mutable_data<T>(query), mutable_data<T>(key), mutable_data<T>(value)};
    const int64_t stride = x.stride;
    launch(size ? x.count : 0, grain_for(x.width), [=](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t sequence = row / tokens, token = row % tokens;
        const int64_t angles = (tables == 1 ? token : row) * size;
        const T* from = xs + row * stride;
        for (int part = 0; part < 3; ++part) {
          const int64_t count = part == 0 ? heads : kv_heads;
          for (int64_t head = 0; head < count; ++head, from += size) {
            T* to = outputs[part] + ((sequence * count + head) * tokens + token) * size;
            if (part == 2) {
              std::copy_n(from, size, to);
            } else {
              rotate_head(from, cosines + angles, sines + angles, to, size / 2);
            }
          }
        }
      }
    });
  });
  return {query, key, value};
}

Tensor rotate(Tensor input, Tensor cos, Tensor sin) {
  check_floats(input, "x"), check_floats(cos, "cos"), check_floats(sin, "sin");
  OPDECK_CHECK(input.dim() == 4 && cos.dim() == 4, "x and cos must have four dimensions, not ",
               describe(input.sizes()), " and ", describe(cos.sizes()));
  const int64_t middle = input.size(1), inner = input.size(2), size = input.size(3);
  OPDECK_CHECK(size % 2 == 0, "x must end in an even size, not ", size);
  const auto extent = [&](int dim) -> int64_t { return cos.size(dim) == 1 ? 1 : input.size(dim); };
  check_shape(cos, {extent(0), extent(1), extent(2), size}, "cos");
  check_shape(sin, cos.sizes(), "sin");
  cos = contiguous(cos, Dtype::Float), sin = contiguous(sin, Dtype::Float);
  const Rows x(input, "x");

  const auto step = [&](int dim) -> int64_t { return cos.size(dim) == 1 ? 0 : cos.stride(dim); };
  const int64_t outer_step = step(0), middle_step = step(1), inner_step = step(2);
  Tensor output = empty(input.sizes(), input.scalar_type());
  const float *cosines = data<float>(cos), *sines = data<float>(sin);
  with_float_type(input.scalar_type(), [&]<class T>(T) {
    const T* xs = x.data<T>();
    T* ys = mutable_data<T>(output);
    const int64_t stride = x.stride;
    launch(size ? x.count : 0, grain_for(size), [=](int64_t begin, int64_t end) {
      // A head is short, so the divisions are done once for each run of them.
      for (int64_t row = begin; row < end;) {
        const int64_t run = row / inner;
        const int64_t start = run / middle * outer_step + run % middle * middle_step;
        for (int64_t i = row % inner; i < inner && row < end; ++i, ++row) {
          const int64_t angles = start + i * inner_step;
          rotate_head(xs + row * stride, cosines + angles, sines + angles, ys + row * size,
                      size / 2);
        }
      }
    });
  });
  return output;
}

struct Pair {
  Floats first, second;
};

// `count` pairs from number `i` on. A pair is two neighbours, or two values that are `apart`.
template <class T, class Count>
OPDECK_INLINE Pair load_pairs(const T* x, int64_t i, Count count, bool neighbours, int64_t apart) {
  if (!neighbours) return {load(x + i, count), load(x + i + apart, count)};
  float both[2 * kLanes] = {};
  convert(x + 2 * i, both, 2 * count);
  Pair pair;
  OPDECK_EACH(lane, kLanes) pair.first[lane] = both[2 * lane], pair.second[lane] = both[2 * lane + 1];
  return pair;
}

template <class T, class Count>
OPDECK_INLINE void store_pairs(T* y, Pair pair, int64_t i, Count count, bool neighbours,
                               int64_t apart) {
  if (!neighbours) return store(y + i, pair.first, count), store(y + i + apart, pair.second, count);
  float both[2 * kLanes];
  OPDECK_EACH(lane, kLanes) both[2 * lane] = pair.first[lane], both[2 * lane + 1] = pair.second[lane];
  convert(both, y + 2 * i, 2 * count);
}

// The heads of a tensor with four dimensions. It is copied only if a head has gaps.
template <class T>
struct Heads {
  Tensor tensor;
  const T* values = data<T>(tensor);
  int64_t steps[3] = {tensor.stride(0), tensor.stride(1), tensor.stride(2)};

  explicit Heads(const Tensor& source)
      : tensor(source.size(3) == 1 || source.stride(3) == 1 ? source : contiguous(source)) {}

  const T* at(int64_t outer, int64_t middle, int64_t inner) const {
    return values + outer * steps[0] + middle * steps[1] + inner * steps[2];
  }
};

Tensor rotate_pairs(Tensor input, Tensor cos, Tensor sin, int64_t width, bool reads_neighbours,
                    bool writes_neighbours) {
  const Dtype dtype = input.scalar_type();
  check_floats(input, "x"), check_dtype(cos, dtype, "cos"), check_dtype(sin, dtype, "sin");
  OPDECK_CHECK(input.dim() == 4 && cos.dim() == 4, "x and cos must have four dimensions, not ",
               describe(input.sizes()), " and ", describe(cos.sizes()));
  const int64_t middle = input.size(1), inner = input.size(2), size = input.size(3);
  OPDECK_CHECK(0 < width && width <= size && width % 2 == 0, "width must be even, and from 2 to ",
               size, ", not ", width);
  const int64_t half = width / 2;
  const bool by_pair = cos.size(3) == half;
  check_shape(cos, with_last(input.sizes(), by_pair ? half : width), "cos");
  check_shape(sin, cos.sizes(), "sin");
  Tensor output = empty(input.sizes(), dtype);
  with_float_type(dtype, [&]<class T>(T) {
    const Heads<T> xs(input), cosines(cos), sines(sin);
    T* ys = mutable_data<T>(output);
    launch(input.numel() / size, grain_for(size), [=](int64_t begin, int64_t end) {
      const bool table_neighbours = writes_neighbours && !by_pair;
      const int64_t table_apart = by_pair ? 0 : half;
      int64_t a = begin / inner / middle, b = begin / inner % middle, c = begin % inner;
      for (T* y = ys + begin * size; y < ys + end * size; y += size) {
        const T *x = xs.at(a, b, c), *cosine = cosines.at(a, b, c), *sine = sines.at(a, b, c);
        for_each_vector(half, [&](int64_t i, auto count) OPDECK_LAMBDA {
          const auto times = [](Floats p, Floats q) OPDECK_LAMBDA { return round_to<T>(p * q); };
          const Pair v = load_pairs(x, i, count, reads_neighbours, half);
          const Pair co = load_pairs(cosine, i, count, table_neighbours, table_apart);
          const Pair si = load_pairs(sine, i, count, table_neighbours, table_apart);
          const Pair turned{times(v.first, co.first) - times(v.second, si.first),
                            times(v.second, co.second) + times(v.first, si.second)};
          store_pairs(y, turned, i, count, writes_neighbours, half);
        });
        std::copy(x + width, x + size, y + width);
        if (++c < inner) continue;
        c = 0;
        if (++b == middle) b = 0, ++a;
      }
    });
  });
  return output;
}

}  // namespace
}  // namespace opdeck::rotary

OPDECK_KERNELS(m) {
  m.impl("rotate", TORCH_BOX(&opdeck::rotary::rotate));
  m.impl("rotate_pairs", TORCH_BOX(&opdeck::rotary::rotate_pairs));
  m.impl("split_rotary", TORCH_BOX(&opdeck::rotary::split_rotary));
}
