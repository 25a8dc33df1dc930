#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/rows.hpp"

namespace shardwise {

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
};

/// A file, read with pread: unlike a mapping, that leaves no pages resident and cannot raise SIGBUS.
std::shared_ptr<Storage> open_file(const std::string& path);

/// Host memory that the caller keeps alive.
std::shared_ptr<Storage> borrow_memory(const void* data, size_t bytes);

/// A strided view of a tensor in someone else's layout, read as a matrix [outputs, inputs].
///
/// Transposed and fused layouts are only strides. A view of three dimensions is [groups, outputs in a
/// group, inputs], which describes queries, keys and values stored head by head. A vector has one input.
struct SourceTensor {
  std::string name;  // As the checkpoint calls it.
  std::shared_ptr<Storage> storage;
  DType dtype = DType::Float32;
  size_t offset = 0;  // Bytes.
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;  // Elements.

  /// Throws unless this is a matrix of the given size that lies inside its storage.
  void check(int outputs, int inputs) const;

  /// Fills `out` from the elements at and after (`output`, `input`), converting them. Reads no others.
  void read(int output, int input, Rows out) const;
};

/// Finds tensors by their canonical names, which docs/architecture.md lists.
using SourceTensors = std::map<std::string, SourceTensor>;

}  // namespace shardwise
