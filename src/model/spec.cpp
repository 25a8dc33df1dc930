#include "model/spec.hpp"

#include <cmath>
#include <utility>

#include "core/errors.hpp"

namespace shardwise {

void ModelSpec::validate() const {
  // Keeps sums of a few sizes inside an int, and positions exact in a float.
  constexpr int64_t kLargest = 1 << 24;
  const std::pair<const char*, int64_t> sizes[] = {{"vocabulary size", vocabulary},
                                                   {"context length", context},
                                                   {"hidden size", hidden},
                                                   {"embedding width", embedding},
                                                   {"head count", heads},
                                                   {"key/value head count", kv_heads},
                                                   {"head size", head_dim},
                                                   {"attention width", int64_t{heads} * head_dim},
                                                   {"MLP width", mlp},
                                                   {"layer count", std::ssize(layers)}};
  for (const auto& [name, size] : sizes) {
    if (size < 1 || size > kLargest) {
      fail(ErrorKind::Config, "the model's ", name, " is ", size, "; it must be between 1 and ", kLargest);
    }
  }
  if (heads % kv_heads != 0) {
    fail(ErrorKind::Config, "the model's ", heads, " query heads are no multiple of its ", kv_heads,
         " key/value heads; correct the config");
  }
  if (2 * std::ssize(rotary_frequencies) > head_dim) {
    fail(ErrorKind::Config, "the model rotates ", 2 * rotary_frequencies.size(), " dimensions of heads that have ",
         head_dim, "; correct the config");
  }
  if (!alibi_slopes.empty() && std::ssize(alibi_slopes) != heads) {
    fail(ErrorKind::Config, "the model has ", alibi_slopes.size(), " ALiBi slopes for ", heads, " heads");
  }
  if (!std::isfinite(norm_epsilon) || norm_epsilon < 0) {
    fail(ErrorKind::Config, "the model's norm epsilon is ", norm_epsilon, "; it must be 0 or more");
  }
  if (block != BlockLayout::Sequential && norm_placement != NormPlacement::Before) {
    fail(ErrorKind::Config, "parallel blocks need their norms before attention and the MLP");
  }
  if (norm_placement == NormPlacement::After && final_norm) {
    fail(ErrorKind::Config, "a model whose blocks end in a norm cannot have a final norm too");
  }
  for (const LayerSpec& layer : layers) {
    if (layer.window < 0) fail(ErrorKind::Config, "an attention window of ", layer.window, " is negative");
  }
}

}  // namespace shardwise
