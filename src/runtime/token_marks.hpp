#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "model/sampling.hpp"
#include "runtime/request.hpp"

namespace shardwise {

/// Which of a sequence's tokens its penalties and biases apply to.
class TokenMarks {
 public:
  /// `spec` must outlive this object.
  explicit TokenMarks(const RequestSpec& spec);

  void add_generated(int32_t token);

  /// Appends them to a step's `marked`, and points `output` at them.
  void mark(Output& output, std::vector<int32_t>& marked, bool bans_end_tokens) const;

 private:
  struct Shift {
    int32_t count = 0;
    float bias = 0;
  };

  const RequestSpec& spec_;
  std::vector<int32_t> seen_;  // Sorted; kept only for the repetition penalty.
  std::map<int32_t, Shift> shifts_;
};

}  // namespace shardwise
