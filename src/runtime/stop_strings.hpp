#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace shardwise {

/// The UTF-8 bytes that each token id adds to a text. Ids past the end add none.
struct TokenBytes {
  std::vector<std::string> bytes;
};

/// Finds stop strings in a stream of tokens, wherever the tokens cut them.
class StopStrings {
 public:
  /// A match may begin in `prompt`, but must end after it. `tokens` may be null if there are no `stops`.
  /// Both must outlive this object. With `drops_first_space`, a space that the text starts with is no part of it.
  StopStrings(std::span<const std::string> stops, const TokenBytes* tokens, std::span<const int32_t> prompt,
              bool drops_first_space = false);

  /// Appends a token, and says whether it completes a stop string.
  bool push(int32_t token);

 private:
  std::span<const std::string> stops_;
  const TokenBytes* tokens_;
  bool drops_next_space_;
  size_t longest_ = 0;
  std::string tail_;
};

}  // namespace shardwise
