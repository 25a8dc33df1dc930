#include <algorithm>
#include <utility>

#include "products.hpp"

namespace shardwise::op_tests {
namespace {

constexpr int kInputRows = 29;  // Rows repeat with these periods, as in Product.
constexpr int kBaseRows = 37;
constexpr int kFactorRows = 41;

/// Of each adapter, for each segment. The second adapter leaves this matrix alone.
constexpr int kAdapterChunks[3][3] = {{1, 0, 2}, {0, 0, 0}, {3, 1, 1}};
constexpr int kMostChunks = 5;

/// Decode rows in no order, and then runs, as prompts have.
int adapter_of_row(int row) { return row == 0 ? 2 : pick(4, 3, row < 40 ? row : row / 50, 0) - 1; }

/// A layer with adapters, and the reference for its results.
class AdaptedLayer {
 public:
  /// `edges` cut the result's columns into segments. A gated layer has none.
  AdaptedLayer(Device& device, PartFormat format, int inputs, const LayerOptions& options, std::vector<int> edges = {})
      : device_(device),
        base_(device, format, Grain::Coarse, kBaseRows, inputs),
        a_(device, WeightFormat::Dense, Grain::Fine, kFactorRows, inputs),
        b_(device, WeightFormat::Dense, Grain::Fine, kFactorRows, kChunkRank),
        inputs_(coarse_inputs(device.target(), format.codes, 6, kInputRows, inputs)),
        columns_(options.outputs),
        layer_{.weight = base_.pack(options.gated ? 2 * columns_ : columns_),
               .activation = options.activation,
               .gated = options.gated,
               .gate_limit = options.gate_limit} {
    biases_ = options.biased ? random_values(device.activations(), 7, 1, layer_.outputs()) : Values();
    layer_.bias = device.vector(biases_);
    edges.push_back(columns_);
    for (int first = 0; const int end : edges)
      factors_.segments[factors_.segment_count++] = {std::exchange(first, end), end};
    if (options.gated) factors_.segments[factors_.segment_count++] = {0, columns_};
    lay_out_factors();
  }

  const Linear& layer() const { return layer_; }
  Rows inputs(int rows) const { return device_.input(device_.activations(), repeated(inputs_, rows)); }

  AdaptedProduct product(int rows) const {
    Batch batch;
    batch.rows.resize(rows);
    for (int row = 0; row < rows; ++row) {
      if (adapter_of_row(row) != kNoAdapter) batch.adapted.push_back({{row, row + 1}, adapter_of_row(row)});
    }
    const std::vector<AdapterTile> tiles = batch.adapter_tiles();
    const auto room = [&](int floats) { return device_.output(DType::Float32, rows, floats, 0).data; };
    return {.backend = device_.backend(),
            .tiles = {device_.array(tiles), static_cast<int>(tiles.size())},
            .factors = factors_,
            .reproducible = device_.target().reproducible,
            .shrunk = room(AdaptedProduct::shrunk_floats(factors_)),
            .sums = room(AdaptedProduct::kPendingSums * layer_.outputs())};
  }

  /// Checks results that are over the inputs of `leaves`.
  void expect(const std::string& what, const Values& found, DType out, std::span<const Leaf> leaves) const {
    const auto dots = [&](const Weights& weights) {
      return Expected(kInputRows, weights.values().rows,
                      [&](int row, int column) { return weights.dot(inputs_[row], column, leaves); });
    };
    const Dots known{dots(base_), dots(a_), out};
    const double limit = layer_.gate_limit > 0 ? layer_.gate_limit : INFINITY;
    expect_close(what, found, [&](int row, int column) {
      Bounded x = sum_of(known, row, column, 0);
      x.value = std::min(x.value, limit);
      if (!layer_.gated) return stored_as(out, activate(layer_.activation, x));
      Bounded up = sum_of(known, row, column, 1);
      if (layer_.gate_limit > 0) up = Bounded{std::clamp(up.value, -limit, limit), up.error} + Bounded{1};
      return stored_as(out, activate(layer_.activation, x) * up);
    });
  }

