#include <algorithm>
#include <map>

#include "harness.hpp"

namespace shardwise::op_tests {
namespace {

/// `positions` are new in the step that is checked. Earlier ones are in the cache by then.
struct SequenceCase {
  Range positions;
  int key_limit = kNoKeyLimit;
  bool has_drafts = false;
};

enum class Alibi : uint8_t { None, Float32, BFloat16 };

struct AttentionCase {
  Range heads{0, 2};
  int group = 1;
  int size = 32;
  int window = 0;
  bool chunked = false;
  bool sinks = false;
  bool is_shared = false;  // An earlier layer has cached the step's keys and values.
  int latent = 0;
  float cap = 0;
  Alibi alibi = Alibi::None;
  int rotary_pairs = 0;
  RotaryLayout rotary_layout = RotaryLayout::Halves;
  bool norms = false;  // Of queries and keys, for a 16-bit type.
  bool causal = true;
  Range image;             // Positions that see each other. No step may end among them.
  bool overflows = false;  // Each run of drafts ends in one more, which is all NaN.
  float sharpness = 4;     // The scale, times the root of the size. Scores then have a deviation of a third of this.
  std::vector<SequenceCase> sequences;
};

/// The value of each E4M3 code without its sign, up to 448.
float cache_code_value(int code) {
  return code < 8 ? std::ldexp(static_cast<float>(code), -9)
                  : std::ldexp(static_cast<float>(8 + code % 8), code / 8 - 10);
}

/// What an fp8 cache keeps of a head, found by a search through all codes.
void round_to_codes(std::span<float> head) {
  constexpr int kLastCode = 126;
  float largest = 0x1p-8F;
  for (const float element : head) largest = std::max(largest, std::abs(element));
  const float scale = std::ldexp(1.0F, std::min(std::ilogb(largest) - 7, 7));
  static const Values codes(1, kLastCode + 1, [](int, int code) { return cache_code_value(code); });
  for (float& element : head) {
    const float size = std::abs(element) / scale;
    const float* above = std::lower_bound(codes[0] + 1, codes[0] + kLastCode, size);
    const float middle = (above[-1] + above[0]) / 2;
    const bool goes_up = size > middle || (size == middle && (above - codes[0]) % 2 == 0);
    element = std::copysign(scale * above[goes_up ? 0 : -1], element);
  }
}

/// A case's inputs and answers. Every type holds the inputs exactly, before and after their rotation, so all targets
/// share them.
class AttentionProblem {
 public:
  AttentionProblem(const AttentionCase& given, CacheFormat format)
      : case_(given),
        layer_{.heads = given.heads,
               .kv_heads = {given.heads.begin / given.group, ceil_div(given.heads.end, given.group)},
               .group = given.group,
               .head_stride = given.size,
               .cache_format = format,
               .scale = given.sharpness / std::sqrt(static_cast<float>(given.size)),
               .cap = given.cap,
               .causal = given.causal,
               .sees_whole_images = given.image.size() > 0,
               .window = given.window,
               .chunked = given.chunked,
               .latent = given.latent,
               .bfloat16_alibi = given.alibi == Alibi::BFloat16,
               .rotary_pairs = given.rotary_pairs,
               .rotary_layout = given.rotary_layout} {
    for (int head = 0; head < given.heads.end; ++head) slopes_.push_back(0.3F / static_cast<float>(1 + 3 * head));
    for (int head = 0; head < given.heads.size(); ++head) sinks_.push_back(static_cast<float>(head % 3 * 3 - 1));
    const int width = (given.heads.size() + 2 * layer_.kv_heads.size()) * given.size;
    for (const auto& [positions, key_limit, has_drafts] : given.sequences) {
      const int seed = 100 + 2 * static_cast<int>(qkv_.size());
      qkv_.emplace_back(positions.end, width, [&](int row, int i) { return pick(33, seed, row, i) / 16.0F - 1; });
      for (int i = 0; i < positions.end * given.latent; ++i) {  // These keep their values under a norm.
        float& entry = qkv_.back()[i / given.latent][layer_.value_column(0) - 1 - i % given.latent];
        entry = entry < 0 ? -1 : 1;
      }
      if (layer_.has_codes()) vary_scales(qkv_.back(), seed);
      const Values normed = given.norms ? make_normable(qkv_.back(), seed) : qkv_.back();
      // The operation takes any pair of factors for a cosine and a sine.
      angles_.emplace_back(positions.end, 2 * given.rotary_pairs,
                           [&](int row, int i) { return pick(5, seed + 1, row, i) / 2.0F - 1; });
      Values rotated = rotate(normed, angles_.back());
      if (layer_.has_codes())
        for_each_cached_head(rotated, [](int, int, std::span<float> head) { round_to_codes(head); });
      for (int position = positions.begin; position < positions.end; ++position) {
        const Range keys{given.chunked      ? position / given.window * given.window
                         : given.window > 0 ? std::max(0, position - given.window + 1)
                                            : 0,
                         std::min(given.causal ? position + 1 + rest_of_image(position) : positions.end, key_limit)};
        for (int head = 0; head < given.heads.size(); ++head) solve(rotated, position, head, keys);
      }
    }
  }

