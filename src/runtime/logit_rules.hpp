#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "backend/sampling.hpp"
#include "runtime/request.hpp"

namespace shardwise {

/// Which of a sequence's tokens its penalties, biases and bans apply to.
class TokenMarks {
 public:
  /// `spec` must outlive this object.
  explicit TokenMarks(const RequestSpec& spec);

  void add_generated(int32_t token);

  /// Appends them to a step's `marked`, and points `output` at them. `before` holds the tokens before the row's own.
  void mark(Output& output, std::vector<int32_t>& marked, std::span<const int32_t> before, bool is_last) const;

 private:
  struct Shift {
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
  std::map<int32_t, Shift> shifts_;
};

}  // namespace shardwise
