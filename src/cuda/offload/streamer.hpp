#pragma once

#include <array>
#include <deque>
#include <map>
#include <vector>

#include "backend/backend.hpp"
#include "cuda/offload/launchers.hpp"
#include "cuda/sizes.hpp"

namespace shardwise::cuda {

/// Brings offloaded matrices to the GPU, a band at a time and in its layout.
///
/// A copy engine fills a ring of bands, and runs ahead through the step's later products while the GPU multiplies. In a
/// graph, and where many experts have no token, a kernel instead reads just what is needed across the bus.
class Streamer {
 public:
  /// Whether a product of so many rows will come here, and not go to the CPU.
  using Comes = FunctionRef<bool(const Linear& layer, int rows)>;

  /// Takes a band, and the first column of its results.
  using Multiply = FunctionRef<void(const Linear& band, int column)>;

  /// `products` must outlive it. With `has_pairs`, bfloat16 panels keep pairs of inputs together.
  Streamer(Stream& stream, std::span<const OffloadedProduct> products, bool has_pairs);
  ~Streamer() { drain(); }
  Streamer(const Streamer&) = delete;
  Streamer& operator=(const Streamer&) = delete;

  void reserve(const StepSize& size, const ScratchShape& shape, MemoryLedger& ledger);
  void run(const Linear& layer, int rows, Comes comes, Multiply multiply);

  /// Waits for the copies that have run ahead, and forgets them.
  void drain();

 private:
  struct Place {
    int product = 0;
    int band = 0;

    bool operator==(const Place&) const = default;
  };
  struct Landing {
    Buffer memory;
    Event filled = make_event();
    Event emptied = make_event();
  };

  Bands bands_of(const Linear& layer) const { return {layer, count_experts(layer), band_bytes_}; }
  Landing& oldest_landing() { return landings_[(copies_ - ahead_.size()) % kLandingBands]; }
  void copy_ahead(int tokens, Comes comes);
  void copy(const Linear& layer, Band band);

  /// Repacks a band of `from`, which lacks the matrix's `skipped` first rows.
  Linear stage(const Linear& layer, int rows, Band band, bool items_are_tiles, const Matrix& from, int skipped);

  Stream& stream_;
  std::span<const OffloadedProduct> products_;
  std::map<const std::byte*, int> product_of_;
  bool has_pairs_;
  Owned<cudaStream_t, cudaStreamDestroy> copier_;
  size_t band_bytes_ = 0;
  std::array<Landing, kLandingBands> landings_;
  Buffer staged_;
  Buffer tiles_;
  Buffer experts_;
  std::deque<Place> ahead_;  // In the ring, or on their way there.
  Place next_;
  size_t copies_ = 0;
};

/// Bytes a second from pinned memory to the current GPU.
double measure_bus_rate();

}  // namespace shardwise::cuda
