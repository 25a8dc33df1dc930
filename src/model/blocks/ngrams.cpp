#include "model/blocks/ngrams.hpp"

#include <algorithm>
#include <numeric>

namespace shardwise {
namespace {

/// A rank holds some rows of the table, so an all-reduce completes the lookup. It holds all else whole.
class NgramBlock final : public Block {
 public:
  NgramBlock(const NgramSpec& spec, Declarations& out) {
    declare_table(spec, out);
    const int all = out.spec.streams.count * out.hidden;
    const int longest = table_.longest;
    const int window = (spec.taps - 1) * longest + 1;
    declare_projection(spec, out, "ngram_key", all, key_);
    declare_projection(spec, out, "ngram_value", out.hidden, value_);
    injection_ = {.streams = out.spec.streams.count,
                  .key_norm = out.streams_norm("ngram_key_norm"),
                  .query_norm = out.streams_norm("ngram_query_norm"),
                  .conv_norm = out.streams_norm("ngram_conv_norm"),
                  .convolution = out.convolution(all, {{out.name("ngram_conv"), select_all(all)}}, spec.taps, false),
                  .taps = spec.taps,
                  .dilation = longest,
                  .history = out.paged_rows(size_of(out.activations) * all, 1, window)};
    const int width = table_.heads * table_.weight.inputs;
    out.all_reduce(width);
    sums_ = out.scratch(DType::Float32, width);
    embedded_ = out.scratch(width);
    projected_ = out.scratch(all + out.hidden);
  }

  BlockOutput forward(const StepContext& step) const override {
    const Rows embedded = step.scratch(embedded_);
    const Partials mine = step.collective.partials(step.row_count).narrowed(embedded.width);
    step.backend.embed_ngrams(step, table_, mine.all());
    step.collective.all_reduce_add_norm(mine,
                                        {.residual = step.scratch(sums_), .normed = embedded, .starts_residual = true});
    NgramInjection injection = injection_;
    injection.projected = step.scratch(projected_);
    injection.residual = step.streams;
    step.backend.linear(embedded, key_, injection.projected.columns(0, key_.outputs()));
    step.backend.linear(embedded, value_, injection.projected.columns(key_.outputs(), value_.outputs()));
    step.backend.inject_ngrams(step, injection);
    return {};
  }

 private:
  void declare_table(const NgramSpec& spec, Declarations& out) {
    const Range rows = even_part(spec.table_rows, out.shard.ranks, out.shard.rank);
    table_ = {.weight = out.table({.outputs = rows.size(),
                                   .inputs = padded(spec.head_dim),
                                   .pieces = {{out.name("ngram_table"), select_range(spec.table_rows, rows),
                                               all_inputs(spec.head_dim)}}}),
              .ids = rows,
              .longest = static_cast<int>(spec.multipliers.size()),
              .heads = static_cast<int>(spec.sizes.size()),
              .separator = spec.separator};
    table_.tokens = out.paged_rows(sizeof(int32_t), 1, table_.longest);
    std::ranges::copy(spec.multipliers, table_.multipliers);
    std::inclusive_scan(spec.sizes.begin(), spec.sizes.end(), table_.starts + 1);
  }

  /// Its inputs are the heads with their padding, which would move a quantised matrix's groups off the blocks.
  void declare_projection(const NgramSpec& spec, Declarations& out, const char* module, int outputs,
                          Linear& layer) const {
    const int inputs = table_.heads * spec.head_dim;
    Assembly matrix = whole_matrix(out.name(module), outputs, inputs, out.format(module, spec.format));
    if (spec.head_dim != table_.weight.inputs) {
      matrix.format = {};
      matrix.inputs = table_.heads * table_.weight.inputs;
      matrix.pieces.front().inputs = {inputs, spec.head_dim,
                                      select_heads(table_.heads, {0, table_.heads}, spec.head_dim)};
    }
    layer.weight = out.matrix(matrix);
    out.product(layer);
  }

  NgramTable table_;
  Linear key_;
  Linear value_;
  NgramInjection injection_;
  Scratch sums_;
  Scratch embedded_;
  Scratch projected_;
};

}  // namespace

std::unique_ptr<Block> make_block(const NgramSpec& spec, Declarations& out) {
  return std::make_unique<NgramBlock>(spec, out);
}

}  // namespace shardwise
