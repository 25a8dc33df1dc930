#pragma once

#include <gtest/gtest.h>

#include <string>

#include "core/errors.hpp"
#include "model/spec.hpp"

namespace shardwise {

inline ModelSpec small_spec(int heads = 4, int kv_heads = 4, int mlp = 128) {
  return {.vocabulary = 131,
          .context = 512,
          .hidden = 32,
          .embedding = 32,
          .layers = {{AttentionSpec{.heads = heads, .kv_heads = kv_heads, .head_dim = 8}, MlpSpec{.width = mlp}}}};
}

/// Succeeds if `action` throws an Error of this kind whose message holds `text`.
template <class Action>
testing::AssertionResult fails_with(ErrorKind kind, const std::string& text, Action action) {
  try {
    action();
  } catch (const Error& error) {
    if (error.kind() == kind && std::string(error.what()).find(text) != std::string::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "another error: " << error.what();
  }
  return testing::AssertionFailure() << "no error";
}

}  // namespace shardwise
