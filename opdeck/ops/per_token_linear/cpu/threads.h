// Divides a product, or a feed-forward block's two, among threads.
//
// With few rows this is the `linear` op's scheme, on the same `launch_balanced`. With many, a
// thread keeps its rows through both products and the activation, for which `linear` has no
// counterpart.
#pragma once

#include <opdeck/binding.h>

#include "../../_common/activations.h"
#include "products.h"
#include "rounding.h"

namespace opdeck::per_token {

// With fewer rows each, threads divide the weights instead of all reading all of them.
constexpr int64_t kMinRowsPerThread = 96;
// So many bytes of a thread's rows stay in the second-level cache while the weights stream past.
constexpr int64_t kBytesInCache = 600 << 10;
// Below so many rows at a time, fetching the weights takes longer than multiplying by them.
constexpr int64_t kMinRowsPerPass = 48, kMinClaim = 24, kMaxClaim = 96;

struct Layer {
  const uint8_t* tiles;
  const float* bias;
  int64_t out_features;

  int64_t panels() const { return divide_up(out_features, kColumnsInPanel); }
};

// Layers with one input, whose results lie side by side.
struct Product {
  Format format;
  std::vector<Layer> layers;
  int64_t width = 0, panels = 0;

  void add(Layer layer) {
    layers.push_back(layer), width += layer.out_features, panels += layer.panels();
  }
};

// A product, or two with an activation between them.
struct Chain {
  Product first;
  std::optional<Product> second;
  int64_t kind = activation::kIdentity;

  int64_t width() const { return second ? second->width : first.width; }
  int64_t widest_input() const { return std::max(first.format.width(), second ? first.width : 0); }
  // Rows that lay a power of two apart would compete for a few of the cache's sets.
  int64_t hidden_stride() const { return second ? first.width + kBlock : 0; }
};

// Working memory for some rows of a chain. Nearly all the space for outliers stays untouched.
template <class T>
struct Workspace {
  T* hidden;
  Band* bands;
  Block* blocks;
  Outlier* outliers;

  // `rows` is a multiple of kMaxRows, and the result one of kLine.
  static int64_t bytes(const Chain& chain, int64_t rows) {
    const int64_t width = chain.widest_input();
    const int64_t of_band = sizeof(Band) + width / kBlock * sizeof(Block);
    const int64_t of_row = chain.hidden_stride() * sizeof(T) + width * sizeof(Outlier);
    return divide_up(rows / kMaxRows * of_band + rows * of_row, kLine) * kLine;
  }
  Workspace(char* memory, const Chain& chain, int64_t rows)
      : hidden(reinterpret_cast<T*>(memory)),
        bands(reinterpret_cast<Band*>(hidden + rows * chain.hidden_stride())),
        blocks(reinterpret_cast<Block*>(bands + rows / kMaxRows)),
        outliers(
            reinterpret_cast<Outlier*>(blocks + rows / kMaxRows * chain.widest_input() / kBlock)) {}
};

// `rows` rows in bands whose sizes differ by at most one, since a very short band is slow.
struct Bands {
  int64_t rows, count = divide_up(rows, kMaxRows);

  int64_t first_row(int64_t band) const { return rows * band / count; }
};

template <class T>
struct Strided {
  T* data;
  int64_t stride;

