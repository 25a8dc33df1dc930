#include "model/shard_plan.hpp"

#include <algorithm>
#include <bit>

#include "core/errors.hpp"

namespace shardwise {
namespace {

/// Cuts `size` things into `leaves` runs of whole units. The last unit may be short.
struct Axis {
  int size;
  int unit;
  int leaves;

  int edge(int leaf) const { return std::min(size, even_part(ceil_div(size, unit), leaves, leaf).begin * unit); }
  Range span(Range leaf_range) const { return {edge(leaf_range.begin), edge(leaf_range.end)}; }
};

/// Covers `leaves` with the fewest subtrees. The result counts from the first leaf.
SumOrder subtrees(Range leaves) {
  SumOrder order;
  order.leaf_count = leaves.size();
  for (int leaf = leaves.begin; leaf < leaves.end;) {
    int size = kLeaves;
    while (leaf % size != 0 || leaf + size > leaves.end) size /= 2;
    order.parts[order.part_count++] = {leaf - leaves.begin, leaf - leaves.begin + size};
    leaf += size;
  }
  return order;
}

/// The axis has things of `size` inputs each, stored `stride` apart.
Split split(const Axis& axis, Range leaves, int size, int stride, MatrixFormat matrix) {
  const WeightFormat format = matrix.codes;
  Split split{.own = axis.span(leaves), .order = subtrees(leaves), .format = matrix};
  split.width = padded(split.own.size() * stride);
  const int begin = split.own.begin * stride;
  const bool widens = format != WeightFormat::Dense && split.width > 0;
  const int first = widens ? begin / kBlockInputs * kBlockInputs : begin;
  split.lead = begin - first;
  split.held = widens ? round_up(split.lead + split.width, kBlockInputs) : split.width;

  const int whole = axis.size * size;
  split.inputs = {.whole = whole, .head_size = stride == 1 ? whole : size};
  split.inputs.stored = format == WeightFormat::Dense
                            ? select_groups(whole, {split.own.begin * size, split.own.end * size}, size, stride)
                            : select_range(stored_width(axis.size * stride, format),
                                           {first / kBlockInputs, first / kBlockInputs + split.held / kBlockInputs});
  const auto column = [&](int leaf) { return padded(axis.edge(leaf) * stride - first); };
  for (int leaf = leaves.begin; leaf < leaves.end; ++leaf)
    split.order.leaves[leaf - leaves.begin].runs[0] = {column(leaf), column(leaf + 1)};
  return split;
}

/// With fewer heads than leaves some leaves have none, and every rank needs one in each block.
Range with_heads(Range leaves, int leaf_total, const std::vector<int>& head_counts) {
  for (const int heads : head_counts) {
    while (Axis{heads, 1, leaf_total}.span(leaves).size() == 0) {
      if (++leaves.end <= leaf_total) continue;
      fail(ErrorKind::Config, "a rank would get none of a layer's ", heads, " attention heads; use a smaller tp");
    }
  }
  return leaves;
}

void check_stages(const ModelSpec& spec, int stages) {
  if (stages < 1) fail(ErrorKind::Config, "pp=", stages, " is not a stage count; use pp=1 or more");
  if (const auto layers = std::ssize(spec.layers); stages > layers) {
    fail(ErrorKind::Config, "pp=", stages, " is more than the model's ", layers, layers == 1 ? " layer" : " layers",
         "; use pp=", layers, " or fewer");
  }
  if (const auto most = std::ssize(spec.stage_starts()); stages > most) {
    fail(ErrorKind::Config, "pp=", stages, " would part layers that share keys and values; use pp=", most, " or fewer");
  }
}

}  // namespace

Assembly Split::output_matrix(const std::string& module, int outputs) const {
  return {
      .outputs = padded(outputs), .inputs = held, .format = format, .pieces = {{module, select_all(outputs), inputs}}};
}

SumOrder Split::order_with(const Split& next) const {
  SumOrder both = order;
  for (int leaf = 0; leaf < both.leaf_count; ++leaf) {
    const Range run = next.order.leaves[leaf].runs[0];
    both.leaves[leaf].runs[1] = {held + run.begin, held + run.end};
  }
  return both;
}

// Counted from the end, so that the last stage, which has the head too, never gets a layer more than another.
Range Shard::layers(const ModelSpec& spec) const {
  const auto count = static_cast<int>(spec.layers.size());
  const std::vector<int> starts = spec.stage_starts();
  Range own{count, count};
  auto place = starts.end();
  for (int later = stages - 1; later >= stage; --later) {
    // The last start up to the even one, which leaves a start for each stage before.
    const int even = count - even_part(count, stages, stages - 1 - later).end;
    place = std::clamp(std::ranges::upper_bound(starts, even) - 1, starts.begin() + later, place - 1);
    own = {*place, own.begin};
  }
  return own;
}

void Shard::take_tables(const ModelSpec& spec) {
  const auto rows_of = [&](int count) { return Axis{count, kTile, ranks}.span({rank, rank + 1}); };
  vocabulary = rows_of(spec.vocabulary);
  positions = rows_of(spec.learned_positions ? spec.context : 0);
  token_types = {0, rank == 0 ? spec.token_types : 0};
  // Both small tables go to one rank; see Embedding::forward.
  if (spec.token_types > 0 && spec.learned_positions) positions = {0, rank == 0 ? spec.context : 0};
}

Split Shard::split_heads(int heads, int head_dim, MatrixFormat format, int unit) const {
  return split({heads, unit, leaf_total}, leaves, head_dim, padded(head_dim), format);
}

// Columns move in groups of 64, which holds whole quantisation groups and whole cache lines, unless the model is too
// narrow to give every rank that it can have a group.
Split Shard::split_columns(int columns, MatrixFormat format) const {
  int unit = 64;
  while (unit > kTile && columns / unit < std::max(most_ranks, kLeaves)) unit /= 2;
  return split({columns, unit, leaf_total}, leaves, 1, 1, format);
}

int ShardPlan::most_ranks(const ModelSpec& spec) { return std::ranges::min(spec.head_counts()); }

ShardPlan::ShardPlan(const ModelSpec& spec, int ranks, Cuts cuts, int stages) {
  spec.validate();
  check_stages(spec, stages);
  const int most = most_ranks(spec);
  if (ranks < 1) fail(ErrorKind::Config, "tp=", ranks, " is not a rank count; use tp=1 or more");
  if (ranks > most) {
    fail(ErrorKind::Config, "tp=", ranks, " is more than the model's ", most,
         spec.all<CompressedAttentionSpec>().empty() ? "" : " groups of", " attention heads; use tp=", most,
         " or fewer");
  }
  if (cuts == Cuts::OnLeaves && ranks > kLeaves) {
    fail(ErrorKind::Config, "tp=", ranks, " cannot be reproducible, since sums have only ", kLeaves,
         " parts; use tp=", kLeaves, " or fewer, or omit reproducible");
  }
  // Even cuts give every rank one subtree of the same size: of the usual tree if the count divides it.
  const int leaves_each = static_cast<int>(std::bit_ceil(static_cast<unsigned>(ceil_div(kLeaves, ranks))));
  const int leaf_total = cuts == Cuts::OnLeaves ? kLeaves : ranks * leaves_each;
  collectives_.slots.resize(round_up(leaf_total, kLeaves));

  const std::vector<int> head_counts = spec.head_counts();
  Range leaves;
  for (int rank = 0; rank < ranks; ++rank) {
    leaves = {leaves.end, std::max(leaves.end, even_part(leaf_total, ranks, rank).end)};
    leaves = with_heads(leaves, leaf_total, head_counts);
    Shard shard{
        .rank = rank, .ranks = ranks, .stages = stages, .leaves = leaves, .leaf_total = leaf_total, .most_ranks = most};
    shard.take_tables(spec);
    const SumOrder order = subtrees(leaves);
    for (int part = 0; part < order.part_count; ++part) {
      collectives_.slots[leaves.begin + order.parts[part].begin] = {rank, part};
    }
    collectives_.shares.push_back({.parts = order.part_count, .vocabulary = shard.vocabulary});
    shards_.push_back(shard);
  }
  repeat_for_stages();
}

void ShardPlan::repeat_for_stages() {
  for (int number = stage_ranks(); number < stage_ranks() * stages(); ++number) {
    Shard shard = shards_[number - stage_ranks()];
    ++shard.stage;
    shards_.push_back(shard);
  }
}

}  // namespace shardwise