  void check(Device& device) const {
    const Device::Scope scope(device);
    Attention layer = layer_;
    layer.cache_type = device.target().dtype;
    layer.layer_offset = layer.layer_bytes();  // The second of two layers.
    if (case_.alibi != Alibi::None) layer.alibi_slopes = device.array(slopes_);
    if (case_.sinks) layer.sinks = device.array(sinks_);
    std::vector<Run> runs;
    const std::vector<std::byte*> pages = scatter_pages(device, 2 * layer.layer_bytes(), runs);

    // The back end lays out its cache itself. A window of one key makes filling it cheap.
    Attention filling = layer;
    filling.window = 1;
    attend(device, filling, pages, runs,
           [&](const Run& run) { return Range{0, case_.is_shared ? run.positions.end : run.positions.begin}; });
    layer.appends = !case_.is_shared;

    const Values found = attend(device, layer, pages, runs, [](const Run& run) { return run.positions; });
    // Tensor cores take the softmax weights in the model's type.
    const double weight_rounding = device.target().on_gpu ? unit_roundoff(layer.cache_type) : 0;
    const bool has_subnormal_weights = device.target().on_gpu && layer.cache_type == DType::Float16;
    expect_close("attention", found, [&](int row, int column) {
      const Answer& answer = answers_[size_t{1} * row * found.columns + column];
      const double lost = has_subnormal_weights ? 2 * 0x1p-25 * answer.keys : 0;
      return stored_as(device.activations(),
                       {answer.out.value, answer.out.error + weight_rounding * answer.reach + lost});
    });
    if (!device.target().reproducible || !case_.causal) return;

    const Values decoded = attend(device, layer, pages, runs,
                                  [](const Run& run) { return Range{run.positions.end - 1, run.positions.end}; });
    const Batch batch = make_batch(runs);
    expect_close("the bits of decoding each last row", decoded,
                 [&](int row, int column) { return Bounded{found[batch.sequences[row].end - 1][column]}; });
  }

 private:
  struct Answer {
    Bounded out;
    double reach;  // How far the result moves if every weight is off by all of itself.
    int keys;
  };

  int rest_of_image(int position) const { return case_.image.contains(position) ? case_.image.end - 1 - position : 0; }

  void for_each_cached_head(Values& qkv, FunctionRef<void(int row, int head, std::span<float>)> visit) const {
    for (int row = 0; row < qkv.rows; ++row) {
      for (int head = 0; head < 2 * layer_.kv_heads.size(); ++head)
        visit(row, head, std::span(qkv[row] + layer_.key_column(head), case_.size));
    }
  }

  /// So that a scale of another token or head gives a wrong answer. A latent's follows from its rotary key.
  void vary_scales(Values& qkv, int seed) const {
    for_each_cached_head(qkv, [&](int row, int index, std::span<float> head) {
      const int exponent = pick(3, seed + 1000, row, index);
      for (float& element : head.first(case_.size - case_.latent))
        element = std::ldexp(element, case_.latent > 0 ? exponent : -exponent);
    });
  }

  static float norm_weight(bool of_queries, int d) { return pick(3, 99, of_queries ? 0 : 1, d) / 8.0F - 0.75F; }

  /// Gives each query and key a root mean square that is a power of two, and returns what their norms make of them.
  Values make_normable(Values& qkv, int seed) const {
    constexpr float kSizes[] = {2, 1, 1, 1, 1, 0, 0, 0};  // For each eighth of a head.
    const int size = case_.size;
    Values normed = qkv;
    for (int row = 0; row < qkv.rows; ++row) {
      for (int i = 0; i < layer_.value_column(0); ++i) {
        const int head = i / size;
        const float unit =
            std::copysign(kSizes[(i + pick(size, seed + 2000, row, head)) % size * 8 / size], qkv[row][i]);
        qkv[row][i] = std::ldexp(unit, pick(7, seed + 3000, row, head) - 3);
        normed[row][i] = unit * (norm_weight(head < layer_.heads.size(), i % size) + 1);
      }
    }
    return normed;
  }

  HeadRules norm_rules(Device& device) const {
    const auto norm = [&](bool of_queries) {
      return Norm{.weight = device.vector({1, case_.size, [&](int, int d) { return norm_weight(of_queries, d); }}),
                  .kind = NormKind::Rms,
                  .epsilon = 1e-9F,
                  .width = case_.size,
                  .offset = 1};
    };
    return {.heads = layer_.heads.size(),
            .kv_heads = layer_.kv_heads.size(),
            .head_stride = case_.size,
            .query_norm = norm(true),
            .key_norm = norm(false)};
  }

