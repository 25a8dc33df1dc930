#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "model/cache_layout.hpp"
#include "model/shard_plan.hpp"
#include "model/workspace.hpp"

namespace shardwise {

/// What a weight is to a GPU that cannot hold all. The first leave it first.
enum class WeightRole : uint8_t {
  TokenTable,  // Only looked up.
  RoutedExperts,
  Mlp,
  Product,  // Any other matrix that each step multiplies.
  Drafter,  // Its matrices are read for every draft.
  Resident,
};

struct DeclaredWeight {
  enum class Kind : uint8_t {
    Matrix,     // In the back end's own layout.
    Vector,     // A bias or a norm's parameters.
    Parameter,  // A few values that stay in float32, row by row.
    Scales,     // Float32 GroupScales of the matrix that was declared before.
    Constant,   // From the spec, and not from the checkpoint.
    Table,      // Row by row, in the model's type. A step reads few of its rows.
  };

  Kind kind = Kind::Matrix;
  DType dtype = DType::Float32;  // Unless it is quantised.
  Assembly assembly;
  std::vector<float> constant;
  bool on_host = false;  // Beside a GPU.
  WeightRole role = WeightRole::Resident;
  double read_share = 0;      // Of its bytes, that a lone row's step reads.
  int partner = -1;           // The number of the matrix that it is best placed with: its own, or its MLP's first.
  std::byte* data = nullptr;  // Set by the loader.

  bool is_offloaded() const { return on_host && kind == Kind::Matrix && role != WeightRole::TokenTable; }
  Matrix matrix() const {
    return {.data = data,
            .dtype = dtype,
            .outputs = assembly.outputs,
            .inputs = assembly.inputs,
            .format = assembly.format.codes,
            .is_offloaded = is_offloaded()};
  }
  size_t bytes() const;
};

/// What a pass through some blocks reads and computes.
struct Work {
  double bytes = 0;            // Of the weights that every row reads.
  double expert_bytes = 0;     // Of all routed experts.
  double expert_share = 0;     // Of those, that one row reads.
  double weights = 0;          // That one row multiplies.
  double quantized_share = 0;  // Of those.
  double cache_bytes = 0;      // For each token, in the blocks that keep all.
  int blocks = 0;
};

/// What a drafter does to draft.
struct DraftWork {
  Work block;  // Once, on a block of rows for each sequence.
  Work each;   // For each draft, on one row.
};

/// All that a rank needs. Loading, saving, planning and allocation read it.
struct Requirements {
  std::vector<DeclaredWeight> weights;  // As many on every rank of a stage.
  ArenaSizes arenas{};
  ScratchShape scratch;  // The back end's own.
  CacheLayout cache;
  int widest_residual = 0;  // Padded.
  int stage_width = 0;      // Of the float32 rows that pass between pipeline stages.
  Work work;
  DraftWork draft_work;

  size_t weight_bytes() const;
  size_t host_bytes() const;  // Of those.
  size_t device_bytes() const { return weight_bytes() - host_bytes(); }
  bool offloads() const { return scratch.band_bytes > 0; }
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
               CacheFormat cache_format, const Requirements* loaded = nullptr, int logged_tokens = 1);

  /// For a drafter, whose needs join those of `model`. If it `lags` behind the sequence, its cache has no windows.
  Declarations(const Declarations& model, const ModelSpec& spec, const Shard& shard, bool lags);

  const ModelSpec& spec;
  const Shard& shard;
  const int hidden;  // Padded.
  const DType activations;
  const int gate_group;  // See BackendTraits.

  /// What draft heads change about the next block of attention.
  struct AttentionVariant {
    int inputs = 0;  // Unless it is 0, the width that it reads.
    bool causal = true;
  } attention;

  Work work;  // Of what has been declared since its owner last cleared it.

  /// Starts a part of the model, whose modules' names begin with its layer's, if it has one. It takes over the shared
  /// arena.
  void begin(std::optional<int> layer);
  std::string name(const std::string& module) const { return prefix_ + module; }

  bool is_drafter() const { return !root_.empty(); }

  /// That of a module of the present part: `usual`, unless the spec names the module.
  MatrixFormat format(const std::string& module, WeightFormat usual = WeightFormat::Dense) const;

  /// The rank's part of the axis that gives the inputs of a module. Heads move in groups of `unit`.
  Split split_heads(const std::string& module, WeightFormat usual, int heads, int head_dim, int unit = 1) const;
  Split split_columns(const std::string& module, WeightFormat usual, int columns) const;

  Matrix matrix(Assembly assembly);
  Matrix token_table(Assembly assembly);  // Tokens are looked up in it, and a tied head multiplies it too.
  Matrix table(Assembly assembly);
  Vector bias(const Assembly& weight, bool is_present);
  Norm norm(const std::string& module, int width, bool replaces_residual = false);

  /// One whose weights are some of a tensor's, or that has none. `width` counts all that is normed together.
  Norm norm(const std::string& module, Selection weights, int stored, int width);
  Norm weightless_norm(int width);

  /// One with a bias, whatever the model's are.
  Norm layer_norm(const std::string& module, int width, float epsilon);

  /// One for each of the residual's streams, whose weights follow each other.
  Norm streams_norm(const std::string& module);

