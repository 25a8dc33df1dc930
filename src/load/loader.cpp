#include "load/loader.hpp"

#include "core/errors.hpp"
#include "load/weight_layout.hpp"

namespace shardwise {
namespace {

/// Places weights one after another in a single allocation. With no memory it only checks and counts.
class ArenaStore final : public WeightStore {
 public:
  explicit ArenaStore(const Loader& loader) : loader_(loader) {}
  ArenaStore(const Loader& loader, std::byte* arena, const std::atomic<bool>& cancelled)
      : loader_(loader), arena_(arena), cancelled_(&cancelled) {}

  size_t used() const { return used_; }

  Matrix matrix(const Assembly& assembly) override {
    assembly.check(loader_.sources);
    const Matrix matrix{take(size_of(loader_.dtype) * assembly.outputs * assembly.inputs), loader_.dtype,
                        assembly.outputs, assembly.inputs};
    if (matrix.data == nullptr) return matrix;
    const auto read = [&](int first, Rows out) {
      if (*cancelled_) fail(ErrorKind::State, "loading was cancelled");
      assembly.read(loader_.sources, first, out);
    };
    loader_.backend.pack(read, matrix);
    return matrix;
  }

  // Vectors pass through the model's type, so that they hold the same values on every back end.
  Vector vector(const Assembly& assembly) override {
    assembly.check(loader_.sources);
    std::vector<std::byte> values(size_of(loader_.dtype) * assembly.outputs);
    if (arena_ != nullptr) {
      assembly.read(loader_.sources, 0, dense_rows(values.data(), loader_.dtype, assembly.outputs, 1));
    }
    return place(values.data(), loader_.dtype, assembly.outputs, loader_.backend.traits().activations);
  }

  Vector constant(std::span<const float> values) override {
    return place(values.data(), DType::Float32, values.size(), loader_.backend.traits().activations);
  }

  const float* exact(std::span<const float> values) override {
    return reinterpret_cast<const float*>(place(values.data(), DType::Float32, values.size(), DType::Float32));
  }

 private:
  static constexpr size_t kAlignment = 256;

  std::byte* take(size_t bytes) {
    std::byte* start = arena_ != nullptr && bytes > 0 ? arena_ + used_ : nullptr;
    used_ += round_up(bytes, kAlignment);
    return start;
  }

  Vector place(const void* values, DType dtype, size_t length, DType stored) {
    std::byte* to = take(size_of(stored) * length);
    if (to == nullptr) return nullptr;
    std::vector<std::byte> converted(size_of(stored) * length);
    convert(values, dtype, converted.data(), stored, length);
    loader_.backend.upload(converted, to);
    return to;
  }

  const Loader& loader_;
  std::byte* arena_ = nullptr;
  const std::atomic<bool>* cancelled_ = nullptr;
  size_t used_ = 0;
};

}  // namespace

size_t Loader::survey() const {
  ArenaStore store(*this);
  lay_out_weights(spec, shard, backend.traits().gate_group, store);
  return store.used();
}

Weights Loader::load(const std::atomic<bool>& cancelled) const {
  Buffer arena = backend.allocate(survey(), Use::Weights);
  ArenaStore store(*this, arena.data(), cancelled);
  Weights weights = lay_out_weights(spec, shard, backend.traits().gate_group, store);
  backend.finish_loading();
  weights.storage = std::move(arena);
  return weights;
}

}  // namespace shardwise
