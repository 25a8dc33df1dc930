#include "load/rank_weights.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/errors.hpp"

namespace shardwise {
namespace {

/// Fills `out` with the stored rows from `first` on.
void assemble(const Assembly& assembly, const SourceTensors& sources, int first, StoredRows out) {
  int64_t covered = 0;
  for (const Piece& piece : assembly.pieces)
    covered += int64_t{piece.outputs.span().size()} * piece.inputs.stored.span().size();
  if (covered < int64_t{assembly.outputs} * out.width) {
    for (int row = 0; row < out.count; ++row) std::memset(out.at(row, 0), 0, size_of(out.dtype) * out.width);
  }

  for (const Piece& piece : assembly.pieces) {
    const std::vector<Run>& runs = piece.outputs.runs;
    if (runs.empty()) continue;
    const Run& lowest = runs.front().to < runs.back().to ? runs.front() : runs.back();
    const Run& highest = runs.front().to < runs.back().to ? runs.back() : runs.front();
    if (lowest.to >= first + out.count || highest.to + highest.from.size() <= first) continue;
    const TiledTensor& source = sources.at(assembly.tensor(piece));
    for (const Run& rows : runs) {
      const int begin = std::max(rows.to, first);
      const int end = std::min(rows.to + rows.from.size(), first + out.count);
      if (begin >= end) continue;
      for (const Run& columns : piece.inputs.stored.runs) {
        source.read(rows.from.begin + begin - rows.to, columns.from.begin,
                    out.rows(begin - first, end - begin).columns(columns.to, columns.from.size()));
      }
    }
  }
}

// Bands are whole rows of tiles.
void load_scales(const DeclaredWeight& weight, const SourceTensors& sources, Backend& backend) {
  constexpr int kBandValues = 256 << 10;
  const Assembly& assembly = weight.assembly;
  const GroupScales layout{.count = assembly.inputs};
  const int band_rows = std::min(padded(ceil_div(kBandValues, layout.count)), assembly.outputs);
  std::vector<float> rows(size_t{1} * band_rows * layout.count);
  std::vector<float> tiles(rows.size());
  for (int first = 0; first < assembly.outputs; first += band_rows) {
    const Rows band =
        dense_rows(rows.data(), DType::Float32, std::min(band_rows, assembly.outputs - first), layout.count);
    assemble(assembly, sources, first, band);
    for (int row = 0; row < band.count; ++row) {
      for (int group = 0; group < band.width; ++group) tiles[layout.place(row, group)] = band.row<float>(row)[group];
    }
    backend.upload(std::as_bytes(std::span(tiles).first(size_t{1} * band.count * band.width)),
                   weight.data + sizeof(float) * layout.place(first, 0));
  }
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

}  // namespace

// A slab ends where a weight ends, so nothing is wasted.
std::byte* RankWeights::take(size_t slab_bytes) {
  const size_t needed = weights_[loaded_].bytes();
  if (needed == 0) return nullptr;
  if (unused_.empty()) {
    size_t size = needed;
    for (size_t next = loaded_ + 1; next < weights_.size() && size + weights_[next].bytes() <= slab_bytes; ++next)
      size += weights_[next].bytes();
    unused_ = {slabs_.emplace_back(backend_.allocate(size, Use::Weights)).data(), size};
  }
  return std::exchange(unused_, unused_.subspan(needed)).data();
}

void RankWeights::load_next(const SourceTensors& sources, size_t slab_bytes, const std::atomic<bool>& cancelled) {
  DeclaredWeight& weight = weights_[loaded_];
  weight.data = take(slab_bytes);
  ++loaded_;
  if (weight.data == nullptr) return;
  const int length = weight.assembly.outputs;
  const auto upload = [&](const void* values, DType dtype) {
    std::vector<std::byte> stored(size_of(weight.dtype) * length);
    convert(values, dtype, stored.data(), weight.dtype, length);
    backend_.upload(stored, weight.data);
  };
  switch (weight.kind) {
    case DeclaredWeight::Kind::Matrix:
      return backend_.pack(
          [&](int first, StoredRows out) {
            if (cancelled) fail(ErrorKind::State, "loading was cancelled");
            assemble(weight.assembly, sources, first, out);
          },
          weight.matrix());
    case DeclaredWeight::Kind::Vector: {
      // Through the model's type, so that it holds the same values on every back end.
      std::vector<std::byte> values(size_of(dtype_) * length);
      assemble(weight.assembly, sources, 0, dense_rows(values.data(), dtype_, length, 1));
      return upload(values.data(), dtype_);
    }
    case DeclaredWeight::Kind::Parameter: {
      std::vector<float> values(size_t{1} * length * weight.assembly.inputs);
      assemble(weight.assembly, sources, 0, dense_rows(values.data(), DType::Float32, length, weight.assembly.inputs));
      return backend_.upload(std::as_bytes(std::span(values)), weight.data);
    }
    case DeclaredWeight::Kind::Scales:
      return load_scales(weight, sources, backend_);
    case DeclaredWeight::Kind::Constant:
      return upload(weight.constant.data(), DType::Float32);
  }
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
