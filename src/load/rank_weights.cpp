#include "load/rank_weights.hpp"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <set>
#include <utility>

#include "core/errors.hpp"
#include "load/packed_matrix.hpp"
#include "quant/four_words.hpp"

namespace shardwise {
namespace {

/// The part of a run that is stored at these places, counted from the first of them.
Run stored_at(const Run& run, Range places) {
  const Range part = overlap({run.to, run.to + run.from.size()}, places);
  return {{run.from.begin + part.begin - run.to, run.from.begin + part.end - run.to}, part.begin - places.begin};
}

/// Reads runs of rows that follow each other in the source. A packed matrix needs several calls to read for each, so
/// it is read once for all.
void read_row_runs(const TiledTensor& source, const std::vector<Run>& runs, int input, StoredRows out) {
  if (runs.size() < 2 || source.packed() == nullptr) {
    for (const Run& rows : runs) source.read(rows.from.begin, input, out.rows(rows.to, rows.from.size()));
    return;
  }
  const Range span{runs.front().from.begin, runs.back().from.end};
  const auto bytes = std::make_unique_for_overwrite<std::byte[]>(size_of(out.dtype) * span.size() * out.width);
  const StoredRows all = dense_rows(bytes.get(), out.dtype, span.size(), out.width);
  source.read(span.begin, input, all);
  for (const Run& rows : runs)
    copy_rows(all.rows(rows.from.begin - span.begin, rows.from.size()), out.rows(rows.to, rows.from.size()));
}

/// Writes the pieces into `out`, which is the stored matrix from (`first`, `column`) on.
void overlay(const Assembly& assembly, const SourceTensors& sources, int first, int column, StoredRows out) {
  for (const Piece& piece : assembly.pieces) {
    const std::vector<Run>& runs = piece.outputs.runs;
    if (runs.empty()) continue;
    const Run& lowest = runs.front().to < runs.back().to ? runs.front() : runs.back();
    const Run& highest = runs.front().to < runs.back().to ? runs.back() : runs.front();
    if (lowest.to >= first + out.count || highest.to + highest.from.size() <= first) continue;
    const TiledTensor& source = sources.at(assembly.tensor(piece));
    std::vector<Run> rows;
    for (const Run& run : runs) {
      if (const Run part = stored_at(run, {first, first + out.count}); part.from.size() > 0) rows.push_back(part);
    }
    for (const Run& run : piece.inputs.stored.runs) {
      const Run columns = stored_at(run, {column, column + out.width});
      if (columns.from.size() > 0)
        read_row_runs(source, rows, columns.from.begin, out.columns(columns.to, columns.from.size()));
    }
  }
}

/// Fills `out` with the stored matrix from (`first`, `column`) on.
void assemble(const Assembly& assembly, const SourceTensors& sources, int first, int column, StoredRows out) {
  int64_t covered = 0;
  for (const Piece& piece : assembly.pieces)
    covered += int64_t{piece.outputs.span().size()} * piece.inputs.stored.span().size();
  if (covered < int64_t{assembly.outputs} * stored_width(assembly.inputs, assembly.format.codes)) {
    for (int row = 0; row < out.count; ++row) std::memset(out.at(row, 0), 0, size_of(out.dtype) * out.width);
  }
  overlay(assembly, sources, first, column, out);
}

void throw_if(const std::atomic<bool>& cancelled) {
  if (cancelled) fail(ErrorKind::State, "loading was cancelled");
}

void store_matrix(const DeclaredWeight& weight, const SourceTensors& sources, PatchReader fill, Backend& backend) {
  const Matrix matrix = weight.matrix();
  const auto is_transposed = [&](const Piece& piece) {
    const PackedMatrix* packed = sources.at(weight.assembly.tensor(piece)).packed();
    return packed != nullptr && packed->is_transposed();
  };
  if (matrix.is_quantized() && std::ranges::any_of(weight.assembly.pieces, is_transposed))
    return backend.pack_patches(fill, matrix);
  backend.pack([&](int first, StoredRows out) { fill(first, 0, out); }, matrix);
}

// The back end takes each row of tiles as one long row.
void store_scales(const DeclaredWeight& weight, PatchReader fill, Backend& backend) {
  const Assembly& assembly = weight.assembly;
  const GroupScales layout{.count = assembly.inputs};
  const auto read = [&](int first, StoredRows out) {
    const auto values = std::make_unique_for_overwrite<float[]>(size_t{1} * out.count * out.width);
    const Rows band = dense_rows(values.get(), DType::Float32, out.count * kTileBlocks, layout.count);
    fill(first * kTileBlocks, 0, band);
    for (int tile = 0; tile < out.count; ++tile) {
      transpose_words(band.at(tile * kTileBlocks, 0), ptrdiff_t{sizeof(float)} * band.width, band.width, kTileBlocks,
                      out.at(tile, 0), sizeof(float) * kTileBlocks);
    }
  };
  const Matrix tiles{weight.data, DType::Float32, assembly.outputs / kTileBlocks, kTileBlocks * layout.count};
  weight.on_host ? backend.fill_host_rows(read, tiles) : backend.fill_rows(read, tiles);
}

void read_scales(const DeclaredWeight& weight, Backend& backend, int first, Rows out) {
  const GroupScales layout{.count = out.width};
  const int skipped = first % kTileBlocks;
  std::vector<float> tiles(size_t{1} * padded(skipped + out.count) * out.width);
  backend.download(weight.data + sizeof(float) * layout.place(first - skipped, 0),
                   std::as_writable_bytes(std::span(tiles)));
  for (int row = 0; row < out.count; ++row) {
    for (int group = 0; group < out.width; ++group)
      out.row<float>(row)[group] = tiles[layout.place(skipped + row, group)];
  }
}

/// Writes a whole weight. `fill` gives its values as they are assembled. `dtype` is the model's.
void store(const DeclaredWeight& weight, DType dtype, const SourceTensors& sources, PatchReader fill,
           Backend& backend) {
  const int length = weight.assembly.outputs;
  const auto upload = [&](const void* values, DType type) {
    std::vector<std::byte> stored(size_of(weight.dtype) * length);
    convert(values, type, stored.data(), weight.dtype, length);
    backend.upload(stored, weight.data);
  };
  switch (weight.kind) {
    case DeclaredWeight::Kind::Matrix:
      return store_matrix(weight, sources, fill, backend);
    case DeclaredWeight::Kind::Vector: {
      // Through the model's type, so that it holds the same values on every back end.
      std::vector<std::byte> values(size_of(dtype) * length);
      fill(0, 0, dense_rows(values.data(), dtype, length, 1));
      return upload(values.data(), dtype);
    }
    case DeclaredWeight::Kind::Parameter: {
      std::vector<float> values(size_t{1} * length * weight.assembly.inputs);
      fill(0, 0, dense_rows(values.data(), DType::Float32, length, weight.assembly.inputs));
      return backend.upload(std::as_bytes(std::span(values)), weight.data);
    }
    case DeclaredWeight::Kind::Scales:
      return store_scales(weight, fill, backend);
    case DeclaredWeight::Kind::Table: {
      const auto read = [&](int first, StoredRows out) { fill(first, 0, out); };
      return weight.on_host ? backend.fill_host_rows(read, weight.matrix()) : backend.fill_rows(read, weight.matrix());
    }
    case DeclaredWeight::Kind::Constant:
      return upload(weight.constant.data(), DType::Float32);
  }
}

// The next three write the `given` pieces of a weight, and keep the rest.

/// Returns false, and writes nothing, unless the weight is a dense matrix and all given pieces lie on its GPU.
bool copy_within_gpu(const DeclaredWeight& weight, const Assembly& given, const SourceTensors& sources,
                     Backend& backend) {
  const Matrix matrix = weight.matrix();
  const std::optional<int> gpu = backend.gpu();
  if (!gpu || weight.kind != DeclaredWeight::Kind::Matrix || matrix.is_quantized() || weight.on_host) return false;
  const Rows to = dense_rows(matrix.data, matrix.dtype, matrix.outputs, matrix.inputs);
  std::vector<StridedCopy> copies;
  for (const Piece& piece : given.pieces) {
    const std::optional<StridedMatrix> from = sources.at(given.tensor(piece)).on_gpu(*gpu);
    if (!from) return false;
    for (const Stripes& rows : piece.outputs.stripes()) {
      for (const Stripes& columns : piece.inputs.stored.stripes()) copies.push_back({*from, rows, columns, to});
    }
  }
  for (const StridedCopy& copy : copies) backend.copy_strided(copy);
  return true;
}

/// Reads back and rewrites only the bands that the pieces reach, so one expert does not cost as much as all.
void patch_matrix(const Matrix& matrix, const Assembly& given, const SourceTensors& sources, Backend& backend) {
  constexpr size_t kPatchedBytes = 8 << 20;
  const int band_rows = padded(static_cast<int>(ceil_div(kPatchedBytes, matrix.row_bytes())));
  std::set<int> bands;
  for (const Piece& piece : given.pieces) {
    for (const Run& run : piece.outputs.runs) {
      for (int band = run.to / band_rows; band * band_rows < run.to + run.from.size(); ++band) bands.insert(band);
    }
  }
  std::vector<std::byte> old;
  for (const int band : bands) {
    const int start = band * band_rows;
    const Matrix part = matrix.rows(start, std::min(band_rows, matrix.outputs - start));
    old.resize(part.row_bytes() * part.outputs);
    const StoredRows before = part.rows_at(old.data(), part.outputs);
    backend.unpack(part, 0, before);
    const auto read = [&](int first, StoredRows out) {
      copy_rows(before.rows(first, out.count), out);
      overlay(given, sources, start + first, 0, out);
    };
    backend.pack(read, part);
  }
}

/// For the small weights, which are no Matrix. Their values survive the way through the model's type and back.
void patch_numbers(const DeclaredWeight& weight, DType dtype, const Assembly& given, const SourceTensors& sources,
                   Backend& backend) {
  std::vector<std::byte> old(weight.matrix().row_bytes() * given.outputs);
  const Rows before = dense_rows(old.data(), weight.dtype, given.outputs, given.inputs);
  weight.kind == DeclaredWeight::Kind::Scales ? read_scales(weight, backend, 0, before)
                                              : backend.download(weight.data, old);
  const auto fill = [&](int first, int, StoredRows out) {
    convert(before.at(first, 0), before.dtype, out.data, out.dtype.number, size_t{1} * out.count * out.width);
    overlay(given, sources, first, 0, out);
  };
  store(weight, dtype, sources, fill, backend);
}

}  // namespace

// A slab ends where a weight ends, so nothing is wasted.
std::byte* RankWeights::take(size_t slab_bytes) {
  const size_t needed = weights_[loaded_].bytes();
  if (needed == 0) return nullptr;
  if (weights_[loaded_].on_host) return on_host_.emplace_back(backend_.allocate_on_host(needed)).data();
  if (unused_.empty()) {
    size_t size = needed;
    const auto bytes_of = [&](size_t index) { return weights_[index].on_host ? 0 : weights_[index].bytes(); };
    for (size_t next = loaded_ + 1; next < weights_.size() && size + bytes_of(next) <= slab_bytes; ++next)
      size += bytes_of(next);
    unused_ = {slabs_.emplace_back(backend_.allocate(size, Use::Weights)).data(), size};
  }
  return std::exchange(unused_, unused_.subspan(needed)).data();
}

void RankWeights::load_next(const SourceTensors& sources, size_t slab_bytes, const std::atomic<bool>& cancelled) {
  DeclaredWeight& weight = weights_[loaded_];
  weight.data = take(slab_bytes);
  ++loaded_;
  if (weight.data == nullptr) return;
  const auto fill = [&](int first, int column, StoredRows out) {
    throw_if(cancelled);
    assemble(weight.assembly, sources, first, column, out);
  };
  store(weight, dtype_, sources, fill, backend_);
}

void RankWeights::update(const SourceTensors& sources) {
  for (const DeclaredWeight& weight : weights_) {
    const Assembly& whole = weight.assembly;
    Assembly given{.outputs = whole.outputs, .inputs = whole.inputs, .format = whole.format, .suffix = whole.suffix};
    std::ranges::copy_if(whole.pieces, std::back_inserter(given.pieces),
                         [&](const Piece& piece) { return sources.contains(whole.tensor(piece)); });
    if (weight.data == nullptr || given.pieces.empty() || copy_within_gpu(weight, given, sources, backend_)) continue;
    if (given.pieces.size() == whole.pieces.size()) {
      const auto fill = [&](int first, int column, StoredRows out) { assemble(whole, sources, first, column, out); };
      store(weight, dtype_, sources, fill, backend_);
    } else if (weight.kind == DeclaredWeight::Kind::Matrix) {
      patch_matrix(weight.matrix(), given, sources, backend_);
    } else {
      patch_numbers(weight, dtype_, given, sources, backend_);
    }
  }
  backend_.finish_loading();
}

size_t RankWeights::bytes_to_park(Choice dropped) const {
  size_t bytes = 0;
  for (const DeclaredWeight& weight : weights_)
    bytes += weight.data == nullptr || weight.on_host || dropped(weight) ? 0 : weight.bytes();
  return bytes;
}

RankWeights::Parked RankWeights::copy_to_host(Choice dropped) const {
  Parked copies(weights_.size());
  for (size_t index = 0; index < weights_.size(); ++index) {
    const DeclaredWeight& weight = weights_[index];
    if (weight.data == nullptr || weight.on_host || dropped(weight)) continue;
    copies[index] = std::make_unique_for_overwrite<std::byte[]>(weight.bytes());
    backend_.download_bulk(weight.data, {copies[index].get(), weight.bytes()});
  }
  backend_.finish_loading();
  return copies;
}

void RankWeights::park(Parked copies, Choice dropped) {
  if (!is_parked()) parked_ = std::move(copies);
  for (size_t index = 0; index < weights_.size(); ++index) {
    if (dropped(weights_[index])) parked_[index].reset();
  }
  free_device_memory();
}

void RankWeights::restore(Choice skipped) {
  constexpr int kRowFloats = 64;  // Every weight's size is a multiple of such a row.
  for (; loaded_ < weights_.size(); ++loaded_) {
    DeclaredWeight& weight = weights_[loaded_];
    if (weight.on_host) continue;
    weight.data = take(SIZE_MAX);
    if (weight.data == nullptr) continue;
    const std::byte* parked = parked_[loaded_].get();
    if (parked == nullptr || skipped(weight)) {
      backend_.clear(weight.data, weight.bytes());
      continue;
    }
    const Matrix words{weight.data, DType::Float32, static_cast<int>(weight.bytes() / sizeof(float) / kRowFloats),
                       kRowFloats};
    const auto read = [&](int first, StoredRows out) {
      std::memcpy(out.data, parked + first * words.row_bytes(), out.count * words.row_bytes());
    };
    backend_.fill_rows(read, words);
  }
}

void RankWeights::undo_restore() {
  if (is_parked()) free_device_memory();
}

void RankWeights::free_device_memory() {
  backend_.finish_loading();
  for (DeclaredWeight& weight : weights_) weight.data = weight.on_host ? weight.data : nullptr;
  slabs_.clear();
  unused_ = {};
  loaded_ = 0;
}

void RankWeights::read(const std::string& tensor, int output, int input, StoredRows out) const {
  std::vector<std::byte> band;
  const auto read_piece = [&](const DeclaredWeight& weight, const Piece& piece) {
    const Matrix matrix = weight.matrix();
    for (const Run& all_rows : piece.outputs.runs) {
      const Run rows = all_rows.taking({output, output + out.count});
      if (rows.from.size() <= 0) continue;
      band.resize(matrix.row_bytes() * rows.from.size());
      const StoredRows stored = matrix.rows_at(band.data(), rows.from.size());
      if (weight.kind == DeclaredWeight::Kind::Matrix) {
        backend_.unpack(matrix, rows.to, stored);
      } else if (weight.kind == DeclaredWeight::Kind::Scales) {
        read_scales(weight, backend_, rows.to, as_numbers(stored));
      } else {
        backend_.download(matrix.data + matrix.row_bytes() * rows.to, band);
      }
      for (const Run& all_columns : piece.inputs.stored.runs) {
        const Run columns = all_columns.taking({input, input + out.width});
        for (int row = 0; row < stored.count && columns.from.size() > 0; ++row) {
          convert(stored.at(row, columns.to), stored.dtype,
                  out.at(rows.from.begin - output + row, columns.from.begin - input), out.dtype, columns.from.size());
        }
      }
    }
  };
  for (const DeclaredWeight& weight : weights_) {
    for (const Piece& piece : weight.assembly.pieces) {
      if (tensor.starts_with(piece.module) && tensor == weight.assembly.tensor(piece)) read_piece(weight, piece);
    }
  }
}

}  // namespace shardwise
