#include "runtime/stop_strings.hpp"

#include <algorithm>
#include <utility>

namespace shardwise {

StopStrings::StopStrings(std::span<const std::string> stops, const TokenBytes* tokens, std::span<const int32_t> prompt,
                         bool drops_first_space)
    : stops_(stops), tokens_(tokens), drops_next_space_(drops_first_space) {
  for (const std::string& stop : stops) longest_ = std::max(longest_, stop.size());
  for (const int32_t token : prompt) push(token);
}

bool StopStrings::push(int32_t token) {
  if (stops_.empty() || std::cmp_greater_equal(token, tokens_->bytes.size())) return false;
  if (tail_.size() > longest_) tail_.erase(0, tail_.size() - longest_);
  const size_t old = tail_.size();
  tail_ += tokens_->bytes[token];
  if (!tail_.empty() && std::exchange(drops_next_space_, false) && tail_.front() == ' ') tail_.erase(0, 1);
  return std::ranges::any_of(stops_, [&](const std::string& stop) {
    return tail_.find(stop, old - std::min(old, stop.size() - 1)) != std::string::npos;
  });
}

}  // namespace shardwise
