#include "load/strips.hpp"

#include <algorithm>
#include <condition_variable>
#include <exception>

#include "load/packed_matrix.hpp"

namespace shardwise {
namespace {

constexpr size_t kStripBytes = 16 << 20;
constexpr size_t kMaxStripRows = 4096;

}  // namespace

/// It is cut into chunks of a few columns, each of which is dense.
struct Strips::Strip {
  StoredRows shape;
  std::unique_ptr<std::byte[]> bytes;

  // Under the mutex.
  int next_chunk = 0;
  int unfilled_chunks = 0;
  int unserved_rows = 0;
  std::exception_ptr error;
  std::condition_variable is_filled;

  int chunks() const { return ceil_div(shape.width, kTransposedBlocks); }

  StoredRows chunk(int index) const {
    const int column = index * kTransposedBlocks;
    return dense_rows(bytes.get() + size_of(shape.dtype) * shape.count * column, shape.dtype, shape.count,
                      std::min(kTransposedBlocks, shape.width - column));
  }
};

Strips::Strips(StoredRows shape, Filler fill)
    : shape_(shape),
      fill_(fill),
      height_(padded(
          static_cast<int>(std::min(ceil_div(kStripBytes, size_of(shape.dtype) * shape.width), kMaxStripRows)))) {}

std::shared_ptr<Strips::Strip> Strips::filled(int index) {
  std::unique_lock lock(mutex_);
  const auto [place, is_new] = open_.try_emplace(index, std::make_shared<Strip>());
  std::shared_ptr<Strip> strip = place->second;
  if (is_new) {
    strip->shape = shape_;
    strip->unserved_rows = strip->shape.count = std::min(height_, shape_.count - index * height_);
    strip->unfilled_chunks = strip->chunks();
  }
  if (!strip->bytes)
    strip->bytes =
        std::make_unique_for_overwrite<std::byte[]>(size_of(shape_.dtype) * strip->shape.count * shape_.width);
  for (int chunk = strip->next_chunk++; chunk < strip->chunks(); chunk = strip->next_chunk++) {
    lock.unlock();
    std::exception_ptr error;
    try {
      fill_(index * height_, chunk * kTransposedBlocks, strip->chunk(chunk));
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    if (error) strip->error = error;
    if (--strip->unfilled_chunks == 0) strip->is_filled.notify_all();
  }
  strip->is_filled.wait(lock, [&] { return strip->unfilled_chunks == 0; });
  if (strip->error) std::rethrow_exception(strip->error);
  return strip;
}

void Strips::read(int first, StoredRows out) {
  for (int done = 0; done < out.count;) {
    const int index = (first + done) / height_;
    const int skipped = (first + done) % height_;
    const int count = std::min(out.count - done, height_ - skipped);
    const std::shared_ptr<Strip> strip = filled(index);
    for (int chunk = 0; chunk < strip->chunks(); ++chunk) {
      const StoredRows from = strip->chunk(chunk).rows(skipped, count);
      copy_rows(from, out.rows(done, count).columns(chunk * kTransposedBlocks, from.width));
    }
    done += count;
    const std::scoped_lock lock(mutex_);
    if ((strip->unserved_rows -= count) == 0) open_.erase(index);
  }
}

}  // namespace shardwise
