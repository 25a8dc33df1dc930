#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "core/function_ref.hpp"
#include "quant/format.hpp"

namespace shardwise {

/// Serves the bands of a matrix whose file holds its transpose.
///
/// A band of 2 MB is some 150 bytes of each of the file's lines, and a call to read costs as much as copying thousands.
/// So taller strips are read, each by all threads that want a part of it, and freed once every row has been served.
class Strips {
 public:
  /// Fills `out` with the matrix from (`row`, `column`) on.
  using Filler = FunctionRef<void(int row, int column, StoredRows out)>;

  /// `shape` has no data. `fill` must outlive this.
  Strips(StoredRows shape, Filler fill);

  /// Whole rows from `first` on. Any thread may ask, and for each row once.
  void read(int first, StoredRows out);

 private:
  struct Strip;

  std::shared_ptr<Strip> filled(int index);

  StoredRows shape_;
  Filler fill_;
  int height_;
  std::mutex mutex_;
  std::map<int, std::shared_ptr<Strip>> open_;
};

}  // namespace shardwise