  /// Float32 values from the checkpoint, of which a vector has one input.
  const float* parameter(Assembly assembly);
  const float* parameter(const std::string& module, Selection taken);

  /// The pieces' inputs are filled in.
  Convolution convolution(int channels, std::vector<Piece> pieces, int taps, bool has_bias);

  /// A block's norm of the residual, if the model has those.
  Norm block_norm(const std::string& module);

  /// Its norm of what it adds, if the model has those.
  Norm output_norm(const std::string& module);

  /// Starts on the logits of another head, which take the place of the last one's.
  void begin_logits() { all_->used[static_cast<size_t>(Arena::Logits)] = 0; }

  /// Float32 values. Null if there are none.
  const float* constant(const std::vector<float>& values);

  /// The same, but never shared with equal values, which only some ranks might have.
  const float* own_constant(std::vector<float> values);

  /// Announces a product, which must not move. Each prefetches the weights of the one that is announced next.
  void product(Linear& layer, int rows_each = 1);

  /// Two products that have been announced are an MLP's, of which `down` came last.
  void mlp(const Linear& up, const Linear& down, int rows_each);

  /// In the order of their announcements.
  const std::vector<OffloadedProduct>& offloaded_products() const { return all_->offloaded; }

  /// Rows of the activations' type, or of another.
  Scratch scratch(int width, int rows_each = 1, Arena arena = Arena::Shared);
  Scratch scratch(DType dtype, int width, int rows_each = 1, Arena arena = Arena::Shared);

  /// Float32 rows that one operation uses and leaves, so that the present part's operations can share them.
  Scratch transient(int width);

  /// The inputs of an output product, side by side. Those that the rank holds but does not own stay zero.
  Scratch inner(std::initializer_list<const Split*> splits, int rows_each = 1);

  /// Fills in where `layer` keeps its keys and values, of which the whole model has `kv_heads`. With a `distance`, they
  /// are those of the layer so far back.
  void kv_cache(Attention& layer, int kv_heads, int distance = 0);

  /// A row of `row_bytes` for each `ratio` tokens, of which the last `window` are kept, or with 0 all. Every rank has
  /// them.
  PagedRows paged_rows(size_t row_bytes, int ratio, int window);

  /// Keys that attention reads take the cache's format, and those of an indexer stay dense.
  PooledKeys pooled_keys(int head_stride, int ratio, bool are_attended);

  /// Where indexers leave their choice, for the blocks after them too.
  Scratch chosen_keys(const IndexerSpec& indexer);

  /// Recurrent state of `slots` on this rank, and of `all_slots` on a lone rank.
  StatePlace recurrent_state(size_t slot_bytes, int slots, int all_slots);
  int logged_tokens() const { return all_->logged_tokens; }

  /// Announce operations for which a back end needs scratch of its own.
  void head_product(const HeadLinear& layer);
  void scan(const Scan& layer);
  void sparse_attention(const Attention& layer, const SparseKeys& keys);
  void stream_gate() { all_->listed.scratch.gates_streams = true; }

  /// Announces an all-reduce of rows that may be wider than the residual.
  void all_reduce(int width) { all_->listed.widest_residual = max_of(all_->listed.widest_residual, width); }

  Scratch rotary_angles(const RotarySpec& rotary);
  const std::vector<RotaryTable>& rotary_tables() const { return rotary_tables_; }

  const std::vector<StateSpec>& states() const { return all_->states; }
  const RecurrentSlots& recurrent_slots() const { return all_->recurrent; }

  Requirements finish(CacheLayout cache);

 private:
  /// What a model and its drafter have in common.
  struct Listing {
    DType dtype;
    CacheFormat cache_format;
    const Requirements* loaded;
    int logged_tokens;
    bool has_own_memory;
    Requirements listed;
    ArenaSizes used{};
    Linear* last_products[2] = {};  // On the device, and offloaded.
    std::vector<OffloadedProduct> offloaded;
    std::set<int> token_tables;
    std::vector<StateSpec> states;
    RecurrentSlots recurrent;
  };

  std::byte* add(DeclaredWeight weight);
  std::byte* constant(const std::vector<float>& values, DType dtype);
  std::byte* add_constant(std::vector<float> values, DType dtype);
  size_t add_state(StateSpec state);
  CacheLayout::Place place_of(size_t state) const;
  int cache_groups() const;
  void count_work(const Linear& layer, int rows_each);
  void note_reading(const Linear& layer, int rows_each);

  /// A matrix, with its group scales if it has any.
  std::span<DeclaredWeight> weights_of(const Matrix& matrix);

  std::shared_ptr<Listing> all_;
  std::string root_;  // Comes before the names of its tensors.
  bool has_windows_ = true;
  int layer_ = 0;
  std::string prefix_;
  Scratch transient_;
  std::map<int, size_t> state_of_layer_;
  std::vector<RotaryTable> rotary_tables_;

  // What blocks declare alike exists once.
  std::map<std::pair<DType, std::vector<float>>, std::byte*> constants_;
  std::map<std::vector<int>, Scratch> padded_inners_;
  std::map<int, Scratch> chosen_keys_;
  std::vector<const RotarySpec*> rotaries_;
};

}  // namespace shardwise
