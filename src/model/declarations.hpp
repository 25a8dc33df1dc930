#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "model/cache_layout.hpp"
#include "model/shard_plan.hpp"
#include "model/workspace.hpp"

namespace shardwise {

struct DeclaredWeight {
  enum class Kind : uint8_t {
    Matrix,     // In the back end's own layout.
    Vector,     // A bias or a norm's parameters.
    Parameter,  // A few values that stay in float32, row by row.
    Scales,     // Float32 GroupScales of the matrix that was declared before.
    Constant,   // From the spec, and not from the checkpoint.
  };

  Kind kind = Kind::Matrix;
  DType dtype = DType::Float32;  // Unless it is quantised.
  Assembly assembly;
  std::vector<float> constant;
  std::byte* data = nullptr;  // Set by the loader.

  Matrix matrix() const { return {data, dtype, assembly.outputs, assembly.inputs, assembly.format.codes}; }
  size_t bytes() const;
};

/// All that a rank needs. Loading, saving, planning and allocation read it.
struct Requirements {
  std::vector<DeclaredWeight> weights;  // As many on every rank of a stage.
  ArenaSizes arenas{};
  ScratchShape scratch;  // The back end's own.
  CacheLayout cache;

  size_t weight_bytes() const;
};

/// A table of angles that is filled once a step, for all blocks that rotate alike.
struct RotaryTable {
  Rotary rotary;
  Scratch angles;
};

/// Takes what the parts of a model declare in their constructors. It allocates nothing.
///
/// A model is built twice. The first time only lists its requirements. Once those are loaded, the same calls return
/// where everything lies.
class Declarations {
 public:
  Declarations(const ModelSpec& spec, const Shard& shard, DType dtype, const BackendTraits& traits,
               CacheFormat cache_format, const Requirements* loaded = nullptr);

  const ModelSpec& spec;
  const Shard& shard;
  const int hidden;  // Padded.
  const DType activations;
  const int gate_group;  // See BackendTraits.

  /// Starts a part of the model, whose modules' names begin with its layer's, if it has one. It takes over the shared
  /// arena.
  void begin(std::optional<int> layer);
  std::string name(const std::string& module) const { return prefix_ + module; }

  /// That of a module of the present part: `usual`, unless the spec names the module.
  MatrixFormat format(const std::string& module, WeightFormat usual = WeightFormat::Dense) const;

  /// The rank's part of the axis that gives the inputs of a module. Heads move in groups of `unit`.
  Split split_heads(const std::string& module, WeightFormat usual, int heads, int head_dim, int unit = 1) const;
  Split split_columns(const std::string& module, WeightFormat usual, int columns) const;

  Matrix matrix(Assembly assembly);
  Vector bias(const Assembly& weight, bool is_present);
  Norm norm(const std::string& module, int width, bool replaces_residual = false);

  /// One whose weights are some of a tensor's, or that has none. `width` counts all that is normed together.
  Norm norm(const std::string& module, Selection weights, int stored, int width);
  Norm weightless_norm(int width);

  /// Float32 values from the checkpoint, of which a vector has one input.
  const float* parameter(Assembly assembly);
  const float* parameter(const std::string& module, Selection taken);

  /// The pieces' inputs are filled in.
  Convolution convolution(int channels, std::vector<Piece> pieces, int taps, bool has_bias);

  /// A block's norm of the residual, if the model has those.
  Norm block_norm(const std::string& module);

  /// Its norm of what it adds, if the model has those.
  Norm output_norm(const std::string& module);

  /// Float32 values. Null if there are none.
  const float* constant(const std::vector<float>& values);

  /// Announces a product, which must not move. Each prefetches the weights of the one that is announced next.
  void product(Linear& layer, int rows_each = 1);

  /// Rows of the activations' type, or of another.
  Scratch scratch(int width, int rows_each = 1, Arena arena = Arena::Shared);
  Scratch scratch(DType dtype, int width, int rows_each = 1, Arena arena = Arena::Shared);

  /// The inputs of an output product, side by side. Those that the rank holds but does not own stay zero.
  Scratch inner(std::initializer_list<const Split*> splits, int rows_each = 1);

  /// Fills in where `layer` keeps its keys and values, of which the whole model has `kv_heads`. With a `distance`, they
  /// are those of the layer so far back.
  void kv_cache(Attention& layer, int kv_heads, int distance = 0);

  /// Recurrent state of `slots` on this rank, and of `all_slots` on a lone rank.
  StatePlace recurrent_state(size_t slot_bytes, int slots, int all_slots);

  /// Announce operations for which a back end needs scratch of its own.
  void head_product(const HeadLinear& layer);
  void scan(const Scan& layer);

  Scratch rotary_angles(const RotarySpec& rotary);
  const std::vector<RotaryTable>& rotary_tables() const { return rotary_tables_; }

  const std::vector<StateSpec>& states() const { return states_; }
  const RecurrentSlots& recurrent_slots() const { return recurrent_; }

  Requirements finish(CacheLayout cache);

 private:
  std::byte* add(DeclaredWeight weight);
  std::byte* constant(const std::vector<float>& values, DType dtype);

  DType dtype_;
  CacheFormat cache_format_;
  const Requirements* loaded_;
  Requirements listed_;
  int layer_ = 0;
  std::string prefix_;
  ArenaSizes used_{};
  Linear* last_product_ = nullptr;
  std::vector<StateSpec> states_;
  std::map<int, size_t> state_of_layer_;
  RecurrentSlots recurrent_;
  std::vector<RotaryTable> rotary_tables_;

  // What blocks declare alike exists once.
  std::map<std::pair<DType, std::vector<float>>, std::byte*> constants_;
  std::map<std::vector<int>, Scratch> padded_inners_;
  std::vector<const RotarySpec*> rotaries_;
};

}  // namespace shardwise
