#include <algorithm>
#include <numeric>

#include "harness.hpp"

namespace shardwise::op_tests {
namespace {

/// Eighths from -1 to 1, which every type and an fp8 cache hold. Float32 holds the sums of their products.
constexpr auto kEighths = [](int seed, int row, int column) {
  return static_cast<float>(pick(17, seed, row, column)) / 8 - 1;
};

/// The sequences of a step, on pages that are full of NaN as a new one may be.
class PagedRuns {
 public:
  PagedRuns(Device& device, std::vector<Run> runs, size_t page_bytes) : device_(device), runs_(std::move(runs)) {
    int count = 0;
    for (Run& run : runs_) {
      run.pages.resize(ceil_div(run.positions.end, kPageTokens));
      for (int32_t& page : run.pages) page = count++;
    }
    const Rows memory = device.output(DType::Float32, count, static_cast<int>(page_bytes / sizeof(float)), 0);
    while (count > 0) pages_.push_back(memory.at(--count, 0));
    batch = make_batch(runs_);
  }

  /// Rows of a batch's tokens. `value` takes a number for the sequence, a position and a column.
  Rows input(const Batch& of, int width, FunctionRef<float(int, int, int)> value) const {
    return device_.input(device_.activations(), {static_cast<int>(of.rows.size()), width, [&](int row, int column) {
                                                   return value(of.rows[row].page_table, of.rows[row].position, column);
                                                 }});
  }

  /// Runs all tokens from the sequences' starts, as rows of `value`.
  void fill(int width, FunctionRef<float(int, int, int)> value, FunctionRef<void(const Step&, Rows)> append) const {
    constexpr int kStepTokens = 1000;
    for (const Run& run : runs_) {
      for (int first = 0; first < run.positions.end; first += kStepTokens) {
        const Device::Scope scope(device_);
        const Batch part =
            make_batch({{{first, std::min(first + kStepTokens, run.positions.end)}, kNoKeyLimit, run.pages}});
        const Rows in = input(part, width, [&](int, int position, int i) { return value(run.pages[0], position, i); });
        device_.run(part, [&](const Step& step) { append(step, in); }, pages_);
      }
    }
  }

  /// Gives each group the key `value` of its index, as the mean of its tokens. Its history lies at the page's start.
  void fill(const KeyPool& pool, FunctionRef<float(int, int, int)> value) const {
    fill(
        pool.inputs(),
        [&](int sequence, int position, int i) { return value(sequence, position / pool.keys.rows.ratio, i); },
        [&](const Step& step, Rows in) { device_.backend().pool_keys(step, pool, in); });
  }

  void run(FunctionRef<void(const Step&)> forward) const { device_.run(batch, forward, pages_); }

  Batch batch;

