#include "runtime/decoding/grammar_cursor.hpp"

#include <algorithm>
#include <ctime>

#include "backend/sampling.hpp"
#include "core/errors.hpp"

namespace shardwise {
namespace {

double thread_cpu_seconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

}  // namespace

std::string GrammarCursor::failure() const {
  if (saved_ < 0) return str_cat("its masks take more than ", 1000 * kEarned, " ms each");
  return grammar_ ? grammar_->failure() : "";
}

void GrammarCursor::write_masks(const Grammar& grammar, std::span<const int32_t> end_tokens,
                                std::span<const int32_t> generated, std::span<const int32_t> drafts,
                                std::span<uint32_t> masks) {
  if (!grammar_) grammar_.emplace(grammar);
  const double start = thread_cpu_seconds();
  follow(end_tokens, generated, drafts, masks);
  const double earned = kEarned * static_cast<double>(ahead_.size() + 1);
  saved_ = std::min(saved_ + earned - (thread_cpu_seconds() - start), kMostSaved);
  if (saved_ < 0) std::ranges::fill(masks, 0);
}

void GrammarCursor::follow(std::span<const int32_t> end_tokens, std::span<const int32_t> generated,
                           std::span<const int32_t> drafts, std::span<uint32_t> masks) {
  Grammar& own = grammar_.value();
  const std::span fresh = generated.subspan(settled_);
  const size_t accepted = std::ranges::mismatch(ahead_, fresh).in1 - ahead_.begin();
  own.roll_back(ahead_.size() - accepted);
  own.advance(fresh.subspan(accepted));
  settled_ = generated.size();
  ahead_.clear();

  const size_t words = masks.size() / (drafts.size() + 1);
  own.write_mask(end_tokens, masks.first(words));
  for (const int32_t& draft : drafts) {
    if (!mask_allows(&masks[words * ahead_.size()], draft) || std::ranges::count(end_tokens, draft) > 0) return;
    own.advance({&draft, 1});
    ahead_.push_back(draft);
    own.write_mask(end_tokens, masks.subspan(words * ahead_.size(), words));
  }
}

}  // namespace shardwise
