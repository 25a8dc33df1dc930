#include "load/rank_weights.hpp"

#include <algorithm>

#include "core/errors.hpp"

namespace shardwise {

/// The first pass over the layout notes what is to be stored.
class RankWeights::Lister final : public WeightStore {
 public:
  Lister(std::vector<Entry>& entries, DType dtype, DType activations)
      : entries_(entries), dtype_(dtype), activations_(activations) {}

  Matrix matrix(const Assembly& assembly) override { return add({Entry::Packed, assembly, {}, dtype_}).matrix(); }
  Vector vector(const Assembly& assembly) override { return add({Entry::Plain, assembly, {}, activations_}).data; }
  Vector constant(std::span<const float> values) override { return add_constant(values, activations_); }
  const float* exact(std::span<const float> values) override {
    return reinterpret_cast<const float*>(add_constant(values, DType::Float32));
  }

 private:
  const Entry& add(Entry entry) { return entries_.emplace_back(std::move(entry)); }
  Vector add_constant(std::span<const float> values, DType stored) {
    return add({Entry::Constant, {}, {values.begin(), values.end()}, stored}).data;
  }

  std::vector<Entry>& entries_;
  DType dtype_;
  DType activations_;
};

/// The second says where each was put.
class RankWeights::Finder final : public WeightStore {
 public:
  explicit Finder(const std::vector<Entry>& entries) : next_(entries.data()) {}

  Matrix matrix(const Assembly&) override { return next_++->matrix(); }
  Vector vector(const Assembly&) override { return next_++->data; }
  Vector constant(std::span<const float>) override { return next_++->data; }
  const float* exact(std::span<const float>) override { return reinterpret_cast<const float*>(next_++->data); }

 private:
  const Entry* next_;
};

RankWeights::RankWeights(const ModelSpec& spec, const Shard& shard, DType dtype, const BackendTraits& traits)
    : spec_(spec), shard_(shard), dtype_(dtype), gate_group_(traits.gate_group) {
  Lister lister(entries_, dtype, traits.activations);
  lay_out_weights(spec, shard, gate_group_, lister);
}

size_t RankWeights::bytes(size_t index) const {
  constexpr size_t kAlignment = 256;
  return round_up(size_of(entries_[index].matrix().stored()) * entries_[index].elements(), kAlignment);
}

size_t RankWeights::bytes() const {
  size_t total = 0;
  for (size_t index = 0; index < count(); ++index) total += bytes(index);
  return total;
}

std::vector<std::string> RankWeights::sources_of(size_t index) const {
  const Assembly& assembly = entries_[index].assembly;
  std::vector<std::string> names(assembly.pieces.size());
  std::ranges::transform(assembly.pieces, names.begin(),
                         [&](const Piece& piece) { return piece.tensor + assembly.suffix; });
  return names;
}

// A slab ends where a weight ends, so nothing is wasted.
std::byte* RankWeights::take(Backend& backend, size_t slab_bytes) {
  const size_t needed = bytes(loaded_);
  if (needed == 0) return nullptr;
  if (unused_.empty()) {
    size_t size = needed;
    for (size_t next = loaded_ + 1; next < count() && size + bytes(next) <= slab_bytes; ++next) size += bytes(next);
    unused_ = {slabs_.emplace_back(backend.allocate(size, Use::Weights)).data(), size};
  }
  return std::exchange(unused_, unused_.subspan(needed)).data();
}

void RankWeights::load_next(const SourceTensors& sources, Backend& backend, size_t slab_bytes,
                            const std::atomic<bool>& cancelled) {
  Entry& entry = entries_[loaded_];
  entry.data = take(backend, slab_bytes);
  ++loaded_;
  if (entry.data == nullptr) return;
  if (entry.kind == Entry::Packed) {
    const auto read = [&](int first, StoredRows out) {
      if (cancelled) fail(ErrorKind::State, "loading was cancelled");
      entry.assembly.read(sources, first, out);
    };
    return backend.pack(read, entry.matrix());
  }

  const size_t length = entry.elements();
  std::vector<std::byte> stored(size_of(entry.stored) * length);
  if (entry.kind == Entry::Constant) {
    convert(entry.constant.data(), DType::Float32, stored.data(), entry.stored, length);
  } else {  // Vectors pass through the model's type, so that they hold the same values on every back end.
    std::vector<std::byte> values(size_of(dtype_) * length);
    entry.assembly.read(sources, 0, dense_rows(values.data(), dtype_, entry.assembly.outputs, 1));
    convert(values.data(), dtype_, stored.data(), entry.stored, length);
  }
  backend.upload(stored, entry.data);
}

Weights RankWeights::finish(Backend& backend) const {
  backend.finish_loading();
  Finder finder(entries_);
  return lay_out_weights(spec_, shard_, gate_group_, finder);
}

void RankWeights::read(Backend& backend, const std::string& tensor, int output, int input, StoredRows out) const {
  std::vector<std::byte> band;
  const auto read_piece = [&](const Entry& entry, const Piece& piece) {
    for (const Run& all_rows : piece.outputs.runs) {
      const Run rows = all_rows.taking({output, output + out.count});
      if (rows.from.size() <= 0) continue;
      band.resize(entry.matrix().row_bytes() * rows.from.size());
      const StoredRows stored = entry.matrix().rows_at(band.data(), rows.from.size());
      if (entry.kind == Entry::Packed) {
        backend.unpack(entry.matrix(), rows.to, stored);
      } else {
        backend.download(entry.data + size_of(entry.stored) * rows.to, band);
      }
      for (const Run& all_columns : piece.inputs.runs) {
        const Run columns = all_columns.taking({input, input + out.width});
        for (int row = 0; row < stored.count && columns.from.size() > 0; ++row) {
          convert(stored.at(row, columns.to), stored.dtype,
                  out.at(rows.from.begin - output + row, columns.from.begin - input), out.dtype, columns.from.size());
        }
      }
    }
  };
  for (const Entry& entry : entries_) {
    for (const Piece& piece : entry.assembly.pieces) {
      if (tensor.starts_with(piece.tensor) && tensor == piece.tensor + entry.assembly.suffix) read_piece(entry, piece);
    }
  }
}

}  // namespace shardwise