  Values rotate(Values qkv, const Values& angles) const {
    const bool halves = case_.rotary_layout == RotaryLayout::Halves;
    for (int row = 0; row < qkv.rows; ++row) {
      for (int head = case_.latent > 0 ? layer_.heads.size() : 0; head < layer_.heads.size() + layer_.kv_heads.size();
           ++head) {
        for (int pair = 0; pair < case_.rotary_pairs; ++pair) {
          float& first = qkv[row][head * case_.size + (halves ? pair : 2 * pair)];
          float& second = (&first)[halves ? case_.rotary_pairs : 1];
          const float cos = angles[row][2 * pair];
          const float sin = angles[row][2 * pair + 1];
          const float turned = first * cos - second * sin;
          second = second * cos + first * sin;
          first = turned;
        }
      }
    }
    return qkv;
  }

  Bounded score(const float* query, const float* key, int head, int position, int key_position) const {
    double product = 0;
    double size = 0;
    for (int d = 0; d < case_.size; ++d) {
      product += query[d] * key[d];
      size += std::abs(query[d] * key[d]);
    }
    Bounded score{product, case_.size * kUlp * size};
    const float slope = slopes_[case_.heads.begin + head];
    if (case_.alibi == Alibi::BFloat16) {
      const auto rounded = [](double value) { return round_to(DType::BFloat16, value); };
      score = score + Bounded{rounded(rounded(slope) * rounded(key_position))};
    }
    score = score * Bounded{layer_.scale};
    // As for cap_logits.
    if (case_.cap > 0) score = {case_.cap * std::tanh(score.value / case_.cap), score.error + 12 * kUlp * case_.cap};
    if (case_.alibi == Alibi::Float32) score = score + Bounded{slope} * Bounded{1.0 * (key_position - position)};
    // Changing to base 2 and taking off the largest score round too, and the exponential has 4 ulp.
    return {score.value, score.error + 4 * kUlp * (score.size() + 1)};
  }

  void solve(const Values& qkv, int position, int head, Range keys) {
    const int size = case_.size;
    const int kv_head = (case_.heads.begin + head) / case_.group - layer_.kv_heads.begin;
    const int key_column = (case_.heads.size() + kv_head) * size;
    const int width = layer_.value_width();
    const int value_column = key_column + (case_.latent > 0 ? size - width : layer_.kv_heads.size() * size);
    std::vector<double> sums(width);
    std::vector<double> sizes(width);
    double total = case_.sinks ? std::exp(sinks_[head]) : 0;
    double weight_error = 32 * kUlp * total;
    for (int key = keys.begin; key < keys.end; ++key) {
      const Bounded own = score(qkv[position] + head * size, qkv[key] + key_column, head, position, key);
      const double weight = std::exp(own.value);
      total += weight;
      weight_error += weight * std::expm1(own.error);
      const float* value = qkv[key] + value_column;
      for (int d = 0; d < width; ++d) {
        sums[d] += weight * value[d];
        sizes[d] += weight * std::abs(value[d]);
      }
    }
    for (int d = 0; d < width; ++d) {
      // Values are within 1, so a weight's error counts at most once in the sum and once in the total. Both also have
      // an addition a key, and the roundings of rescaling and dividing.
      const double reach = (sizes[d] + std::abs(sums[d])) / total;
      const double error = 2 * weight_error / total + (keys.size() + 16) * kUlp * reach;
      answers_.push_back({{sums[d] / total, error}, reach, keys.size()});
    }
  }

  /// Gives each sequence pages that are out of order, and full of NaN as a new one may be.
  std::vector<std::byte*> scatter_pages(Device& device, size_t page_bytes, std::vector<Run>& runs) const {
    constexpr int kLeap = 1009;  // A prime above any count of pages.
    int count = 0;
    for (const SequenceCase& sequence : case_.sequences) count += ceil_div(sequence.positions.end, kPageTokens);
    const Rows memory = device.output(DType::Float32, count, static_cast<int>(page_bytes / sizeof(float)), 0);
    std::vector<std::byte*> pages;
    for (const auto& [positions, key_limit, has_drafts] : case_.sequences) {
      Run& run = runs.emplace_back(Run{positions, key_limit, {}, has_drafts});
      for (int first = 0; first < positions.end; first += kPageTokens) {
        const auto index = static_cast<int>(pages.size());
        run.pages.push_back(count - 1 - index);
        pages.push_back(memory.at(index * kLeap % count, 0));
      }
    }
    return pages;
  }

