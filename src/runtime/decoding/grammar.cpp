#include "runtime/decoding/grammar.hpp"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "backend/sampling.hpp"
#include "core/checksum.hpp"
#include "core/errors.hpp"

namespace shardwise {

GrammarVocabulary::GrammarVocabulary(const std::string& library, const TokenBytes& tokens)
    : library_(library), end_(static_cast<int32_t>(tokens.bytes.size())), tokenizer_(nullptr, library_.free_tokenizer) {
  std::vector<uint32_t> lengths;
  std::string bytes;
  const auto add = [&](const std::string& token) {
    lengths.push_back(static_cast<uint32_t>(token.size()));
    bytes += token;
  };
  std::ranges::for_each(tokens.bytes, add);
  add("\xff<|end of the grammar|>");

  // Without the real tokenizer llguidance forces no token, and allows every way to spell a text.
  const llguidance::TokenizerOptions options{.vocabulary = static_cast<uint32_t>(lengths.size()),
                                             .end_token = static_cast<uint32_t>(end_),
                                             .token_lengths = lengths.data(),
                                             .token_bytes = bytes.data(),
                                             .tokenizes_greedily = true};
  std::array<char, 256> error{};
  tokenizer_.reset(library_.new_tokenizer(&options, error.data(), error.size()));
  if (!tokenizer_) fail(ErrorKind::Input, "no grammar can be followed with this tokenizer: ", error.data());
}

Grammar::Grammar(std::shared_ptr<const GrammarVocabulary> vocabulary, const std::string& lark)
    : vocabulary_(std::move(vocabulary)),
      digest_(Digest().add(lark).value() | 1),
      matcher_(nullptr, library().free_matcher) {
  if (lark.find('\0') != std::string::npos) fail(ErrorKind::Input, "the grammar holds a NUL; write it as \\x00");
  llguidance::MatcherOptions options;
  library().set_defaults(&options, vocabulary_->tokenizer_.get());
  options.buffer_log_level = options.stderr_log_level = 0;
  options.quotes_text_in_errors = false;
  matcher_.reset(library().new_matcher(&options, "lark", lark.c_str()));
  library().compute_mask(matcher_.get());  // Finds a grammar that no text fits, and warms the lexer for every copy.
  if (const std::string reason = failure(); !reason.empty())
    fail(ErrorKind::Input, "the constraint cannot be enforced: ", reason, "; simplify it");
}

Grammar::Grammar(const Grammar& other)
    : vocabulary_(other.vocabulary_),
      digest_(other.digest_),
      matcher_(library().clone_matcher(other.matcher_.get()), library().free_matcher) {}

void Grammar::advance(std::span<const int32_t> tokens) {
  if (!tokens.empty()) library().consume_tokens(matcher_.get(), tokens.data(), tokens.size());
}

void Grammar::roll_back(size_t tokens) {
  if (tokens > 0) library().rollback(matcher_.get(), tokens);
}

void Grammar::write_mask(std::span<const int32_t> end_tokens, std::span<uint32_t> mask) {
  std::ranges::fill(mask, 0);
  if (library().compute_mask(matcher_.get()) != 0) return;
  const uint32_t* own = library().get_mask(matcher_.get());
  const int32_t end = vocabulary_->end_;
  const size_t last_word = end / kMaskBits;
  std::copy_n(own, std::min(last_word + 1, mask.size()), mask.begin());
  if (!mask_allows(own, end)) return;
  if (last_word < mask.size()) mask[last_word] &= ~mask_bit(end);
  for (const int32_t token : end_tokens) mask[token / kMaskBits] |= mask_bit(token);
}

std::string Grammar::failure() const {
  constexpr size_t kLongest = 400;
  const char* error = library().get_error(matcher_.get());
  std::string reason = error != nullptr ? error : "";
  size_t size = std::min(reason.find('\n'), kLongest);
  while (size < reason.size() && (reason[size] & 0xc0) == 0x80) --size;  // Not inside a character.
  return reason.substr(0, size);
}

}  // namespace shardwise
