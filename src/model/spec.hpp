#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "model/block_specs.hpp"

namespace shardwise {

/// Where a block's norm stands.
enum class NormPlacement : uint8_t {
  Before,      // x + f(norm(x))
  BeforeKept,  // n + f(n), where n = norm(x)
  After,       // norm(x + f(x))
};

/// How a block reads and writes a residual of several streams.
enum class StreamMixing : uint8_t {
  Gated,     // See StreamGate. The model has no other norms of the residual.
  Sinkhorn,  // See StreamCollapse.
};

/// Hyper-connections. All streams start as the embedding, and one more mixer reads them for the head.
struct StreamsSpec {
  int count = 1;
  StreamMixing mixing = StreamMixing::Gated;
  int gate_rank = 0;
  int iterations = 0;
  float epsilon = 0;

  bool operator==(const StreamsSpec&) const = default;

  static void fields(auto visit) {
    visit("count", &StreamsSpec::count);
    visit("mixing", &StreamsSpec::mixing);
    visit("gate_rank", &StreamsSpec::gate_rank);
    visit("iterations", &StreamsSpec::iterations);
    visit("epsilon", &StreamsSpec::epsilon);
  }
};

/// What a LoRA adapter adds to a module's product: `scale` times the product of two factors of this rank.
struct LowRankSpec {
  int rank = 0;
  float scale = 1;

  bool operator==(const LowRankSpec&) const = default;
};

/// A LoRA adapter that requests may choose. The factors of adapter N are the tensors "adapters.N.MODULE.lora_a" and
/// "adapters.N.MODULE.lora_b". A module that no block adapts asks for neither.
struct AdapterSpec {
  std::string name;
  std::map<std::string, LowRankSpec> modules;  // By canonical name.

  bool operator==(const AdapterSpec&) const = default;
};

inline constexpr const char* kAdapterPrefix = "adapters.";
inline constexpr int kMaxAdapterRank = 1024;
inline constexpr int kMaxAdapters = 1024;

/// The layers in which the tokens of an image see each other both ways.
enum class TwoWayLayers : uint8_t { None, Windowed, All };

/// How a decoder takes the rows of a vision tower. Text gives the same results with any.
struct ImageSpec {
  std::vector<float> rotary_axes;  // Of M-RoPE, by rotated pair: 0 for time, 1 for height and 2 for width.
  TwoWayLayers two_way = TwoWayLayers::None;
  int table_token = -1;  // Unless it is negative, the id that the layers' own tables read for an image's rows.

  bool operator==(const ImageSpec&) const = default;

  static void fields(auto visit) {
    visit("rotary_axes", &ImageSpec::rotary_axes);
    visit("two_way", &ImageSpec::two_way);
    visit("table_token", &ImageSpec::table_token);
  }
};

/// Everything that decides a model's arithmetic. The forward pass knows nothing else about a family.
struct ModelSpec {
  int vocabulary = 0;
  int context = 0;  // The longest sequence.
  int hidden = 0;
  int embedding = 0;  // Width of the token table; projected to and from `hidden` if they differ.

  /// The blocks, in order. Layers only number their tensors and the hidden states, as checkpoints do.
  std::vector<std::vector<BlockSpec>> layers;

  StreamsSpec streams;

  bool causal = true;  // Otherwise each token sees its whole sequence, and there is no head.

  NormKind norm = NormKind::Layer;
  NormPlacement norm_placement = NormPlacement::Before;
  float norm_epsilon = 1e-5F;
  bool norm_weight = true;
  bool norm_bias = true;
  float norm_offset = 0;  // Added to the weights of every norm.
  bool embedding_norm = false;
  bool embedding_norm_weight = true;
  bool input_norms = true;  // Without them, blocks read the residual as it is.
  bool final_norm = true;
  bool offsets_final_norm = true;
  bool output_norms = false;      // What each block adds to the residual is normed too.
  float output_norm_epsilon = 0;  // If it is not that of the other norms.
  float branch_scale = 1;         // Of what each block adds.
  bool layer_scales = false;      // The residual is multiplied by a learned number at the end of each layer.

  float embedding_scale = 1;  // Of the token table's rows.
  bool learned_positions = false;
  int token_types = 0;  // Rows of a table that is added like the positions.
  WeightFormat token_format = WeightFormat::Dense;

  bool tied_head = false;
  bool head_bias = false;
  float logit_scale = 1;  // Before the cap.
  float logit_cap = 0;    // Logits become cap * tanh(logit / cap), unless it is 0.
  WeightFormat head_format = WeightFormat::Dense;