  /// Runs a step of the positions that `select` takes from each sequence.
  Values attend(Device& device, Attention layer, std::span<std::byte* const> pages, const std::vector<Run>& sequences,
                FunctionRef<Range(const Run&)> select) const {
    std::vector<Run> runs;
    Values qkv(0, qkv_.front().columns);
    std::vector<float> angles;
    std::vector<int> overflowing;  // Rows.
    for (size_t index = 0; index < sequences.size(); ++index) {
      const Range positions = select(sequences[index]);
      if (positions.size() == 0) continue;
      const Run& whole = sequences[index];
      runs.push_back(
          {positions, whole.key_limit, whole.pages,
           whole.has_drafts && positions.begin == whole.positions.begin && positions.size() <= kMaxDecodeRun});
      qkv.rows += positions.size();
      qkv.cells.insert(qkv.cells.end(), qkv_[index][positions.begin], qkv_[index][positions.end]);
      angles.insert(angles.end(), angles_[index][positions.begin], angles_[index][positions.end]);
      if (!case_.overflows || !runs.back().has_drafts) continue;
      ++runs.back().positions.end;
      overflowing.push_back(qkv.rows++);
      qkv.cells.resize(qkv.cells.size() + qkv.columns, NAN);
      angles.resize(angles.size() + angles_[index].columns);
    }
    if (runs.empty()) return {};
    const Device::Scope scope(device);
    if (!angles.empty()) layer.rotary = device.array(angles);
    const Rows in = device.input(device.activations(), qkv);
    const Rows out = device.output(device.activations(), qkv.rows, layer.heads.size() * layer.value_width());
    const Norm ones{.weight = device.vector({1, layer.value_width(), [](int, int) { return 1.0F; }}),
                    .kind = NormKind::Rms,
                    .width = layer.latent};
    const HeadRules rules = case_.norms ? norm_rules(device) : HeadRules{};
    const std::optional<HeadNorms> fused = device.backend().fused_norms(rules, layer);
    EXPECT_EQ(fused.has_value(), case_.norms && !device.target().reproducible);
    layer.norms = fused.value_or(HeadNorms{});
    const auto forward = [&](const Step& step) {
      if (case_.norms && !fused) device.backend().adjust_heads(step, rules, in);
      if (layer.latent > 0) {
        device.backend().append_latents(step, {layer, ones}, in.columns(layer.key_column(0), layer.head_stride));
        layer.appends = false;
        layer.rotary_pairs = 0;
      }
      device.backend().attention(step, layer, in.columns(0, layer.appends ? in.width : layer.key_column(0)), out);
    };
    Batch batch = make_batch(runs);
    for (BatchRow& row : batch.rows) row.rest_of_image = rest_of_image(row.position);
    device.run(batch, forward, pages);
    Values found = device.read(out);
    for (; !overflowing.empty(); overflowing.pop_back(), --found.rows) {
      const auto row = found.cells.begin() + ptrdiff_t{overflowing.back()} * found.columns;
      found.cells.erase(row, row + found.columns);
    }
    return found;
  }