  T* operator[](int64_t row) const { return data + row * stride; }
  Strided from(int64_t row) const { return {(*this)[row], stride}; }
};

template <class T>
void activate_in_place(int64_t kind, T* row, int64_t width) {
  for_several_vectors(width, [&](int64_t i, auto values, auto count) OPDECK_LAMBDA {
    OPDECK_EACH(v, int(values.size())) values[v] = load(row + i + v * kLanes, count);
    activation::activate(kind, values);
    OPDECK_EACH(v, int(values.size())) store(row + i + v * kLanes, values[v], count);
  });
}

// Applies the chain to the rows, in steps. run(items, grain, body) calls body(begin, end) on all of
// a step's items before the next starts. A product's items are its panels, for each of `parts` runs
// of rows.
template <class T, class Run>
void apply_in_steps(const std::shared_ptr<const Chain>& chain, Strided<const T> x, int64_t rows,
                    Strided<T> y, const Workspace<T> workspace, int64_t parts, Run run) {
  const Bands bands{rows};
  const Strided<T> hidden{workspace.hidden, chain->hidden_stride()};
  const auto apply = [&](const Product* product, Strided<const T> from, Strided<T> to) {
    const Format format = product->format;
    const bool is_hidden = product != &chain->first;
    run(bands.count, grain_for(4 * kMaxRows * format.width()), [=](int64_t band, int64_t end) {
      for (; band < end; ++band) {
        const int64_t first = bands.first_row(band), last = bands.first_row(band + 1);
        if (is_hidden) {
          for (int64_t r = first; r < last; ++r) {
            activate_in_place(chain->kind, hidden[r], format.width());
          }
        }
        round_band(from[first], from.stride, last - first, format,
                   workspace.blocks + band * format.blocks_in_row(),
                   workspace.outliers + band * kMaxRows * format.width(), workspace.bands[band]);
      }
    });
    const int64_t each = divide_up(bands.count, parts);
    const int64_t grain = grain_for(each * kMaxRows * format.width() * kColumnsInPanel / 2);
    const int64_t items = divide_up(bands.count, each) * product->panels;
    run(items, grain, [=, owner_of_product = chain](int64_t at, int64_t end) {
      for (; at < end; ++at) {
        const int64_t band = at / product->panels * each;
        const Layer* layer = product->layers.data();
        T* row = to[bands.first_row(band)];
        int64_t panel = at % product->panels;
        for (; panel >= layer->panels(); panel -= layer++->panels()) row += layer->out_features;
        const int64_t column = panel * kColumnsInPanel;
        multiply_panel(workspace.bands + band, std::min(each, bands.count - band),
                       layer->tiles + panel * kTilesInPanel * format.tile_bytes(),
                       layer->bias ? layer->bias + column : nullptr,
                       std::min<int64_t>(kColumnsInPanel, layer->out_features - column), format,
                       row + column, to.stride);
      }
    });
  };
  apply(&chain->first, x, chain->second ? hidden : y);
  if (chain->second) apply(&*chain->second, {hidden.data, hidden.stride}, y);
}

constexpr int64_t in_whole_bands(int64_t rows) { return divide_up(rows, kMaxRows) * kMaxRows; }

template <class T>
int64_t rows_in_cache(const Chain& chain) {
  const int64_t bytes = chain.widest_input() + chain.hidden_stride() * sizeof(T);
  return in_whole_bands(std::max(kBytesInCache / bytes, kMinRowsPerPass));
}

// For few rows: all threads work on each step.
template <class T>
void share_steps(const std::shared_ptr<const Chain>& chain, Strided<const T> x, int64_t rows,
                 Strided<T> y) {
  const int64_t parts = std::clamp<int64_t>(rows / kMinRowsPerThread, 1, thread_count());
  const Scratch<char> scratch(Workspace<T>::bytes(*chain, in_whole_bands(rows)));
  const Workspace<T> workspace(scratch.get(), *chain, in_whole_bands(rows));
  const auto run = [](int64_t items, int64_t grain, const auto& body) {
    launch_balanced(items, grain, body);
  };
  apply_in_steps(chain, x, rows, y, workspace, parts, run);
}

// For many rows: each thread claims some and takes them through every step, so none waits for
// another. It starts on the share that other operators give it too, which is in its cache, and then
// steals from the others. Claims shrink towards a share's end, so that the threads finish together.
template <class T>
void share_rows(const std::shared_ptr<const Chain>& chain, Strided<const T> x, int64_t rows,
                Strided<T> y) {
  const int64_t threads = thread_count(), most = std::min(rows_in_cache<T>(*chain), kMaxClaim);
  const int64_t bytes = Workspace<T>::bytes(*chain, most);
  const Scratch<char> scratch(threads * bytes);
  char* memory = scratch.get();
  struct alignas(64) Progress {
    std::atomic<int64_t> taken;
  };
  const auto shares = std::make_shared<std::vector<Progress>>(threads);
  launch([shares] {
    for (Progress& share : *shares) share.taken = 0;
  });
  launch(threads, 1, [=](int64_t own, int64_t) {
    const Workspace<T> workspace(memory + own * bytes, *chain, most);
    const auto run = [](int64_t items, int64_t, const auto& body) { body(0, items); };
    for (int64_t visited = 0; visited < threads; ++visited) {
      const int64_t share = (own + visited) % threads;
      const int64_t start = rows * share / threads, end = rows * (share + 1) / threads;
      std::atomic<int64_t>& taken = (*shares)[share].taken;
      while (true) {
        const int64_t wanted = threads == 1 ? most : (end - start - taken) / 2;
        const int64_t count = in_whole_bands(std::clamp(wanted, kMinClaim, most));
        const int64_t first = start + taken.fetch_add(count);
        if (first >= end) break;
        const int64_t claimed = std::min(count, end - first);
        apply_in_steps(chain, x.from(first), claimed, y.from(first), workspace, 1, run);
      }
    }
  });
}

template <class T>
void apply(Chain given, Strided<const T> x, int64_t rows, Strided<T> y) {
  const auto chain = std::make_shared<const Chain>(std::move(given));  // a graph's tasks keep it
  const bool has_many = rows >= 2 * kMinRowsPerThread * thread_count();
  (has_many ? share_rows<T> : share_steps<T>)(chain, x, rows, y);
}

}  // namespace opdeck::per_token