  /// Those of a checkpoint that came quantised, by canonical module, with "experts." for every "experts.N.". They take
  /// the place of the formats above and in the blocks. Matrices that have no such format stay dense, as does one with
  /// groups whose inputs are padded heads.
  std::map<std::string, MatrixFormat> formats;

  /// They are no part of a saved model, and so not among the fields.
  std::vector<AdapterSpec> adapters;
  ImageSpec images;

  bool operator==(const ModelSpec&) const = default;

  static void fields(auto visit) {
    visit("vocabulary", &ModelSpec::vocabulary);
    visit("context", &ModelSpec::context);
    visit("hidden", &ModelSpec::hidden);
    visit("embedding", &ModelSpec::embedding);
    visit("streams", &ModelSpec::streams);
    visit("causal", &ModelSpec::causal);
    visit("norm", &ModelSpec::norm);
    visit("norm_placement", &ModelSpec::norm_placement);
    visit("norm_epsilon", &ModelSpec::norm_epsilon);
    visit("norm_weight", &ModelSpec::norm_weight);
    visit("norm_bias", &ModelSpec::norm_bias);
    visit("norm_offset", &ModelSpec::norm_offset);
    visit("embedding_norm", &ModelSpec::embedding_norm);
    visit("final_norm", &ModelSpec::final_norm);
    visit("output_norms", &ModelSpec::output_norms);
    visit("embedding_norm_weight", &ModelSpec::embedding_norm_weight);
    visit("input_norms", &ModelSpec::input_norms);
    visit("offsets_final_norm", &ModelSpec::offsets_final_norm);
    visit("output_norm_epsilon", &ModelSpec::output_norm_epsilon);
    visit("branch_scale", &ModelSpec::branch_scale);
    visit("layer_scales", &ModelSpec::layer_scales);
    visit("embedding_scale", &ModelSpec::embedding_scale);
    visit("learned_positions", &ModelSpec::learned_positions);
    visit("token_types", &ModelSpec::token_types);
    visit("token_format", &ModelSpec::token_format);
    visit("tied_head", &ModelSpec::tied_head);
    visit("head_bias", &ModelSpec::head_bias);
    visit("logit_scale", &ModelSpec::logit_scale);
    visit("logit_cap", &ModelSpec::logit_cap);
    visit("head_format", &ModelSpec::head_format);
    visit("formats", &ModelSpec::formats);
    visit("layers", &ModelSpec::layers);
  }

  /// Throws if the fields contradict each other.
  void validate() const;

  /// Every spec of one type, in order, those inside other blocks included.
  template <class Part>
  std::vector<const Part*> all() const;

  /// The query heads of each block of attention, or its groups of them where those move together.
  std::vector<int> head_counts() const;

  bool has_streams() const { return streams.count > 1; }

  /// Whether a sequence has state that cannot be rewound.
  bool is_recurrent() const;

  /// Whether embeddings may stand in for token ids.
  bool takes_embeddings() const;

  /// The layers at which a pipeline stage may begin: not between one that keeps keys and values, or chooses among them,
  /// and one that reads those.
  std::vector<int> stage_starts() const;

  /// Gives the blocks' matrices one format, and forgets `formats`. If it is quantised, the token table and the head
  /// take 8 bits.
  void quantize(WeightFormat format);

  /// Takes each matrix's format from a spec of the same model.
  void copy_formats(const ModelSpec& from);

  /// The format with the fewest bits.
  WeightFormat narrowest_format() const;
};

/// Calls `visit` with every value of type `Part` inside a spec, in the order of the fields.
template <class Part, class Value, class Visitor>
void for_each_part(Value& value, const Visitor& visit) {
  using Type = std::remove_const_t<Value>;
  if constexpr (std::is_same_v<Type, Part>) {
    visit(value);
  } else if constexpr (HasFields<Type>) {
    Type::fields([&](const char*, auto field) { for_each_part<Part>(value.*field, visit); });
  } else if constexpr (std::is_same_v<Type, BlockSpec>) {
    std::visit([&](auto& block) { for_each_part<Part>(block, visit); }, value);
  } else if constexpr (requires { typename Type::mapped_type; }) {
    for (auto& entry : value) for_each_part<Part>(entry.second, visit);
  } else if constexpr (requires { value.begin(); } && !std::is_same_v<Type, std::vector<float>>) {
    for (auto& entry : value) for_each_part<Part>(entry, visit);
  }
}

template <class Part>
std::vector<const Part*> ModelSpec::all() const {
  std::vector<const Part*> parts;
  for_each_part<Part>(*this, [&](const Part& part) { parts.push_back(&part); });
  return parts;
}

}  // namespace shardwise