  AttentionCase case_;
  Attention layer_;
  std::vector<float> slopes_;
  std::vector<float> sinks_;
  std::vector<Values> qkv_;  // By sequence, as are the angles.
  std::vector<Values> angles_;
  std::vector<Answer> answers_;  // [rows of the step, heads * size]
};

void check_attention(Device& device, const std::string& name, const AttentionCase& given) {
  static std::map<std::string, AttentionProblem> solved;
  for (const CacheFormat format : {CacheFormat::Dense, CacheFormat::Fp8}) {
    const std::string title = name + (format == CacheFormat::Fp8 ? ", in fp8" : "");
    SCOPED_TRACE(title);
    solved.try_emplace(title, given, format).first->second.check(device);
  }
}

/// One new row at each of these positions, and then some longer runs.
std::vector<SequenceCase> step_of(const std::vector<int>& decoded, const std::vector<Range>& prefilled) {
  std::vector<SequenceCase> sequences;
  sequences.reserve(decoded.size() + prefilled.size());
  for (const int position : decoded) sequences.push_back({{position, position + 1}});
  for (const Range& positions : prefilled) sequences.push_back({positions});
  return sequences;
}

// Pages have 64 keys, a GPU's chunks 256, and its tiles 16, 64, 128 or 192 queries.
OP_TEST(attention_is_right_at_the_edges_of_pages_and_chunks) {
  check_attention(device, "decode", {.sequences = step_of({0, 1, 15, 16, 63, 64, 65, 255, 256, 257, 512}, {})});
  check_attention(device, "prefill", {.size = 16, .sequences = step_of({}, {{0, 2}, {0, 64}, {0, 65}, {0, 193}})});
  check_attention(device, "both",
                  {.size = 16, .sequences = step_of({70, 300}, {{63, 65}, {64, 81}, {200, 329}, {511, 514}})});
  if (!device.target().on_gpu) return;
  // More chunks than one pass of the merge takes, and than there are blocks for. A few keys carry the weight.
  std::vector<int> positions(20, 3);
  positions[7] = 8500;
  check_attention(device, "long",
                  {.heads = {0, 16}, .group = 4, .size = 16, .sharpness = 12, .sequences = step_of(positions, {})});
}

// Three threads want twelve parts, of which each has at least 256 keys. A task may hold several heads.
OP_TEST(long_sequences_are_cut_into_parts) {
  if (device.target().on_gpu) return;
  for (const std::vector<int>& positions : {std::vector{511}, {1024}, {1300, 800}}) {
    const std::vector<SequenceCase> step = step_of(positions, {});
    check_attention(device, "one head", {.heads = {0, 4}, .group = 4, .size = 16, .sinks = true, .sequences = step});
    check_attention(device, "many heads", {.heads = {1, 14}, .group = 2, .size = 16, .window = 600, .sequences = step});
  }
}

// These are for 132 multiprocessors. A GPU's warps take 16 or 32 keys at a time, in blocks of 8, 4 or 2.
OP_TEST(many_keys_are_streamed) {
  const Target& target = device.target();
  if (!target.on_gpu || target.dtype == DType::Float32 || target.reproducible) return;
  check_attention(device, "streams in even shares",
                  {.heads = {1, 8},
                   .group = 2,
                   .size = 128,
                   .sinks = true,
                   .rotary_pairs = 64,
                   .sharpness = 12,
                   .sequences = step_of({0, 511, 2048, 6800}, {{0, 20}})});
  check_attention(device, "streams in rounds",
                  {.heads = {7, 20},
                   .group = 9,
                   .size = 256,
                   .window = 400,
                   .cap = 2,
                   .rotary_pairs = 5,
                   .rotary_layout = RotaryLayout::Interleaved,
                   .sequences = step_of({15, 16, 31, 32, 63, 64, 399, 400, 415, 500, 640, 700, 1000, 1100}, {})});
  std::vector<int> positions(45);
  for (int i = 0; i < std::ssize(positions); ++i) positions[i] = i % 9 == 0 ? 60 + i : i % 18;
  positions[7] = 600;
  for (const int size : {64, 128}) {
    check_attention(device, str_cat("a crowd of streams at ", size),
                    {.heads = {0, 24},
                     .size = size,
                     .is_shared = size == 64,
                     .alibi = size == 64 ? Alibi::Float32 : Alibi::BFloat16,
                     .sequences = step_of(positions, {})});
  }
}

// Hopper's blocks take several tiles each, and look for their sequences 32 at a time.
OP_TEST(many_prompts_attend_in_one_step) {
  if (!device.target().on_gpu) return;
  std::vector<Range> prompts(70);
  for (int i = 0; i < std::ssize(prompts); ++i) prompts[i] = {i % 3 * 30, i % 3 * 30 + (i % 31 == 5 ? 260 : 2 + i % 4)};
  for (const int size : {16, 80, 144}) {
    check_attention(device, str_cat("many prompts at ", size),
                    {.heads = {0, 4}, .group = 2, .size = size, .sequences = step_of({9}, prompts)});
  }
}

/// Runs of a token and its drafts, and then a lone token and a prompt.
std::vector<SequenceCase> drafts_of(const std::vector<Range>& runs, bool has_others = true) {
  std::vector<SequenceCase> sequences = step_of({}, runs);
  for (SequenceCase& sequence : sequences) sequence.has_drafts = true;
  if (has_others) std::ranges::copy(step_of({70}, {{60, 80}}), std::back_inserter(sequences));
  return sequences;
}

// A GPU block takes one to four tiles of eight queries, by how many blocks there are.
OP_TEST(a_token_and_its_drafts_attend_together) {
  const std::vector<Range> edges{{1, 3}, {60, 68}, {250, 266}, {255, 257}, {256, 259}, {510, 515}};
  check_attention(device, "drafts", {.heads = {0, 8}, .group = 4, .rotary_pairs = 16, .sequences = drafts_of(edges)});
  check_attention(device, "drafts, cut groups",
                  {.heads = {2, 7}, .group = 3, .size = 80, .sinks = true, .sequences = drafts_of(edges)});
  check_attention(device, "drafts, window",
                  {.window = 9, .cap = 2, .alibi = Alibi::Float32, .sequences = drafts_of(edges)});
  check_attention(device, "drafts, chunked", {.window = 64, .chunked = true, .sequences = drafts_of(edges)});
  check_attention(device, "drafts, shared keys",
                  {.group = 2, .is_shared = true, .rotary_pairs = 8, .sequences = drafts_of(edges)});
  check_attention(
      device, "drafts, latents",
      {.heads = {0, 5}, .group = 5, .size = 48, .latent = 32, .rotary_pairs = 8, .sequences = drafts_of(edges)});
  for (const int window : {0, 40}) {
    check_attention(device, str_cat("a block, window ", window),
                    {.group = 2, .window = window, .causal = false, .sequences = drafts_of(edges, false)});
  }
  if (!device.target().on_gpu) return;
  for (const int size : {128, 256, 512}) {
    check_attention(
        device, str_cat("drafts, size ", size),
        {.group = 2, .size = size, .window = size == 512 ? 130 : 0, .sequences = drafts_of({{120, 136}, {380, 388}})});
  }
  // Only a GPU's activations can overflow so.
  const auto spoilt = drafts_of({{3, 9}, {250, 259}});
  check_attention(device, "drafts that overflow", {.rotary_pairs = 8, .overflows = true, .sequences = spoilt});
  check_attention(device, "latents that overflow",
                  {.group = 2, .size = 48, .latent = 32, .rotary_pairs = 8, .overflows = true, .sequences = spoilt});
  std::vector<Range> crowd(40, {3, 12});
  crowd[7] = {4090, 4101};
  check_attention(device, "drafts in a crowd",
                  {.heads = {0, 16}, .group = 4, .size = 16, .sharpness = 12, .sequences = drafts_of(crowd)});
}

// A GPU has kernels for up to 64, 96, 128, 256 and 512. Above 128 its chunks have 128 keys.
OP_TEST(attention_is_right_for_every_head_size) {
  const bool on_gpu = device.target().on_gpu;
  for (const int size :
       on_gpu ? std::vector{48, 64, 80, 96, 112, 128, 144, 256, 272, 512} : std::vector{48, 112, 512}) {
    check_attention(
        device, str_cat("size ", size, on_gpu ? " on a GPU" : ""),
        {.group = 2,
         .size = size,
         .rotary_pairs = size / 2,
         .sequences = on_gpu ? step_of({127, 128, 300}, {{0, 20}, {130, 265}}) : step_of({128}, {{60, 73}})});
  }
}

// A rank's heads may start and end inside a group. The group picks the CPU's tile, and a GPU block takes eight heads.
OP_TEST(grouped_heads_read_their_own_keys) {
  const std::vector<std::pair<int, Range>> groups_and_heads{
      {1, {0, 1}}, {1, {3, 8}}, {2, {0, 10}}, {2, {1, 8}}, {2, {0, 7}},  {3, {2, 7}},   {4, {0, 8}},
      {5, {0, 5}}, {6, {0, 6}}, {7, {7, 14}}, {8, {0, 8}}, {9, {4, 18}}, {13, {0, 13}}, {25, {0, 25}}};
  for (const auto& [group, heads] : groups_and_heads) {
    check_attention(device, str_cat("heads ", heads.begin, " to ", heads.end, " in groups of ", group),
                    {.heads = heads, .group = group, .size = 112, .sequences = step_of({148}, {{62, 67}})});
  }
}

OP_TEST(a_window_hides_older_keys) {
  for (const int window : {1, 7, 64, 65, 257}) {
    check_attention(
        device, str_cat("window ", window),
        {.size = 16, .window = window, .sequences = step_of({6, 64, 256, 320, 520}, {{0, 70}, {250, 330}})});
  }
}

OP_TEST(a_row_of_an_image_sees_the_rest_of_it) {
  const std::vector<SequenceCase> step = step_of({20, 300}, {{0, 290}, {60, 270}});
  for (const int size : device.target().on_gpu ? std::vector{64, 128, 256, 512} : std::vector{16}) {
    for (const int window : {0, 40}) {
      check_attention(device, str_cat("an image at size ", size, " and window ", window),
                      {.group = 2, .size = size, .window = window, .image = {60, 263}, .sequences = step});
    }
  }
}

OP_TEST(a_chunked_window_starts_anew_at_its_multiples) {
  for (const int window : {5, 64, 100}) {
    check_attention(device, str_cat("chunks of ", window),
                    {.size = 16,
                     .window = window,
                     .chunked = true,
                     .sequences = step_of({6, 64, 299, 300}, {{0, 70}, {250, 330}})});
  }
}

OP_TEST(a_sink_counts_once_and_shared_keys_are_only_read) {
  const std::vector<SequenceCase> step = step_of({0, 70, 300}, {{0, 20}, {250, 270}});
  for (const int size : {32, 272}) {
    check_attention(device, str_cat("sinks at ", size),
                    {.heads = {1, 5}, .group = 3, .size = size, .sinks = true, .sequences = step});
    check_attention(device, str_cat("shared at ", size),
                    {.group = 2, .size = size, .window = 150, .is_shared = true, .rotary_pairs = 8, .sequences = step});
  }
}

// A GPU block takes 32 queries through 32 keys at a time, and decode rows share their keys out from 128 or 256 on.
OP_TEST(a_latent_is_key_and_value_of_all_heads) {
  check_attention(device, "small latents",
                  {.heads = {2, 37},
                   .group = 40,
                   .size = 48,
                   .latent = 32,
                   .rotary_pairs = 5,
                   .rotary_layout = RotaryLayout::Interleaved,
                   .sequences = step_of({0, 31, 32, 255, 256, 600}, {{0, 3}, {250, 260}})});
  check_attention(device, "large latents",
                  {.heads = {0, 5},
                   .group = 5,
                   .size = 576,
                   .latent = 512,
                   .rotary_pairs = 32,
                   .sequences = step_of({127, 300}, {{120, 135}})});
  if (!device.target().on_gpu) return;
  std::vector<int> positions(20, 3);  // So many rows take larger shares, and one alone more than a pass of the merge.
  positions[7] = 4500;
  for (const int rows : {20, 1}) {
    check_attention(device, str_cat("long latents in ", rows),
                    {.heads = {0, 3},
                     .group = 3,
                     .size = 32,
                     .latent = 16,
                     .sharpness = 12,
                     .sequences = step_of(rows == 1 ? std::vector{4500} : positions, {})});
  }
}

OP_TEST(attention_applies_rotation_alibi_and_cap) {
  const std::vector<SequenceCase> step = step_of({0, 300}, {{0, 20}, {250, 270}});
  for (const int pairs : {5, 16}) {
    check_attention(device, str_cat(pairs, " pairs in halves"), {.rotary_pairs = pairs, .sequences = step});
    check_attention(device, str_cat(pairs, " interleaved pairs"),
                    {.rotary_pairs = pairs, .rotary_layout = RotaryLayout::Interleaved, .sequences = step});
  }
  check_attention(device, "ALiBi", {.heads = {1, 4}, .alibi = Alibi::Float32, .sequences = step});
  check_attention(device, "bfloat16 ALiBi", {.heads = {1, 4}, .alibi = Alibi::BFloat16, .sequences = step});
  check_attention(device, "cap", {.window = 100, .cap = 1.5F, .sequences = step});
}

OP_TEST(attention_norms_queries_and_keys_on_its_way) {
  if (!device.target().on_gpu || device.target().dtype == DType::Float32) return;
  for (const int size : {64, 128, 256}) {
    const auto check = [&](const char* name, std::vector<SequenceCase> sequences) {
      check_attention(device, str_cat("norms of ", size, name),
                      {.heads = {1, 12},
                       .group = 5,
                       .size = size,
                       .rotary_pairs = size / 2,
                       .norms = true,
                       .sequences = std::move(sequences)});
    };
    check(" in chunks", step_of({0, 300}, {{60, 70}}));
    check(" in streams", step_of({3, 900, 900, 1000, 1100, 1100, 1200, 1200, 1300, 1400, 1500}, {}));
    check(" with drafts", drafts_of({{62, 66}}));
  }
}

OP_TEST(no_row_attends_to_padding_and_an_encoder_sees_ahead) {
  const std::vector<SequenceCase> step{{{0, 1}}, {{0, 5}}, {{0, 130}}, {{0, 70}, 1}, {{0, 70}, 64}, {{0, 140}, 65}};
  check_attention(device, "encoder", {.size = 16, .causal = false, .sequences = step});
  check_attention(device, "wide encoder",
                  {.heads = {0, 1}, .size = 272, .causal = false, .sequences = {{{0, 5}}, {{0, 40}, 33}}});
  check_attention(device, "padded decoder", {.size = 16, .sequences = step});
}

/// One head with an fp8 cache, whose rows are those of `qkv`.
class CodedHead {
 public:
  CodedHead(Device& device, int size, int page_count)
      : layer{.heads = {0, 1},
              .kv_heads = {0, 1},
              .head_stride = size,
              .cache_type = device.target().dtype,
              .cache_format = CacheFormat::Fp8},
        device_(device) {
    const Rows memory =
        device.output(DType::Float32, page_count, static_cast<int>(layer.layer_bytes() / sizeof(float)), 0);
    for (int page = 0; page < page_count; ++page) pages_.push_back(memory.at(page, 0));
  }