 private:
  Device& device_;
  std::vector<Run> runs_;
  std::vector<std::byte*> pages_;
};

KeyPool mean_pool(const Device& device, int size, int ratio, CacheFormat format) {
  KeyPool pool{.turn = {.head_stride = size},
               .keys = {.head_stride = size, .dtype = device.target().dtype, .format = format}};
  pool.history.row_bytes = pool.history_bytes(device.activations());
  pool.keys.rows = {.row_bytes = pool.keys.row_bytes(), .ratio = ratio, .offset = pool.history.page_bytes()};
  return pool;
}

size_t end_of(const KeyPool& pool) { return pool.keys.rows.offset + pool.keys.rows.page_bytes(); }

Run drafts_at(Range positions) { return {.positions = positions, .has_drafts = true}; }

struct ChoiceCase {
  int heads = 4;
  int size = 16;
  int ratio = 1;
  int top_k = 0;
  bool weighs = false;
  std::vector<Run> runs;
};

/// Every score is exact, and so is every tie.
void check_choice(Device& device, const ChoiceCase& given) {
  SCOPED_TRACE(str_cat(given.top_k, " groups of ", given.ratio, " by ", given.heads, " heads of ", given.size));
  const Device::Scope scope(device);
  const KeyPool pool = mean_pool(device, given.size, given.ratio, CacheFormat::Dense);
  const PagedRuns runs(device, given.runs, end_of(pool));
  const auto query = [](int sequence, int position, int i) { return kEighths(1000 + sequence, position, i); };
  const auto weight = [&](int sequence, int position, int head) {
    return given.weighs ? kEighths(2000 + sequence, position, head) : 1;
  };
  runs.fill(pool, kEighths);
  const int count = runs.batch.size().rows * given.top_k;
  const KeyChoice choice{.keys = pool.keys,
                         .heads = given.heads,
                         .top_k = given.top_k,
                         .queries = runs.input(runs.batch, given.heads * given.size, query),
                         .weights = given.weighs ? runs.input(runs.batch, given.heads, weight) : Rows{},
                         .chosen = device.array(std::vector<int32_t>(count, -1))};
  runs.run([&](const Step& step) { device.backend().choose_keys(step, choice); });

  const std::vector<int32_t> all_found = device.read(choice.chosen, count);
  auto found = all_found.begin();
  for (const Range& rows : runs.batch.sequences) {
    const int sequence = runs.batch.rows[rows.begin].page_table;
    const Values keys(pool.keys.seen_by(runs.batch.rows[rows.end - 1]), given.size,
                      [&](int group, int i) { return kEighths(sequence, group, i); });
    for (const BatchRow& row : std::span(runs.batch.rows).subspan(rows.begin, rows.size())) {
      const Values queries(given.heads, given.size,
                           [&](int head, int i) { return query(sequence, row.position, head * given.size + i); });
      std::vector<float> scores(pool.keys.seen_by(row));
      for (int head = 0; head < given.heads; ++head) {
        const float factor = weight(sequence, row.position, head);
        for (int group = 0; group < std::ssize(scores); ++group)
          scores[group] +=
              factor * std::max(std::inner_product(keys[group], keys[group + 1], queries[head], 0.0F), 0.0F);
      }
      std::vector<int32_t> best(scores.size());
      std::iota(best.begin(), best.end(), 0);
      std::ranges::stable_sort(best, std::greater{}, [&](int group) { return scores[group]; });
      if (std::ssize(best) <= given.top_k) best.clear();
      best.resize(given.top_k, -1);
      std::ranges::sort(best);
      ASSERT_EQ(std::vector(found, found + given.top_k), best) << "at position " << row.position;
      found += given.top_k;
    }
  }
}

// A GPU's warp takes 16 or 32 keys through 8 heads at a time, and keeps them for 16 rows. One block then chooses.
OP_TEST(each_row_chooses_its_best_groups_and_the_earliest_of_equals) {
  const std::vector<Run> runs{drafts_at({126, 133}), {{2, 3}}, {{300, 301}}, {{0, 70}}, {{120, 155}, 140}};
  check_choice(device, {.heads = 1, .top_k = 40, .runs = runs});  // Half of its scores are zero.
  check_choice(device, {.heads = 22, .size = 48, .ratio = 3, .top_k = 5, .weighs = true, .runs = runs});
  check_choice(device, {.heads = 9, .size = 144, .ratio = 4, .top_k = 1, .weighs = true, .runs = runs});
  if (!device.target().on_gpu) return;
  check_choice(device,
               {.size = 128, .ratio = 4, .top_k = 512, .runs = {{{2050, 2051}}, {{9000, 9001}}, {{2040, 2060}}}});
  check_choice(device, {.heads = 64, .size = 256, .top_k = 2048, .weighs = true, .runs = {{{2500, 2501}}}});
  check_choice(device, {.heads = 1, .top_k = 7000, .runs = {{{8500, 9200}}}});
}

struct SparseCase {
  Range heads{0, 2};
  int group = 2;
  int size = 32;
  int latent = 0;
  int window = 0;  // With one, groups are pooled, and heads have sinks.
  int ratio = 1;
  int top_k = 0;
  std::vector<Run> runs;
};

class SparseProblem {
 public:
  SparseProblem(Device& device, const SparseCase& given, CacheFormat format)
      : device_(device),
        case_(given),
        pool_(mean_pool(device, given.size, given.ratio, format)),
        layer_{.heads = given.heads,
               .kv_heads = {given.heads.begin / given.group, ceil_div(given.heads.end, given.group)},
               .group = given.group,
               .head_stride = given.size,
               .cache_type = device.target().dtype,
               .cache_format = format,
               .layer_offset = end_of(pool_),
               .scale = 12 / std::sqrt(static_cast<float>(given.size)),  // A few keys carry the weight.
               .window = given.window,
               .latent = given.latent},
        runs_(device, given.runs, layer_.layer_offset + layer_.layer_bytes()) {}

