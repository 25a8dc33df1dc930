#pragma once

#include <array>
#include <vector>

#include "backend/backend.hpp"
#include "core/thread_pool.hpp"
#include "cuda/resources.hpp"

namespace shardwise::cuda {

/// Streams matrices to a GPU. Each thread fills one pinned band while its other is being copied, so the
/// host holds a few megabytes whatever the model's size.
class Uploader {
 public:
  Uploader(int ordinal, cudaStream_t stream, int threads);
  ~Uploader();
  Uploader(const Uploader&) = delete;
  Uploader& operator=(const Uploader&) = delete;

  /// Returns once the last copy is queued. The matrix is stored row by row, or in tiles if it is quantised.
  void upload(RowReader read, const Matrix& to);
  void upload_patches(PatchReader read, const Matrix& to);

  /// For a matrix in the host's memory, which needs no band.
  void fill_host_rows(RowReader read, const Matrix& to);

  /// The way back, through the same bands. It returns once `to` is filled.
  void download(const std::byte* from, std::span<std::byte> to);

 private:
  struct Band {
    Buffer memory;
    size_t bytes = 0;
    Event copied;
  };

  /// The member's other band, with room for `bytes`, once its last copy has ended.
  Band& free_band(int member, size_t bytes);

  int ordinal_;
  cudaStream_t stream_;
  ThreadPool pool_;
  std::vector<std::array<Band, 2>> bands_;
};

}  // namespace shardwise::cuda