  Values attend(const Values& qkv, const std::vector<Run>& runs) const {
    const Device::Scope scope(device_);
    const Rows in = device_.input(device_.activations(), qkv);
    const Rows out = device_.output(device_.activations(), qkv.rows, layer.head_stride);
    device_.run(make_batch(runs), [&](const Step& step) { device_.backend().attention(step, layer, in, out); }, pages_);
    return device_.read(out);
  }

  Attention layer;

 private:
  Device& device_;
  std::vector<std::byte*> pages_;
};

constexpr int kCodeRows = 254;  // One for each finite code.

/// Runs each row by itself, as a prompt with a window of one key and as decode rows.
void check_rows_alone(CodedHead& head, const Values& qkv, FunctionRef<Bounded(int row, int column)> expected) {
  head.layer.window = 1;
  expect_close("a prompt", head.attend(qkv, {{{0, kCodeRows}, kNoKeyLimit, {0, 1, 2, 3}}}), expected);
  std::vector<Run> runs;
  runs.reserve(kCodeRows);
  for (int row = 0; row < kCodeRows; ++row)
    runs.push_back({{row % kPageTokens, row % kPageTokens + 1}, kNoKeyLimit, {row / kPageTokens}});
  expect_close("decode rows", head.attend(qkv, runs), expected);
}

/// A code times the largest scale, and `sixteenths` of the way to the next code.
float near_code(int index, int sixteenths) {
  const int code = index % kCodeRows / 2;
  const float size = cache_code_value(code) +
                     (cache_code_value(code + 1) - cache_code_value(code)) * static_cast<float>(sixteenths) / 16;
  return 128 * (index % 2 == 0 ? size : -size);
}

// A value alone is its own output. The rows' sizes reach from saturation to below the smallest scale.
OP_TEST(an_fp8_cache_rounds_values_to_the_nearest_code) {
  for (const int size : {64, 128, 256, 272}) {
    for (const int exponent : {0, -1, -13, -22, -26}) {
      SCOPED_TRACE(str_cat("size ", size, " and exponent ", exponent));
      const Device::Scope scope(device);
      Values qkv(kCodeRows, 3 * size, [&](int row, int column) {
        const int d = column - 2 * size;
        const float element = d < 0 ? 0 : d == row % size ? 65024 : near_code(row + d / 16 * 5, d % 16);
        return round_to(device.activations(), std::ldexp(element, exponent));
      });
      Values kept(kCodeRows, size, [&](int row, int d) { return qkv[row][2 * size + d]; });
      for (int row = 0; row < kCodeRows; ++row) round_to_codes(std::span(kept[row], size));
      CodedHead head(device, size, 4);
      check_rows_alone(head, qkv, [&](int row, int d) { return Bounded{kept[row][d]}; });
    }
  }
}

// A query picks one dimension of its key, and weighs that against a sink. A neighbouring code moves the output by 1%.
OP_TEST(an_fp8_cache_gives_back_every_code_of_a_key) {
  for (const int size : {64, 128, 256, 272}) {
    SCOPED_TRACE(str_cat("size ", size));
    const Device::Scope scope(device);
    Values qkv(kCodeRows, 3 * size, [&](int, int column) {
      return column < size ? 0.0F : column < 2 * size ? 32768.0F : 1.0F;
    });
    for (int row = 0; row < kCodeRows; ++row) {
      const float key = qkv[row][size + row * 7 % size] = near_code(row, 0);
      qkv[row][row * 7 % size] = key == 0 ? 1 : std::ldexp(1.0F, -std::ilogb(key));
    }
    CodedHead head(device, size, 4);
    head.layer.sinks = device.array(std::vector{0.0F});
    check_rows_alone(head, qkv, [&](int row, int) {
      const double share = 1 / (1 + std::exp(-qkv[row][row * 7 % size] * qkv[row][size + row * 7 % size]));
      return stored_as(device.activations(), {share, 16 * kUlp});  // The key's own weight is 1 on a GPU, and exact.
    });
  }
}

OP_TEST(an_fp8_cache_hides_no_nan_and_no_infinity) {
  constexpr int kPrompt = 3;
  for (const int size : {32, 272}) {
    for (const float fault : {NAN, INFINITY, -INFINITY}) {
      for (const int column : {size + 5, 2 * size + 5}) {
        SCOPED_TRACE(str_cat(fault, " in column ", column, " at size ", size));
        const Device::Scope scope(device);
        const CodedHead head(device, size, 2);
        const Values fine(2, 3 * size, [](int, int) { return 0.25F; });
        Values qkv = repeated(fine, 1 + kPrompt);
        qkv[0][column] = qkv[1][column] = fault;  // A decode row, and a prompt's first.
        const auto spoilt = [](int, int) { return Bounded{NAN}; };
        expect_close("at once", head.attend(qkv, {{{0, 1}}, {{0, kPrompt}, kNoKeyLimit, {1}}}), spoilt);
        expect_close("later", head.attend(fine, {{{1, 2}}, {{kPrompt, kPrompt + 1}, kNoKeyLimit, {1}}}), spoilt);
      }
    }
  }
}

}  // namespace
}  // namespace shardwise::op_tests