 private:
  struct Dots {
    Expected base;
    Expected a;
    DType stored;  // The base product's type.
  };

  static float scale_of(int chunk) { return 0.125F * static_cast<float>(chunk % 3 + 1); }

  void lay_out_factors() {
    int chunks = 0;
    int rows = 0;
    for (const auto& counts : kAdapterChunks) {
      for (int segment = 0; segment < factors_.segment_count; ++segment) {
        for (const int word : {chunks, chunks + counts[segment], rows / kTile})
          places_.push_back(static_cast<float>(word));
        chunks += counts[segment];
        rows += counts[segment] * factors_.segments[segment].size();
      }
    }
    std::vector<float> scales(chunks);
    for (int chunk = 0; chunk < chunks; ++chunk) scales[chunk] = scale_of(chunk);
    factors_.a = a_.pack(chunks * kChunkRank);
    factors_.b = b_.pack(rows);
    factors_.places = device_.array(places_);
    factors_.scales = device_.array(scales);
    factors_.most_chunks = kMostChunks;
  }

  /// Before the activation. Side 1 is a gated layer's up value.
  Bounded sum_of(const Dots& known, int row, int column, int side) const {
    const int group = device_.backend().traits().gate_group;
    const int output = layer_.gated ? (column / group * 2 + side) * group + column % group : column;
    Bounded base = stored_as(known.stored, known.base[row % kInputRows][output % kBaseRows]);
    if (layer_.bias != nullptr) base = stored_as(known.stored, base + Bounded{biases_[0][output]});
    const int adapter = adapter_of_row(row);
    if (adapter == kNoAdapter) return base;

    int segment = side;
    while (!factors_.segments[segment].contains(column)) ++segment;
    const Range columns = factors_.segments[segment];
    const float* place = &places_[size_t{AdapterFactors::kPlaceWords} * (adapter * factors_.segment_count + segment)];
    Sum sum;
    sum.add(base);
    int b_row = kTile * static_cast<int>(place[2]) + column - columns.begin;
    for (auto chunk = static_cast<int>(place[0]); chunk < static_cast<int>(place[1]);
         ++chunk, b_row += columns.size()) {
      for (int rank = 0; rank < kChunkRank; ++rank) {
        const Bounded shrunk = known.a[row % kInputRows][(chunk * kChunkRank + rank) % kFactorRows];
        sum.add(stored_as(device_.activations(), shrunk * Bounded{scale_of(chunk)}) *
                Bounded{b_.values()[b_row % kFactorRows][rank]});
      }
    }
    return sum.total();
  }

