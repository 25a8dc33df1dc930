#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "backend/sampling.hpp"
#include "runtime/request.hpp"

namespace shardwise {

/// Which of a sequence's tokens its penalties, biases and bans apply to.
class LogitRules {
 public:
  /// `spec` must outlive this object.
  explicit LogitRules(const RequestSpec& spec);

  void add_generated(int32_t token);

  /// Whether they depend on the tokens of a sequence that has at least `length`.
  bool need_tokens(int length) const;

  /// Appends them to a step's `rule_words`, and points `output` at them. `before` holds the tokens before the row's
  /// own.
  void append_to(Output& output, std::vector<int32_t>& rule_words, std::span<const int32_t> before, bool is_last) const;

 private:
  struct Additive {
    int32_t count = 0;
    float bias = 0;
  };

  struct Ban {
    int32_t token = 0;
    int32_t follows = kAnyToken;
  };

  std::vector<Ban> bans(std::span<const int32_t> before) const;

  const RequestSpec& spec_;
  std::vector<int32_t> seen_;  // Sorted; kept only for the repetition penalty.
  std::map<int32_t, Additive> additive_;
};

}  // namespace shardwise