  void check() {
    Backend& backend = device_.backend();
    SparseKeys keys{.ratio = case_.ratio, .top_k = case_.top_k};
    const int width = layer_.value_column(layer_.kv_heads.size());
    runs_.fill(width, kEighths, [&](const Step& step, Rows in) {
      case_.latent > 0 ? backend.append_latents(step, {layer_}, in.columns(layer_.key_column(0), case_.size))
                       : backend.append_keys(step, layer_, in);
    });
    Attention layer = layer_;
    layer.appends = case_.latent == 0;
    if (case_.window > 0) {
      runs_.fill(pool_, kPooled);
      keys.pooled = pool_.keys;
      layer.sinks = device_.array(std::vector<float>(layer.heads.size(), kSink));
    }
    std::vector<int32_t> chosen;
    Expected expected(0, layer.heads.size() * layer.value_width());
    for (const BatchRow& row : runs_.batch.rows) {
      std::vector<int32_t> groups = groups_of(row);
      solve(row, groups, expected);
      if (case_.top_k == INT32_MAX) continue;
      if (SparseKeys::context_of(row) / case_.ratio <= case_.top_k) groups.assign(case_.top_k, -1);
      chosen.insert(chosen.end(), groups.begin(), groups.end());
    }
    if (!chosen.empty()) keys.chosen = device_.array(chosen);
    const Rows in = runs_.input(runs_.batch, layer.appends ? width : layer.key_column(0), kEighths);
    const Rows out = device_.output(device_.activations(), expected.rows, expected.columns);
    runs_.run([&](const Step& step) { backend.sparse_attention(step, layer, keys, in, out); });
    expect_close("attention", device_.read(out), expected);
  }

 private:
  static constexpr float kSink = 3;

  static constexpr auto kPooled = [](int sequence, int group, int i) { return kEighths(3000 + sequence, group, i); };

  std::vector<int32_t> groups_of(const BatchRow& row) const {
    std::vector<int32_t> groups(SparseKeys::context_of(row) / case_.ratio);
    std::iota(groups.begin(), groups.end(), 0);
    std::ranges::sort(groups, {}, [&](int group) { return derive_key(row.position, group); });
    groups.resize(std::min<size_t>(groups.size(), case_.top_k));
    std::ranges::sort(groups);
    return groups;
  }

  /// A row for each key that `row` attends to, with the columns of the projection that follow the queries.
  Values keys_of(const BatchRow& row, std::span<const int32_t> groups) const {
    const int context = SparseKeys::context_of(row);
    Values keys(0, layer_.slabs() * layer_.kv_heads.size() * case_.size);
    const auto add = [&](bool is_pooled, Range indices) {
      for (int index = indices.begin; index < indices.end; ++index, ++keys.rows) {
        for (int i = 0; i < keys.columns; ++i)
          keys.cells.push_back(is_pooled ? kPooled(row.page_table, index, i)
                                         : kEighths(row.page_table, index, layer_.key_column(0) + i));
      }
    };
    const int each = case_.window > 0 ? 1 : case_.ratio;
    for (const int group : groups) add(case_.window > 0, {group * each, (group + 1) * each});
    add(false, {case_.window > 0 ? std::max(context - case_.window, 0) : context - context % case_.ratio, context});
    return keys;
  }

