#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "runtime/decoding/llguidance.hpp"
#include "runtime/stop_strings.hpp"

namespace shardwise {

/// A tokenizer's tokens as a trie, over which any number of threads may compile grammars at once.
class GrammarVocabulary {
 public:
  /// `library` is the path of llguidance's.
  GrammarVocabulary(const std::string& library, const TokenBytes& tokens);

 private:
  friend class Grammar;

  llguidance::Library library_;

  /// One past the last token. llguidance takes it for the end token, so that each request can have its own.
  int32_t end_;
  std::unique_ptr<llguidance::Tokenizer, void (*)(llguidance::Tokenizer*)> tokenizer_;
};

/// A compiled grammar, and a place in it. One thread at a time may move it, and any number may copy it.
class Grammar {
 public:
  /// At its start. Throws if the text, which is llguidance's Lark, is wrong or too complex.
  Grammar(std::shared_ptr<const GrammarVocabulary> vocabulary, const std::string& lark);
  Grammar(const Grammar& other);
  Grammar& operator=(const Grammar&) = delete;
  ~Grammar() = default;

  /// Of the text. It is never 0.
  uint64_t digest() const { return digest_; }

  /// Each must be allowed where it comes.
  void advance(std::span<const int32_t> tokens);
  void roll_back(size_t tokens);

  /// Sets the bits of the tokens that may come next, with `end_tokens` if the text may end here. After a failure it
  /// sets none.
  void write_mask(std::span<const int32_t> end_tokens, std::span<uint32_t> mask);

  /// Why it can go no further, or nothing.
  std::string failure() const;

 private:
  const llguidance::Library& library() const { return vocabulary_->library_; }

  std::shared_ptr<const GrammarVocabulary> vocabulary_;
  uint64_t digest_;
  std::unique_ptr<llguidance::Matcher, void (*)(llguidance::Matcher*)> matcher_;
};

}  // namespace shardwise
