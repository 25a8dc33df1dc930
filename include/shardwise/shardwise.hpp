#pragma once

// Runs a pre-sharded folder, as `shardwise shard` writes it. Every failure throws std::runtime_error with a
// message that names the cause and the fix, or std::bad_alloc.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace shardwise {

struct LoadOptions {
  std::vector<std::string> devices{"cpu"};    // One a rank: "cpu" or "cuda:N". Any count loads any folder.
  std::optional<std::string> dtype;           // "float32", "float16" or "bfloat16"; by default the folder's.
  int threads = 0;                            // For all ranks together; 0 for one on each core.
  std::optional<std::size_t> kv_cache_bytes;  // For each rank; by default 90% of what is free after loading.
  bool reproducible = false;                  // The same bits for any rank count and batch.
  int pp = 1;  // Pipeline stages. Each takes an equal run of the devices, and splits its layers among them.
  std::optional<std::string> kv_cache_dtype;  // "fp8" keeps keys and values in 8 bits; by default they have `dtype`.
  bool offload = false;                       // Weights that a GPU has no room for stay in the host's memory.
  std::optional<std::size_t> memory;          // The most that a rank takes of its device.
};

/// The folder's generation_config.json is not read.
struct GenerateOptions {
  std::optional<int> max_new_tokens;  // By default up to an end token or the context limit.
  std::vector<std::int32_t> end_tokens;
  float temperature = 0;  // 0 takes the likeliest token.
  int top_k = 0;
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  std::uint64_t seed = 0;
};

/// Any number of threads may use a model at once. Their requests are batched together.
class __attribute__((visibility("default"))) Model {
 public:
  explicit Model(const std::filesystem::path& folder, const LoadOptions& options = {});
  Model(Model&& other) noexcept;
  Model& operator=(Model&& other) noexcept;
  ~Model();

  int vocabulary() const;

  /// The new tokens. An end token is the last of them.
  std::vector<std::int32_t> generate(std::span<const std::int32_t> prompt, const GenerateOptions& options = {}) const;

  /// The logits after each token of the prompt, as [tokens, vocabulary].
  std::vector<float> logits(std::span<const std::int32_t> prompt) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardwise
