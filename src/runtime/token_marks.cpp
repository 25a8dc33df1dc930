#include "runtime/token_marks.hpp"

#include <algorithm>
#include <bit>
#include <span>

namespace shardwise {

TokenMarks::TokenMarks(const RequestSpec& spec) : spec_(spec) {
  for (const auto& [token, bias] : spec.logit_bias) shifts_[token].bias = bias;
  if (spec.sampling.repetition_penalty == 1) return;
  seen_ = spec.prompt;
  seen_.insert(seen_.end(), spec.also_penalised.begin(), spec.also_penalised.end());
  std::ranges::sort(seen_);
  seen_.erase(std::ranges::unique(seen_).begin(), seen_.end());
}

void TokenMarks::add_generated(int32_t token) {
  if (spec_.sampling.counts_tokens()) ++shifts_[token].count;
  if (spec_.sampling.repetition_penalty == 1) return;
  const auto place = std::ranges::lower_bound(seen_, token);
  if (place == seen_.end() || *place != token) seen_.insert(place, token);
}

void TokenMarks::mark(Output& output, std::vector<int32_t>& marked, bool bans_end_tokens) const {
  const auto reserve = [&](size_t count, size_t words) {
    const auto begin = static_cast<int>(marked.size());
    marked.resize(marked.size() + count * words);
    return Range{begin, begin + static_cast<int>(count)};
  };
  const auto append = [&](std::span<const int32_t> ids) {
    const Range range = reserve(ids.size(), 1);
    std::ranges::copy(ids, marked.begin() + range.begin);
    return range;
  };
  output.penalised = append(seen_);
  if (bans_end_tokens) output.banned = append(spec_.end_tokens);
  output.shifted = reserve(shifts_.size(), 3);
  for (size_t place = output.shifted.begin; const auto& [token, shift] : shifts_) {
    marked[place] = token;
    marked[place + shifts_.size()] = shift.count;
    marked[place + 2 * shifts_.size()] = std::bit_cast<int32_t>(shift.bias);
    ++place;
  }
}

}  // namespace shardwise
