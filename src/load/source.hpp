#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "backend/strided_copy.hpp"
#include "core/function_ref.hpp"
#include "quant/quantizer.hpp"

namespace shardwise {

class PackedMatrix;

/// Both have one size and one type.
void copy_rows(StoredRows from, StoredRows to);

/// Bytes that tensors are read from. Reads may come from several threads at once.
class Storage {
 public:
  Storage() = default;
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  virtual ~Storage() = default;

  virtual const std::string& name() const = 0;
  virtual size_t size() const = 0;
  virtual void read(size_t offset, size_t bytes, std::byte* to) const = 0;

  /// Where it starts in that GPU's memory. Null if it lies anywhere else.
  virtual const std::byte* address_on([[maybe_unused]] int gpu) const { return nullptr; }

  std::string read_text(size_t offset, size_t bytes) const {
    std::string text(bytes, '\0');
    read(offset, bytes, reinterpret_cast<std::byte*>(text.data()));
    return text;
  }
};

/// A file, read with pread: unlike a mapping, that leaves no pages resident and cannot raise SIGBUS.
std::shared_ptr<Storage> open_file(const std::string& path);

/// Host memory that the caller keeps alive.
std::shared_ptr<Storage> borrow_memory(const void* data, size_t bytes);

/// Dense rows of `width` signed bytes, from `offset` on, each times its scale. They read as float16.
std::shared_ptr<Storage> scale_bytes(std::shared_ptr<Storage> storage, size_t offset, size_t width,
                                     std::vector<float> scales);

/// Host memory that is there only while the loader reads it, so that its owner need never hold a whole model.
class LentMemory final : public Storage {
 public:
  LentMemory(std::string name, size_t bytes) : name_(std::move(name)), size_(bytes) {}

  /// `data` must stay valid until it is replaced. Null takes the memory back.
  void lend(const void* data) { data_ = static_cast<const std::byte*>(data); }

  const std::string& name() const override { return name_; }
  size_t size() const override { return size_; }
  void read(size_t offset, size_t bytes, std::byte* to) const override;

 private:
  std::string name_;
  size_t size_;
  const std::byte* data_ = nullptr;
};

/// A strided view of a tensor in someone else's layout, read as a matrix [outputs, inputs].
///
/// Transposed and fused layouts are only strides. A view of three dimensions is [groups, outputs in a
/// group, inputs], which describes queries, keys and values stored head by head. A vector has one input.
struct SourceTensor {
  std::string name;  // As the checkpoint calls it.
  std::shared_ptr<Storage> storage;
  StoredType dtype;
  size_t offset = 0;  // Bytes.
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;  // Elements.

  /// Its outputs and inputs. Throws unless it is a matrix that lies inside its storage.
  std::pair<int, int> checked_size() const;

  /// Fills `out` from the elements at and after (`output`, `input`), converting them. Reads no others.
  void read(int output, int input, StoredRows out) const;
};

/// A view that holds a matrix from (`output`, `input`) on.
struct Tile {
  SourceTensor view;
  int output = 0;
  int input = 0;
};

/// What a LoRA adapter adds to a matrix: `scale` times the product of two thin ones.
struct LowRankUpdate {
  SourceTensor left;   // [outputs, rank]
  SourceTensor right;  // [rank, inputs]
  float scale = 1;

  /// Throws unless the product has the given size.
  void check(int outputs, int inputs) const;

  /// Adds the elements at and after (`output`, `input`) to float32 `values`. Each is summed in the order of the rank,
  /// so its bits do not depend on the slice that it is read in.
  void add_to(int output, int input, Rows values) const;
};

/// A matrix that may lie in several pieces, as in a checkpoint that was saved by several ranks.
struct TiledTensor {
  std::vector<Tile> tiles;
  std::optional<Quantizer> quantizer;   // Its tiles may hold its blocks already. If not, they are made as it is read.
  std::optional<LowRankUpdate> update;  // Added in float32, before a value is rounded or quantised.

  std::vector<Tile> saved_scales;  // The group scales of tiles that hold blocks.
  bool reads_as_scales = false;    // It stands for the group scales that go with the blocks that it would give.

  /// Of its tiles.
  WeightFormat format() const { return tiles.front().view.dtype.format; }

  /// The published matrix that it is a view of, if any.
  const PackedMatrix* packed() const;

  /// Throws unless the tiles cover a matrix of the given size, each element once.
  void check(int outputs, int inputs) const;

  /// As SourceTensor::read. A quantised matrix gives blocks, which `input` then counts, or else whole float32 rows.
  void read(int output, int input, StoredRows out) const;

  TiledTensor as_scales() const;

  /// Nothing unless its values lie on that GPU, in one piece and just as they are to be used.
  std::optional<StridedMatrix> on_gpu(int gpu) const;
};

/// Finds tensors by their canonical names, which docs/architecture.md lists.
using SourceTensors = std::map<std::string, TiledTensor>;

/// Says which tensors are read next, and that no earlier ones are being read. The last one names none.
struct ReadingNotice {
  std::vector<std::string> tensors;
  size_t done_bytes = 0;
  size_t total_bytes = 0;
};

using ReadingObserver = FunctionRef<void(const ReadingNotice&)>;

}  // namespace shardwise
