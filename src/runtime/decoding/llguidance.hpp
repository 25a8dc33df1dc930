#pragma once

// The part of llguidance's C interface that the engine calls. Its Python package brings the library.

#include <cstddef>
#include <cstdint>
#include <string>

namespace shardwise::llguidance {

struct Tokenizer;
struct Matcher;

/// The layout is that of LlgTokenizerInitV2, which may grow at its end.
struct TokenizerOptions {
  size_t own_size = sizeof(TokenizerOptions);
  uint32_t vocabulary = 0;
  uint32_t end_token = 0;
  const uint32_t* token_lengths = nullptr;
  const char* token_bytes = nullptr;  // One token after another.
  const char* tokenizer_json = nullptr;
  bool tokenizes_only_text = false;
  const void* tokenize = nullptr;
  bool tokenizes_greedily = false;
  const void* tokenize_context = nullptr;
  const char* const* slices = nullptr;
  const uint32_t* more_end_tokens = nullptr;
  uint32_t more_end_token_count = 0;
};

/// The layout is that of LlgConstraintInit.
struct MatcherOptions {
  const Tokenizer* tokenizer = nullptr;
  uint32_t buffer_log_level = 0;
  uint32_t stderr_log_level = 0;
  bool fast_forwards = false;
  bool backtracks = false;
  uint64_t limits[6] = {};
  bool precomputes_large_lexemes = false;
  bool quotes_text_in_errors = false;
  std::byte later_fields[256] = {};  // Room for what a later release's defaults may write.
};

/// Functions that return an int32_t give 0 on success. After a failure a matcher only fails, and tells why.
struct Library {
  /// The library is never closed.
  explicit Library(const std::string& path);

  Tokenizer* (*new_tokenizer)(const TokenizerOptions*, char* error, size_t error_room);
  void (*free_tokenizer)(Tokenizer*);
  void (*set_defaults)(MatcherOptions*, const Tokenizer*);
  Matcher* (*new_matcher)(const MatcherOptions*, const char* notation, const char* grammar);
  Matcher* (*clone_matcher)(const Matcher*);
  void (*free_matcher)(Matcher*);
  const char* (*get_error)(Matcher*);
  int32_t (*consume_tokens)(Matcher*, const int32_t* tokens, size_t count);
  int32_t (*rollback)(Matcher*, size_t count);
  int32_t (*compute_mask)(Matcher*);
  const uint32_t* (*get_mask)(Matcher*);
};

}  // namespace shardwise::llguidance