  void solve(const BatchRow& row, std::span<const int32_t> groups, Expected& expected) const {
    const Values keys = keys_of(row, groups);
    const int size = case_.size;
    const int width = layer_.value_width();
    for (int head = 0; head < layer_.heads.size(); ++head) {
      const Values query(1, size, [&](int, int i) { return kEighths(row.page_table, row.position, head * size + i); });
      const int key_column = layer_.kv_head_of(head) * size;
      const int value_column = key_column + (case_.latent > 0 ? size - width : keys.columns / 2);
      std::vector<double> sums(width);
      double total = case_.window > 0 ? std::exp(kSink) : 0;
      double largest = kSink;
      for (int key = 0; key < keys.rows; ++key) {
        const double score = layer_.scale * std::inner_product(query[0], query[1], keys[key] + key_column, 0.0);
        const double weight = std::exp(score);
        largest = std::max(largest, std::abs(score));
        total += weight;
        for (int d = 0; d < width; ++d) sums[d] += weight * keys[key][value_column + d];
      }
      // Values are within 1, so a weight's error counts once in the sum and once in the total. Products are exact, and
      // the rest is as for dense attention.
      const bool on_gpu = device_.target().on_gpu;
      const double error =
          2 * ((keys.rows + 8 * largest + 24) * kUlp + (on_gpu ? unit_roundoff(layer_.cache_type) : 0));
      for (const double sum : sums) expected.cells.push_back(stored_as(device_.activations(), {sum / total, error}));
    }
    ++expected.rows;
  }

  Device& device_;
  const SparseCase& case_;
  KeyPool pool_;
  Attention layer_;
  PagedRuns runs_;
};

void check_sparse(Device& device, const SparseCase& given) {
  for (const CacheFormat format : {CacheFormat::Dense, CacheFormat::Fp8}) {
    SCOPED_TRACE(str_cat(given.top_k, " groups of ", given.ratio, " for heads of ", given.size,
                         format == CacheFormat::Fp8 ? ", in fp8" : ""));
    const Device::Scope scope(device);
    SparseProblem(device, given, format).check();
  }
}

// A GPU block takes 16 heads through tiles of 32 keys, and looks 256 up at once. Few rows share their keys out.
OP_TEST(a_row_attends_to_its_chosen_groups_and_its_latest_tokens) {
  const std::vector<Run> runs{drafts_at({126, 131}), {{0, 1}}, {{400, 401}}, {{0, 30}}, {{130, 140}, 135}};
  check_sparse(device, {.heads = {2, 7}, .group = 3, .size = 48, .ratio = 4, .top_k = 5, .runs = runs});
  check_sparse(device, {.heads = {0, 18}, .group = 18, .size = 48, .latent = 32, .top_k = 70, .runs = runs});
  if (!device.target().on_gpu) return;
  for (const std::vector<Run>& longer : {std::vector<Run>{{{5002, 5003}}}, {{{2040, 2200}}}}) {
    const int heads = longer[0].positions.size() > 1 ? 2 : 16;
    check_sparse(
        device,
        {.heads = {0, heads}, .group = heads / 2, .size = 256, .ratio = 4, .top_k = 2 * heads * heads, .runs = longer});
  }
  check_sparse(device, {.heads = {0, 3}, .group = 3, .size = 576, .latent = 512, .top_k = 300, .runs = {{{280, 560}}}});
  check_sparse(device,
               {.heads = {0, 3}, .group = 3, .size = 576, .latent = 512, .top_k = 2048, .runs = {{{2100, 2101}}}});
}

OP_TEST(a_row_attends_to_pooled_keys_and_to_its_window) {
  const std::vector<Run> runs{drafts_at({126, 131}), {{0, 1}}, {{400, 401}}, {{0, 30}}};
  for (const int size : device.target().on_gpu ? std::vector{16, 512} : std::vector{16}) {
    check_sparse(device, {.size = size, .latent = size, .window = 9, .ratio = 4, .top_k = 6, .runs = runs});
    check_sparse(device, {.size = size, .latent = size, .window = 70, .ratio = 128, .top_k = INT32_MAX, .runs = runs});
  }
}

}  // namespace
}  // namespace shardwise::op_tests
