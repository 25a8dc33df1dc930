#include "cpu/sampler.hpp"

#include <algorithm>
#include <functional>

namespace shardwise::cpu {
namespace {

/// The k-th largest logit. Most logits fail one comparison with the least of the best so far.
float top_k_threshold(std::span<const float> logits, int k, float* heap) {
  return *(std::partial_sort_copy(logits.begin(), logits.end(), heap, heap + k, std::greater{}) - 1);
}

/// The largest threshold that keeps a share `top_p` of the weight at or above `floor`.
float top_p_threshold(std::span<const float> logits, float floor, float largest, const SamplingOptions& options,
                      float* scratch) {
  const auto weight_of = [&](std::span<const float> values) {
    uint64_t weight = 0;
    for (const float value : values) weight += fixed_weight((value - largest) / options.temperature);
    return weight;
  };
  floor = std::max(floor, largest - 28 * options.temperature);  // Lower logits have a fixed weight of zero.
  std::span<float> left(scratch, std::ranges::copy_if(logits, scratch, [&](float x) { return x >= floor; }).out);
  uint64_t needed = nucleus_weight(weight_of(left), options.top_p);

  // A few tokens usually carry the weight, so look among the best before halving the rest.
  for (size_t best = 64; left.size() > 1; best *= 8) {
    best = std::min(best, left.size() / 2);
    std::ranges::nth_element(left, left.begin() + static_cast<ptrdiff_t>(best), std::greater{});
    const uint64_t weight = weight_of(left.first(best));
    left = weight >= needed ? left.first(best) : left.subspan(best);
    if (weight < needed) needed -= weight;
  }
  return left.front();
}

/// A heap, whose front is the last of the best so far.
void find_top(std::span<const float> logits, std::span<TopLogit> top) {
  int32_t token = 0;
  for (; token < std::ssize(top); ++token) top[token] = {token, logits[token]};
  std::ranges::make_heap(top, &TopLogit::precedes);
  for (; token < std::ssize(logits); ++token) {
    if (logits[token] <= top.front().logit) continue;
    std::ranges::pop_heap(top, &TopLogit::precedes);
    top.back() = {token, logits[token]};
    std::ranges::push_heap(top, &TopLogit::precedes);
  }
}

int32_t draw(std::span<const float> logits, float largest, const SamplingOptions& options, NoiseKey noise_key,
             float* scratch) {
  float threshold = -INFINITY;
  if (options.top_k > 0 && options.top_k < std::ssize(logits)) {
    threshold = top_k_threshold(logits, options.top_k, scratch);
  }
  if (options.top_p < 1) threshold = top_p_threshold(logits, threshold, largest, options, scratch);
  threshold = std::max(threshold, min_p_threshold(options, largest));

  Choice choice;
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] < threshold) continue;
    choice.offer_with_noise((logits[token] - largest) / options.temperature, token, noise_key);
  }
  return choice.token;
}

/// The Team of backend/shortlist.hpp.
struct OneThread {
  static int worker() { return 0; }
  static int workers() { return 1; }
  static void sync() {}
  static float max(float value) { return value; }
  static auto sum(auto value) { return value; }
  static Choice best(Choice choice) { return choice; }
  static int claim(int32_t& counter) { return counter++; }
};

struct AllColumns {
  std::span<const float> logits;

  void for_each(auto visit) const {
    for (int32_t column = 0; column < std::ssize(logits); ++column) visit(logits[column], column);
  }
};

}  // namespace

Sampled sample_output(const Kernels& kernels, const Step& step, const Output& output, std::span<float> logits,
                      std::span<TopLogit> top_logits, float* scratch) {
  const auto count = static_cast<int>(logits.size());
  auto [largest, finite] = kernels.summarize(logits.data(), count);
  if (!finite) return {};
  Sampled sampled;
  if (output.wants_logprob) sampled.log_sum = largest + logf(kernels.sum_exp(logits.data(), count, largest));
  if (output.top.size() > 0) find_top(logits, top_logits.subspan(output.top.begin, output.top.size()));
  if (output.given_token != kNoToken) return {output.given_token, logits[output.given_token], sampled.log_sum};

  const LogitProcessor processor = step.logit_processor(output);
  const bool keeps_raw = output.wants_logprob && output.changes_logits();
  const float own_raw = keeps_raw ? processor.keep_raw(logits.data(), 0, 1) : 0;
  if (output.changes_logits()) {
    processor.apply(logits.data(), {0, count}, 0, 1, [] {});
    largest = kernels.summarize(logits.data(), count).largest;
    if (!can_choose(largest)) return {failure_of(largest)};
  }
  sampled.token = output.options.temperature > 0
                      ? draw(logits, largest, output.options, step.noise_key(output), scratch)
                      : static_cast<int32_t>(std::ranges::find(logits, largest) - logits.begin());
  sampled.logit = logits[sampled.token];
  if (keeps_raw) sampled.logit = processor.raw_logit(sampled.token, own_raw, sampled.logit);
  return sampled;
}

void write_shortlist(const Kernels& kernels, const Step& step, const Output& output, std::span<float> logits,
                     int32_t first_token, Shortlist& list) {
  list = {};
  if (logits.empty()) return;
  const auto count = static_cast<int>(logits.size());
  auto [largest, finite] = kernels.summarize(logits.data(), count);
  if (!finite) {
    list.not_finite = 1;
    return;
  }
  if (output.changes_logits()) {
    const LogitProcessor processor = step.logit_processor(output);
    processor.apply(logits.data(), {first_token, first_token + count}, 0, 1, [] {});
    largest = kernels.summarize(logits.data(), count).largest;
  }
  const auto column = static_cast<int32_t>(std::ranges::find(logits, largest) - logits.begin());
  if (column == count) return;  // All are banned, and the search gave the value that it starts from.

  const SamplingOptions& options = output.options;
  float heap[kMaxShortlistTopK];
  const float kth =
      options.has_top_k() && options.top_k < count ? top_k_threshold(logits, options.top_k, heap) : -INFINITY;
  ShortlistDraft draft;
  const ShortlistWriter<OneThread> writer{.options = options,
                                          .noise_key = step.noise_key(output),
                                          .first_token = first_token,
                                          .best = {first_token + column, largest},
                                          .kth = kth,
                                          .draft = draft};
  writer.write(AllColumns{logits}, list);
}

Sampled choose_from_shortlists(const Step& step, const Output& output, Rows lists) {
  return {ShortlistChooser<OneThread>{.output = output, .lists = lists}.choose(step.noise_key(output))};
}

}  // namespace shardwise::cpu