  Device& device_;
  Weights base_;
  Weights a_;
  Weights b_;
  Values inputs_;
  Values biases_;
  int columns_;
  Linear layer_;
  std::vector<float> places_;
  AdapterFactors factors_;
};

/// On both sides of each switch between forms of the kernels. The last takes fewer slices.
std::vector<int> adapted_row_counts(const Target& target) {
  return target.on_gpu ? std::vector{1, 16, 17, 70, 257, 800} : std::vector{1, 17, 90};
}

/// `found`, with the rows that have an adapter taken from `others`.
Values with_adapted_rows_of(const Values& others, const Values& found, int rows) {
  return {found.rows, found.columns, [&](int row, int column) {
            return (adapter_of_row(row % rows) == kNoAdapter ? found : others)[row][column];
          }};
}

void check_adapted(Device& device, const std::string& what, const AdaptedLayer& adapted, int columns,
                   const std::vector<int>& row_counts) {
  const Leaf all{.runs = {{0, adapted.layer().weight.inputs}}};
  for (const int rows : row_counts) {
    const Device::Scope scope(device);
    const Rows in = adapted.inputs(rows);
    const Rows out = device.output(device.activations(), rows, columns);
    adapted.product(rows).linear(in, adapted.layer(), out);
    const Values found = device.read(out);
    adapted.expect(str_cat(what, ", ", rows, " rows"), found, out.dtype, {&all, 1});
    if (!device.target().reproducible) continue;
    device.backend().linear(in, adapted.layer(), out);
    const Values plain = device.read(out);
    expect_equal(str_cat(what, ", rows without an adapter among ", rows), with_adapted_rows_of(plain, found, rows),
                 plain);
  }
}

OP_TEST(adapters_add_to_each_segment_of_a_fused_matrix) {
  const AdaptedLayer wide(device, WeightFormat::Dense, 208, {.outputs = 592, .biased = true}, {272, 288});
  check_adapted(device, "wide", wide, 592, adapted_row_counts(device.target()));
  const AdaptedLayer deep(device, WeightFormat::Int4, 2096, {.outputs = 48}, {16, 32});  // A slice has several rounds.
  check_adapted(device, "deep", deep, 48, adapted_row_counts(device.target()));
}

OP_TEST(adapters_add_before_the_activation) {
  constexpr int kColumns = 304;
  const LayerOptions layers[] = {
      {.outputs = kColumns, .activation = Activation::Silu, .gated = true},
      {.outputs = kColumns, .biased = true, .activation = Activation::QuickGelu, .gated = true, .gate_limit = 2},
      {.outputs = kColumns, .biased = true, .activation = Activation::Gelu},
      {.outputs = kColumns, .biased = true, .activation = Activation::GeluTanh}};
  for (const LayerOptions& options : layers) {
    for (const PartFormat format : {PartFormat(WeightFormat::Dense), PartFormat(WeightFormat::Int8)}) {
      const Device::Scope scope(device);
      check_adapted(device, str_cat(format.name(), ", activation ", static_cast<int>(options.activation)),
                    AdaptedLayer(device, format, 80, options), kColumns,
                    device.target().on_gpu ? std::vector{1, 30, 270} : std::vector{30});
    }
  }
}

Values adapted_partials(Device& device, const AdaptedLayer& adapted, int rows, const SumOrder& order, bool adapts) {
  const Device::Scope scope(device);
  const Rows all = device.output(DType::Float32, order.part_count * rows, adapted.layer().outputs());
  const Partials out{all.rows(0, rows), order.part_count};
  adapts ? adapted.product(rows).linear_partials(adapted.inputs(rows), adapted.layer(), order, out)
         : device.backend().linear_partials(adapted.inputs(rows), adapted.layer(), order, out);
  return device.read(all);
}

OP_TEST(adapters_join_partial_sums_leaf_by_leaf) {
  constexpr int kInputs = 592;
  constexpr int kColumns = 272;
  for (const PartFormat format : {PartFormat(WeightFormat::Dense), PartFormat(WeightFormat::Int4)}) {
    const Device::Scope scope(device);
    const AdaptedLayer adapted(device, format, kInputs, {.outputs = kColumns});
    const SumOrder whole = make_order(kInputs, {kLeaves}, true);
    for (const int rows : {1, 9, 70}) {
      const std::string what = str_cat(format.name(), ", ", rows, " rows");
      const Values found = adapted_partials(device, adapted, rows, whole, true);
      adapted.expect(what, found, DType::Float32, whole.leaves);
      if (!device.target().reproducible) continue;
      const Values plain = adapted_partials(device, adapted, rows, whole, false);
      expect_equal(what + " without an adapter", with_adapted_rows_of(plain, found, rows), plain);
      const Values parts = adapted_partials(device, adapted, rows, make_order(kInputs, {4, 2, 1, 1}, true), true);
      const auto joined = [&](int row, int column) {
        const auto part = [&](int index) { return parts[index * rows + row][column]; };
        return part(0) + (part(1) + (part(2) + part(3)));
      };
      expect_equal(what + " in four subtrees", Values(rows, kColumns, joined), found);
    }
  }
}

}  // namespace
}  // namespace shardwise::op_tests
